"""Decides, for a DataLoader that a script has not wrapped, whether the ranks share out its batches.

Only training is split, since a script that evaluates does not add up the ranks' results. A whole batch on every rank
always gives one process's result, so that is what an epoch starts with when in doubt. An epoch that was split, and
was then not trained on, stops the script.
"""

import contextlib
import gc
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor
from paddle.io import DataLoader, SequenceSampler

from paddle_embodied.core.trees import leaves
from paddle_embodied.distributed.comm.scheduler import Phase
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.scripts.loader import Epoch, ShardedLoader, has_indices, load_unsplit
from paddle_embodied.distributed.scripts.randomness import as_on_rank_zero, loading
from paddle_embodied.distributed.scripts.shares import Share
from paddle_embodied.distributed.scripts.state import Function, script
from paddle_embodied.distributed.sharding.refusals import refuse_unless
from paddle_embodied.ops.arrays import to_tensors

_TRAINED_ON = "auto_dp_trained_on"  # set on a dataset once a backward pass has followed one of its batches


def iterate(original: Function, loader: DataLoader) -> Iterator[Any]:
    return Epoch(loader, _batches(ShardedLoader(loader))) if paddle.in_dynamic_mode() else original(loader)


def _batches(split: ShardedLoader) -> Iterator[Any]:
    loader = split.source
    if split.is_own and not world().is_local:
        yield from split
    elif world().is_local or not paddle.is_grad_enabled():
        yield from _whole(load_unsplit(loader), loader)
    elif _looks_like_training(loader):
        yield from _checked(split)
    else:
        yield from _whole_until_trained_on(split)


def _looks_like_training(loader: DataLoader) -> bool:
    models = script().models
    if len(models) > 1:
        gc.collect()  # so that all ranks have dropped the same models
    trained = [model for model in models if any(not item.stop_gradient for item in model.parameters())]
    if not trained or not all(model.training for model in trained):
        return False
    has_begun = any(script().shares.backward_passes > models[model] for model in trained)
    return getattr(loader.dataset, _TRAINED_ON, False) or not has_begun


def _note_training(loader: DataLoader) -> None:
    if hasattr(loader.dataset, "__dict__"):
        vars(loader.dataset)[_TRAINED_ON] = True


def _whole_until_trained_on(split: ShardedLoader) -> Iterator[Any]:
    loader, passes = split.source, script().shares.backward_passes
    # This may be an evaluation that one rank runs alone, so ranks that are somewhere else are not awaited.
    is_in_order = type(getattr(loader.batch_sampler, "sampler", None)) is SequenceSampler
    with loading(), contextlib.nullcontext() if is_in_order else as_on_rank_zero(Phase.READING):
        rest = iter(loader.batch_sampler) if has_indices(loader) else load_unsplit(loader)
        head = list(itertools.islice(rest, 1))

    def load(items: Iterator[Any]) -> Iterator[Any]:
        return load_unsplit(loader, items) if has_indices(loader) else items

    yield from _whole(load(iter(head)), loader)
    if script().shares.backward_passes > passes:
        split.rest = rest
        yield from split
    else:
        yield from _whole(load(rest), loader)


def _whole(batches: Iterator[Any], loader: DataLoader) -> Iterator[Any]:
    shares = script().shares
    before, passes = shares.current, shares.backward_passes
    try:
        while True:
            with loading():
                fetched = [to_tensors(batch) for batch in itertools.islice(batches, 1)]
            if not fetched:
                return
            shares.note_batch(fetched[0], Share(is_whole=True))
            yield fetched.pop()
    finally:
        shares.end_epoch(before)
        if shares.backward_passes > passes and not world().is_local:
            _note_training(loader)


def _checked(split: ShardedLoader) -> Iterator[Any]:
    shares = script().shares
    backward_passes, forward_passes, first = shares.backward_passes, shares.forward_passes, None
    for batch in split:
        first = first or [weakref.ref(tensor) for tensor in leaves(batch, Tensor)]
        yield batch
        if shares.backward_passes > backward_passes:
            _note_training(split.source)
    batch = None
    is_kept_for_later = shares.forward_passes == forward_passes and any(item() is not None for item in first or [])
    refuse_unless(
        shares.backward_passes > backward_passes or is_kept_for_later or not first,
        "This loop's batches were split over the ranks for training, but no backward pass followed, so each rank has "
        "seen only a part of them. Put the loop under paddle.no_grad(), or call model.eval() before it.",
    )

"""Gives each rank its own part of the data, marked as Replicate."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.io import DataLoader, DistributedBatchSampler, IterableDataset

from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.files import digest
from paddle_embodied.core.trees import leaves, map_leaves
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.scripts import interception, tracking
from paddle_embodied.distributed.scripts.randomness import as_on_rank_zero, host_generators, loading, seed_generators
from paddle_embodied.distributed.scripts.sameness import data_are_alike, fingerprint
from paddle_embodied.distributed.scripts.shares import Share
from paddle_embodied.distributed.scripts.state import script
from paddle_embodied.distributed.sharding.labels import replicate_batch
from paddle_embodied.distributed.sharding.refusals import refuse_unless, script_line
from paddle_embodied.ops import internals
from paddle_embodied.ops.arrays import to_tensors

_END = object()
_IF_OWN = "If each rank has its own, wrap the loader in dist.shard_dataloader(loader, mesh, is_dataset_splitted=True)."


class Piece(NamedTuple):
    batch: Any
    share: Share | None  # None for a batch that has been handed over before
    indices: Any = None  # of the whole batch
    are_rows: bool = True  # its tensors are rows of those that one process would get


def _share_of(batch: Any) -> Share | None:
    return next((tensor.batch_share for tensor in leaves(batch, Tensor)), None)


class ShardedLoader:
    """All ranks get the same number of batches. One with nothing to do gets a filler, whose gradient is dropped.

    With no mesh, it stands for a DataLoader that the script has not wrapped, and tensors stay dense.
    """

    def __init__(self, source: Any, mesh: Any = None, is_own: bool = False, input_keys: Any = None) -> None:
        self.source, self.mesh, self.input_keys = source, mesh, input_keys
        self.rest: Iterator[Any] | None = None  # of an epoch that has begun: its lists of indices, or else its batches
        self.is_own = is_own or has_sampler_for_ranks(source)

    def __len__(self) -> int:
        is_uneven = self.is_own and not has_sampler_for_ranks(self.source)
        return max(world().all_gather_object("len(loader)", len(self.source))) if is_uneven else len(self.source)

    def __call__(self) -> Iterator[Any]:
        return iter(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)

    def __iter__(self) -> Iterator[Any]:
        return Epoch(self.source, self.batches())

    def batches(self) -> Iterator[Any]:
        running = script()
        if world().is_local or world().size == 1:
            yield from (self._checked(replicate_batch(batch, self.mesh)) for batch in load_unsplit(self.source))
            return
        with loading():
            pieces = self._pieces()
        before, is_training = running.shares.current, paddle.is_grad_enabled()
        with contextlib.ExitStack() as stack:
            stack.callback(running.shares.end_epoch, Share() if is_training else before)
            if is_training:
                stack.enter_context(running.streams.training_loop(self._has_own_noise))
            while True:
                with loading():
                    piece = next(pieces, None)
                if piece is None:
                    return
                yield self._handed_over(piece)

    @property
    def _has_own_noise(self) -> bool:
        """A script that splits its data, and has seeded NumPy, draws what it would under DataParallel."""
        return not self.is_own or script().streams.were_unseeded

    def _checked(self, batch: Any) -> Any:
        absent = [key for key in self.input_keys or () if not isinstance(batch, Mapping) or key not in batch]
        require(not absent, f"input_keys names {brief(absent)}, which the batch lacks.")
        return batch

    def _handed_over(self, piece: Piece) -> Any:
        if piece.share is None:
            script().shares.note_batch(piece.batch, _share_of(piece.batch) or Share())
            return self._checked(replicate_batch(piece.batch, self.mesh))
        # New objects, since a source may give the same ones again, and in another role.
        with interception.untracked():
            batch = map_leaves(lambda x: _same_values(x) if isinstance(x, Tensor) else x, to_tensors(piece.batch))
        share = piece.share
        if share.is_examined:
            interception.install()
            shapes = digest([tensor.shape[1:] for tensor in leaves(batch, Tensor)])
            share = Share(share.weight, False, share.rows, True, shapes)
            cause = "This loader's collate_fn may pad or mix samples, and was given only this rank's."
            tracking.mark(batch, share, None if piece.are_rows else f"{script_line()}: {cause}")
        script().shares.note_batch(batch, share, piece.indices)
        return self._checked(replicate_batch(batch, self.mesh))

    def _pieces(self) -> Iterator[Piece]:
        """Data that differs between the ranks is never split again."""
        if self.is_own:
            return self._own_batches(load_unsplit(self.source, None, self._has_own_noise))
        with contextlib.nullcontext() if self.rest else as_on_rank_zero():
            listed = self.rest or (
                iter(self.source.batch_sampler) if has_indices(self.source) else load_unsplit(self.source)
            )
            head = list(itertools.islice(listed, 1))  # samplers shuffle when first asked
        listed = itertools.chain(head, listed)
        if not has_indices(self.source):
            if (share := _share_of(head)) and not share.is_whole:  # a list of what a plain loader gave this rank
                return (Piece(batch, None) for batch in listed)
            if len(world().count_objects("the loader's first batch", fingerprint(head))) == 1:
                return self._split_batches(listed)
            return self._own_if_meant("The ranks' loaders give different batches.", listed)
        if not data_are_alike(self.source, is_asserted=self.mesh is not None):
            cause = "The ranks' datasets differ, or draw from a generator that has no seed."
            return self._own_if_meant(cause, load_unsplit(self.source, listed, True))
        if len(world().count_objects("the loader's first batch", repr(head))) == 1:
            return self._split_indices(listed)
        with contextlib.suppress(TypeError, NotImplementedError):  # a sampler may have no length
            # One that lists a rank's part of an epoch has been written for ranks.
            self.is_own = (len(self.source.batch_sampler) - 1) * len(head[0]) * world().size < len(self.source.dataset)
        return self._own_if_meant(
            "The ranks' samplers list different samples.", load_unsplit(self.source, listed, True)
        )

    def _own_if_meant(self, cause: str, batches: Iterator[Any]) -> Iterator[Piece]:
        is_meant = self.is_own or (self.mesh is None and script().is_written_for_ranks)
        refuse_unless(is_meant, f"{cause} {_IF_OWN} Otherwise give what differs one seed on all ranks.")
        return self._own_batches(batches)

    def _own_batches(self, batches: Iterator[Any]) -> Iterator[Piece]:
        size, latest = world().size, _END
        rows = getattr(getattr(self.source, "batch_sampler", None), "batch_size", None)
        if paddle.is_grad_enabled():
            whole = f"{rows} samples, so the global batch is {rows * size}" if rows else "batch, and they make one step"
            script().tell(f"the script splits its data. Each of {size} ranks loads its own {whole}.")
        elif has_sampler_for_ranks(self.source):  # which gives all ranks as many batches
            yield from (Piece(batch, Share()) for batch in batches)
            return
        while True:
            batch = next(batches, _END)
            has_none = batch is _END and latest is _END
            own = {"busy": int(batch is not _END), "empty": [world().rank] if has_none else []}
            states = world().sum_object("the loader's next batch", own)
            busy, empty = states["busy"], states["empty"]
            if not busy:
                return
            require(
                not empty, f"The loader of rank {brief(empty)} has no batch at all. Give it one, or use fewer ranks."
            )
            latest = latest if batch is _END else batch
            yield Piece(latest, Share(0.0 if batch is _END else size / busy))

    def _split_indices(self, listed: Iterator[list]) -> Iterator[Piece]:
        """Each rank loads only its own samples, unless the result must be exact whatever a collate_fn does."""
        collate, is_examined = self.source.collate_fn, _is_examined()
        has_own_collate = collate not in (None, internals.DEFAULT_COLLATE)
        loads_all = has_own_collate and is_examined and self.mesh is None
        waiting: collections.deque[list] = collections.deque()

        def own_indices() -> Iterator[list]:
            for indices in map(list, listed):
                waiting.append(indices)
                yield indices if loads_all else indices[_part(len(indices))]

        if loads_all:
            script().tell(
                'every rank loads whole batches, since collate_fn may pad or mix them. loss="mean" saves that.'
            )
        source = internals.loader_copy(self.source)
        source.collate_fn = functools.partial(_collate_own_rows, collate) if loads_all else collate
        for batch in load_unsplit(source, own_indices(), True):
            indices = waiting.popleft()
            batch, are_rows = (batch[0], bool(batch[1])) if loads_all else (batch, not has_own_collate)
            yield Piece(batch, _share(len(indices), is_examined), indices, are_rows)

    def _split_batches(self, batches: Iterator[Any]) -> Iterator[Piece]:
        """Each rank reads every batch, and keeps its rows."""
        for batch in batches:
            lengths = _lengths(batch)
            refuse_unless(
                len(lengths) == 1,
                f"A batch whose tensors have {brief(sorted(lengths))} rows cannot be split. {_IF_OWN}",
            )
            marks = world().count_objects("the loader's next batch", fingerprint(batch))
            refuse_unless(len(marks) == 1, f"The ranks' loaders give different batches. {_IF_OWN}")
            rows = lengths.pop()
            with interception.untracked():
                own = _rows_of(batch, _part(rows), rows)
            yield Piece(own, _share(rows, _is_examined()))


class Epoch:
    """An iterator with a length, as Paddle's have."""

    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches

    def __iter__(self) -> "Epoch":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    next = __next__

    def __len__(self) -> int:
        return len(self._loader)


def _is_examined() -> bool:
    return script().loss == "auto" and paddle.is_grad_enabled()


def _same_values(tensor: Tensor) -> Tensor:
    return internals.local(tensor).detach() if tensor.stop_gradient else tensor


def _part(rows: int) -> slice:
    """A rank that gets none takes the first row as its filler."""
    start, end = (-(-rows * rank // world().size) for rank in (world().rank, world().rank + 1))
    return slice(start, end) if start < end else slice(0, 1)


def _share(rows: int, is_examined: bool) -> Share:
    part, size = _part(rows), world().size
    is_filler = part.start == 0 and world().rank > 0
    if paddle.is_grad_enabled() and not script().shares.backward_passes:
        script().tell(f"each batch of {rows} samples is the global batch, and is split over {size} ranks.", "split")
    return Share(
        0.0 if is_filler else (part.stop - part.start) * size / rows, False, part.stop - part.start, is_examined
    )


def _collate_own_rows(collate: Any, samples: list) -> list:
    """This rank's rows of the whole batch. Where that has none, as a list of clips, its samples collated alone."""
    part, batch = _part(len(samples)), collate(list(samples))
    is_list_of_samples = isinstance(batch, list | tuple) and any(item is samples[0] for item in batch)
    are_rows = _lengths(batch) == {len(samples)} and not is_list_of_samples
    return [_rows_of(batch, part, len(samples)) if are_rows else collate(samples[part]), np.array([are_rows], "int64")]


def _lengths(batch: Any) -> set[int]:
    return {item.shape[0] for item in leaves(batch, Tensor | np.ndarray) if item.ndim}  # type: ignore[arg-type]


def _rows_of(batch: Any, part: slice, rows: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _rows_of(value, part, rows) for key, value in batch.items()}
    if type(batch) in (list, tuple):
        is_column = len(batch) == rows and not _lengths(batch)  # such as one string a sample
        return batch[part] if is_column else type(batch)(_rows_of(item, part, rows) for item in batch)
    return map_leaves(lambda x: x[part] if isinstance(x, Tensor | np.ndarray) and x.ndim else x, batch)


def has_sampler_for_ranks(source: Any) -> bool:
    sampler = getattr(source, "batch_sampler", None)
    return isinstance(sampler, DistributedBatchSampler) and getattr(sampler, "nranks", None) != 1


def has_indices(source: Any) -> bool:
    is_loader = isinstance(source, DataLoader) and source.batch_sampler is not None
    return is_loader and not isinstance(source.dataset, IterableDataset)


def load_unsplit(source: Any, indices: Iterable[list] | None = None, with_own_noise: bool = False) -> Iterator[Any]:
    """With `with_own_noise`, the dataset and the collate_fn draw other random numbers on each rank."""
    if not isinstance(source, DataLoader):
        return iter(source)
    streams = script().streams
    if has_indices(source) and source.num_workers == 0:  # Paddle's own loop hangs if the dataset raises

        def load(samples: list) -> Any:
            with host_generators(streams.own_seed()) if with_own_noise else contextlib.nullcontext():
                batch = (source.collate_fn or internals.DEFAULT_COLLATE)([source.dataset[index] for index in samples])
            return list(batch) if type(batch) is tuple else batch

        return map(load, indices or source.batch_sampler)
    twin = internals.loader_copy(source)
    twin.batch_sampler = indices or twin.batch_sampler
    if with_own_noise:
        twin.worker_init_fn = functools.partial(_start_worker, streams.own_seed(), source.worker_init_fn)
    return internals.paddles_iterator(twin)


def _start_worker(seed: int, then: Any, worker: int) -> None:
    seed_generators((seed + worker) % 2**32)
    if then is not None:
        then(worker)

"""What `enable_auto_dp()` changes in Paddle. Each function wraps one of Paddle's, which it is given as `original`."""

import contextlib
import gc
import math
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.io import BatchSampler, DataLoader
from paddle.optimizer import LBFGS, Adam, AdamW, Optimizer

from paddle_embodied.core.files import replacing
from paddle_embodied.distributed.comm.scheduler import Phase
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.scripts import backward, interception, unwrapped_loaders
from paddle_embodied.distributed.scripts.interception import with_dense_arguments, with_dense_parameters
from paddle_embodied.distributed.scripts.loader import has_sampler_for_ranks
from paddle_embodied.distributed.scripts.randomness import NUMPY_DRAWS
from paddle_embodied.distributed.scripts.state import Function, script
from paddle_embodied.distributed.sharding.batch_norm import batch_norm_over_ranks
from paddle_embodied.distributed.sharding.models import copy_from_first_rank
from paddle_embodied.distributed.sharding.refusals import refuse_unless
from paddle_embodied.distributed.sharding.saving import loading_into
from paddle_embodied.ops import internals
from paddle_embodied.ops.internals import AUTOGRAD, KERNELS

_STATIC = "Auto-DP runs in Paddle's dynamic mode. Take out paddle.enable_static()."


def live_objects(kind: type) -> list:
    return [item for item in gc.get_objects() if issubclass(type(item), kind)]


def outermost_layers(parameters: Iterable[Tensor]) -> list[nn.Layer]:
    """The layers that hold any of the parameters and are inside no other but a wrapper, in the parameters' order."""
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    layers = [layer for layer in live_objects(nn.Layer) if "_sub_layers" in vars(layer)]  # others are half built
    layers = [layer for layer in layers if not isinstance(layer, paddle.DataParallel)]
    inner = {id(part) for layer in layers for part in layer.children()}
    inner |= {
        id(part)
        for layer in layers
        for item in layer.children()
        if isinstance(item, paddle.DataParallel)
        for part in item.children()
    }
    first_places = {}
    for layer in layers:
        if id(layer) not in inner:
            held = [places[id(parameter)] for parameter in layer.parameters() if id(parameter) in places]
            if held:
                first_places[layer] = min(held), -len(held)
    return sorted(first_places, key=first_places.__getitem__)


def adopt(models: list[nn.Layer], others: Iterable[Tensor] = ()) -> None:
    """Gives all ranks rank 0's parameters and buffers, and has the gradients averaged from now on."""
    running = script()
    parameters = {id(item): item for item in (*others, *(item for model in models for item in model.parameters()))}
    new = [item for item in parameters.values() if not running.replicas.has(item)]
    copy_from_first_rank([*new, *(item for model in models if model not in running.models for item in model.buffers())])
    running.replicas.add(new)
    for model in models:
        running.models.setdefault(model, running.shares.backward_passes)


# Optimizers


def _construct(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    refuse_unless(paddle.in_dynamic_mode(), _STATIC)
    original(optimizer, *args, **kwargs)
    for group in internals.optimizer_groups(optimizer):
        for parameter in group["params"] if group["lazy_mode"] else ():
            parameter.auto_dp_lazy = True
    if not world().is_local and not hasattr(optimizer, "auto_dp_steps"):
        trained = internals.optimizer_parameters(optimizer)
        is_known = all(map(script().replicas.has, trained))
        adopt([] if is_known else outermost_layers(trained), trained)
        optimizer.auto_dp_steps = 0


def _step(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    running = script()
    if paddle.in_dynamic_mode() and not world().is_local and not hasattr(optimizer, "auto_dp_sharded"):
        running.replicas.before_step(optimizer, running.shares.check_step(optimizer.get_lr()))
    return with_dense_parameters(original, optimizer, *args, **kwargs)


def _unscale(original: Function, scaler: Any, optimizer: Any) -> None:
    sharded = getattr(optimizer, "auto_dp_sharded", None)
    if sharded is None:
        original(scaler, optimizer)  # its gradients have been averaged, so all ranks see an overflow
        return

    def unscale(scale: float) -> bool:
        sharded.scale_gradients(1 / scale)
        return not math.isfinite(sharded.gradient_norm())

    internals.unscale_by(scaler, optimizer, unscale)


def _clip_norm(
    original: Function, parameters: Any, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Clips the shards where it can. Otherwise Paddle reads each `grad`, which gathers the whole gradient."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    ids = {id(parameter) for parameter in parameters if not parameter.stop_gradient}
    for optimizer in list(script().optimizers.values()):
        trained = {id(parameter) for parameter in optimizer.trained_parameters if not parameter.stop_gradient}
        if trained == ids and norm_type == 2 and math.isfinite(norm := optimizer.gradient_norm()):
            optimizer.scale_gradients(min(1.0, max_norm / (norm + 1e-6)))
            return paddle.to_tensor(norm, "float32")
    return with_dense_parameters(original, parameters, max_norm, norm_type, error_if_nonfinite)


def _gradient(parameter: Tensor) -> Tensor | None:
    gradient = Tensor.grad.__get__(parameter)
    refuse_unless(
        gradient is None or world().is_local or script().replicas.has(parameter),
        f"No optimizer trains {parameter.name}, so its gradient is only this rank's. Give it to an optimizer of "
        "Paddle's, or its layer to paddle.DataParallel.",
    )
    return gradient


# Layers


def _batch_norm(original: Function, x: Tensor, mean: Tensor, variance: Tensor, *args: Any) -> Any:
    scale, shift, is_test, momentum, epsilon, layout, uses_running, trains_statistics = args
    shares, is_training = script().shares, not uses_running and (not is_test or trains_statistics)
    if not is_training or shares.is_alone or not paddle.in_dynamic_mode():
        return internals.BATCH_NORM(x, mean, variance, *args)  # also for SyncBatchNorm, which has no CPU kernel
    counts = not shares.current.is_filler
    return batch_norm_over_ranks(x, (mean, variance), scale, shift, momentum, epsilon, layout, counts), *[None] * 5


def _compiled_batch_norm(original: Function, *args: Any) -> Any:
    is_test, uses_running = args[5], args[9]
    refuse_unless(
        is_test or uses_running or world().is_local,
        "A batch norm under to_static cannot use the statistics of all ranks. Train this model without to_static.",
    )
    return original(*args)


def _embedding(original: Function, ids: Tensor, table: Tensor, padding: int, is_sparse: bool) -> Tensor:
    """Gradients are averaged as dense tensors. Only Adam's lazy mode treats sparse ones differently."""
    refuse_unless(
        not is_sparse or not getattr(table, "auto_dp_lazy", False),
        "Adam's lazy_mode needs sparse gradients, and the ranks average dense ones. Turn lazy_mode off.",
    )
    return original(ids, table, padding, False)


def _set_state_dict(original: Function, layer: nn.Layer, *args: Any, **kwargs: Any) -> Any:
    with loading_into(layer.parameters()):
        return original(layer, *args, **kwargs)


def _wrap_for_ranks(original: Function, wrapper: paddle.DataParallel, layers: nn.Layer, *_: Any, **__: Any) -> None:
    internals.make_passive_wrapper(wrapper, layers)
    script().is_written_for_ranks = True
    if not world().is_local:
        adopt([layers])


def _pass_on(original: Function, wrapper: paddle.DataParallel, *args: Any, **kwargs: Any) -> Any:
    return next(wrapper.children())(*args, **kwargs)


# Other ranks, and files


def _collective(original: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
    """A script's own. A rank that waits in it could not give its shards to one that is still saving the model."""
    if threading.current_thread() is not threading.main_thread():
        return original(group, *args, **kwargs)
    if script().optimizers and group.size() == world().size and not original.__name__.startswith(("send", "recv")):
        world().barrier(f"paddle.distributed.{original.__name__}()")
    return with_dense_arguments(original, group, *args, **kwargs)


def _save(original: Function, content: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    """Several ranks may write one file, and another may be reading it. So it appears whole, or not at all."""
    is_file = isinstance(path, str) and os.path.basename(path) and (os.path.isfile(path) or not os.path.exists(path))
    with replacing(Path(path).resolve(), durable=False) if is_file else contextlib.nullcontext() as temporary:
        with_dense_arguments(original, content, str(temporary) if is_file else path, *args, **kwargs)


def _export(original: Function, layer: Any, *args: Any, **kwargs: Any) -> None:
    weights = layer.parameters() if isinstance(layer, nn.Layer | paddle.Model) and paddle.in_dynamic_mode() else []
    with_dense_arguments(lambda _: with_dense_parameters(original, layer, *args, **kwargs), weights)


# paddle.Model


def _run_epoch(original: Function, model: paddle.Model, loader: Any, callbacks: Any, mode: str, *args: Any) -> Any:
    """Every rank evaluates all of the data, so all see one process's figures, and stop early together."""
    if mode == "train":
        return original(model, loader, callbacks, mode, *args)
    loader = getattr(loader, "source", loader)
    if has_sampler_for_ranks(loader):
        loader = internals.loader_copy(loader)
        loader.batch_sampler = BatchSampler(loader.dataset, batch_size=loader.batch_sampler.batch_size)
    with paddle.no_grad(), internals.as_one_rank(model):
        return original(model, loader, callbacks, mode, *args)


def _fit(original: Function, model: paddle.Model, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if not world().is_local:
        world().barrier("the end of Model.fit")  # its callbacks save on rank 0


def _save_model(original: Function, model: paddle.Model, path: str, training: bool = True) -> None:
    """Paddle's writes on rank 0, and the others would go on to load a file that is not there yet."""
    if training:
        internals.save_for_training(model, path)
    else:
        _export(original, model, path, training)
        world().barrier("Model.save", Phase.READING)


def install() -> None:
    running = script()
    wrappers: list[tuple[Any, str, Function]] = [
        *((kind, "__init__", _construct) for kind in (Optimizer, Adam, AdamW)),
        *((kind, "step", _step) for kind in (Optimizer, Adam, AdamW, LBFGS)),
        (Optimizer, "minimize", _step),
        (*internals.UNSCALE, _unscale),
        (paddle.nn.utils, "clip_grad_norm_", _clip_norm),
        (AUTOGRAD, "run_backward", backward.backward),
        (AUTOGRAD, "run_partial_grad", backward.partial_backward),
        *((KERNELS, name, _batch_norm) for name in ("batch_norm", "sync_batch_norm_")),
        (KERNELS, "batch_norm_", _compiled_batch_norm),
        (KERNELS, "embedding", _embedding),
        (nn.Layer, "__call__", interception.call_layer),
        *((nn.Layer, name, _set_state_dict) for name in ("set_state_dict", "set_dict", "load_dict")),
        (paddle.DataParallel, "__init__", _wrap_for_ranks),
        (paddle.DataParallel, "forward", _pass_on),
        (*internals.FLEETS_AVERAGING, lambda *_, **__: None),
        (DataLoader, "__iter__", unwrapped_loaders.iterate),
        *((np.random, name, running.streams.numpy_draw) for name in NUMPY_DRAWS),
        *((internals.PROCESS_GROUP, name, _collective) for name in internals.COLLECTIVES),
        *((owner, "save", _save) for owner in (paddle, paddle.framework, paddle.framework.io)),
        (paddle.jit, "save", _export),
        (*internals.MODELS_EPOCH, _run_epoch),
        (paddle.Model, "fit", _fit),
        (paddle.Model, "save", _save_model),
    ]
    for owner, name, wrapper in wrappers:
        running.wrap(owner, name, wrapper)
    running.replace(internals.Parameter, "grad", property(_gradient, Tensor.grad.__set__))

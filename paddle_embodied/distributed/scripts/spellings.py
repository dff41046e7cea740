"""The calls that a script makes: `enable_auto_dp`, and Paddle's names for sharding, each of which implies it."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.optimizer import Optimizer

from paddle_embodied.core.errors import brief, require, unknown
from paddle_embodied.distributed.comm.world import DEFAULT_TIMEOUT, world
from paddle_embodied.distributed.scripts import interception, patches
from paddle_embodied.distributed.scripts.loader import ShardedLoader
from paddle_embodied.distributed.scripts.patches import live_objects, outermost_layers
from paddle_embodied.distributed.scripts.state import Function, script
from paddle_embodied.distributed.sharding import labels, saving
from paddle_embodied.distributed.sharding.bucket import WeightSource
from paddle_embodied.distributed.sharding.gathering import LayerHook
from paddle_embodied.distributed.sharding.models import shard
from paddle_embodied.distributed.sharding.optimizer import ShardedOptimizer
from paddle_embodied.distributed.sharding.parameters import GatheredParameter, ManagedParameter
from paddle_embodied.distributed.sharding.refusals import refuse_unless
from paddle_embodied.distributed.sharding.stages import ShardingStage2, ShardingStage3, as_stage
from paddle_embodied.ops import internals

_LOSSES = ("auto", "mean", "sum")
# Paddle's own would label the batch as Shard, and cannot read sharded parameters.
_REDIRECTED = "shard_dataloader shard_layer shard_optimizer shard_scaler fully_shard save_state_dict load_state_dict"


def enable_auto_dp(timeout: float = DEFAULT_TIMEOUT, loss: str = "auto") -> None:
    """Joins the ranks, and makes DataLoaders split their batches and backward passes average their gradients.

    `loss` says how the ranks' losses combine. With "auto", the loss of a batch that is split here must have a form
    that is known to give one process's result. A late rank is awaited for `timeout` seconds.
    """
    if loss not in _LOSSES:
        raise unknown("loss", loss, _LOSSES)
    world().set_timeout(timeout)
    script().loss = loss
    ensure_enabled()


def ensure_enabled() -> None:
    running = script()
    internals.set_paddle_auto_dp(False)  # Paddle's would sum the gradients once more
    if world().size == 1 or running.is_enabled:
        return
    running.is_enabled = True
    running.streams.unify()
    running.replicas.join()
    patches.install()
    for name in ("state_dict", "set_state_dict"):
        running.wrap(Optimizer, name, _optimizer_state)
    for name in _REDIRECTED.split():
        running.replace(paddle.distributed, name, globals().get(name) or getattr(saving, name))


def disable_auto_dp() -> None:
    """Puts Paddle back as it was."""
    script().restore_paddle()
    script.cache_clear()


def shard_dataloader(
    dataloader: Iterable[Any],
    meshes: Any,
    input_keys: Any = None,
    shard_dims: Any = None,
    is_dataset_splitted: bool = False,
) -> ShardedLoader:
    """Splits each batch over all ranks, unless `is_dataset_splitted` says that each rank's loader is its own.

    Every tensor of a batch is treated alike, so `input_keys` and `shard_dims`, which Paddle needs, are only checked.
    """
    mesh, *others = meshes if isinstance(meshes, list | tuple) else [meshes]
    require(all(other == mesh for other in others), "Auto-DP takes one mesh, not one for each pipeline stage.")
    for dimension in shard_dims if isinstance(shard_dims, list | tuple) else [shard_dims]:
        known = (None, *mesh.dim_names, *range(mesh.ndim))
        require(dimension in known, f"shard_dims names '{dimension}', and the mesh has {brief(mesh.dim_names)}.")
    _prepare_for(mesh)
    return ShardedLoader(dataloader, mesh, is_dataset_splitted, input_keys)


def _prepare_for(mesh: Any, parameters: Iterable[Tensor] = ()) -> None:
    world().check_mesh(mesh)
    ensure_enabled()
    if world().size > 1:
        interception.install()
        script().labelled.update({id(item): item for item in parameters})


def shard_layer(
    layer: nn.Layer, process_mesh: Any, shard_fn: None = None, input_fn: Any = None, output_fn: Any = None
) -> nn.Layer:
    """Makes the parameters Replicate dtensors with rank 0's values, in place, so ties and optimizers stay valid."""
    require(shard_fn is None, "Auto-DP decides the placements: leave shard_fn out, and give shard_optimizer a stage.")
    model = next(layer.children()) if isinstance(layer, paddle.DataParallel) else layer
    if model in script().meshes:
        return layer
    _prepare_for(process_mesh, model.parameters())
    script().meshes[model] = process_mesh
    if world().size > 1:
        patches.adopt([model])
        for parameter in filter(internals.has_memory, model.parameters()):
            labels.put_on(parameter, process_mesh)
    if input_fn is not None:
        layer.register_forward_pre_hook(lambda _, inputs: input_fn(inputs, process_mesh))
    if output_fn is not None:
        layer.register_forward_post_hook(lambda _, inputs, outputs: output_fn(outputs, process_mesh))
    return layer


def shard_optimizer(
    optimizer: Any, shard_fn: Any = None, gradient_accumulation_steps: int = 1, *, source: WeightSource | None = None
) -> ShardedOptimizer:
    """Shards `optimizer`, and the layers that it trains, at the stage `shard_fn`.

    With `gradient_accumulation_steps`, only every n-th `step()` and `clear_grad()` acts. `source` gives the first
    weights one at a time, so a model built under `LazyGuard` is never whole on any rank.
    """
    optimizer = internals.without_fleets_wrapper(optimizer)
    if shard_fn is None and hasattr(optimizer, "auto_dp_sharded"):  # `fully_shard` has done it
        return optimizer.auto_dp_sharded
    running, stage = script(), as_stage(shard_fn or _stage_from_fully_shard(optimizer))
    trained = internals.optimizer_parameters(optimizer)
    layers = _trained_layers(trained, stage.mesh or world().mesh())
    mesh = running.meshes[layers[0]] if layers else stage.mesh or world().mesh()
    _prepare_for(mesh, trained)
    sharded = shard(layers, optimizer, stage, mesh, source, gradient_accumulation_steps)
    sharded.engine.check_step = running.shares.check_step
    running.optimizers[id(sharded)] = sharded
    # A script, or a library, may go on using the optimizer that it made.
    for name in ("step", "minimize", "clear_grad", "clear_gradients", "state_dict", "set_state_dict"):
        setattr(optimizer, name, functools.partial(interception.with_dense_parameters, getattr(sharded, name)))
    optimizer.auto_dp_sharded = sharded
    return sharded


def shard_scaler(scaler: Any) -> Any:
    """Every GradScaler already acts on the gradient of the whole batch."""
    return scaler


def fully_shard(
    module: nn.Layer,
    *,
    mesh: Any = None,
    reshard_after_forward: bool | None = None,
    shard_placement_fn: Any = None,
    mp_policy: Any = None,
    offload_policy: Any = None,
    ignored_params: Any = None,
    enable_tensor_fusion_and_overlap: bool = True,
) -> nn.Layer:
    """Paddle's spelling of stage 3. The optimizer is sharded in place, when the model first runs.

    Layers inside `module` that it was called on before become the units. Tensors are always fused, with overlap.
    """
    dtype = str(getattr(mp_policy, "param_dtype", None) or "float32").removeprefix("paddle.")
    is_offloaded = offload_policy is not None and type(offload_policy).__name__ != "OffloadPolicy"
    refuse_unless(
        shard_placement_fn is None and not ignored_params and not is_offloaded,
        "fully_shard uses flat buckets. Leave out shard_placement_fn, ignored_params and offloading.",
    )
    mesh = mesh or paddle.distributed.auto_parallel.get_mesh() or world().mesh()
    model, stages = next(module.children()) if isinstance(module, paddle.DataParallel) else module, script().stages
    units = [name for name, layer in model.named_sublayers() if stages.pop(layer, None)]
    kind = ShardingStage2 if reshard_after_forward is False else ShardingStage3
    stages[model] = kind("dp" if "dp" in mesh.dim_names else mesh.ndim - 1, mesh, units=units or None, dtype=dtype)
    model.register_forward_pre_hook(LayerHook(_shard_its_optimizers))
    return shard_layer(module, mesh)


@contextlib.contextmanager
def whole_weights(*layers: nn.Layer) -> Iterator[None]:
    """For code that reads the memory of parameters itself. They stay whole until the next pass or step has ended."""
    for parameter in (parameter for layer in layers for parameter in layer.parameters()):
        if isinstance(parameter, GatheredParameter) and parameter.owner.unit is not None:
            parameter.owner.unit.expose(pin=True)
    yield


def _stage_from_fully_shard(optimizer: Any) -> Any:
    ids = {id(parameter) for parameter in internals.optimizer_parameters(optimizer)}
    marked = {layer: stage for layer, stage in script().stages.items() if ids & set(map(id, layer.parameters()))}
    stage = next(iter(marked.values()), None)
    return dataclasses.replace(stage, units=None) if stage and len(marked) > 1 else stage  # paths are one model's


def _optimizer_state(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """After `fully_shard`, a script may load the optimizer's state before the model has run."""
    if hasattr(optimizer, "auto_dp_sharded") or not script().stages or not _stage_from_fully_shard(optimizer):
        return original(optimizer, *args, **kwargs)
    return getattr(shard_optimizer(optimizer), original.__name__)(*args, **kwargs)


def _shard_its_optimizers(layer: nn.Layer, inputs: Any) -> None:
    trained = [parameter for parameter in layer.parameters() if not parameter.stop_gradient]
    if layer not in script().stages or not paddle.is_grad_enabled():
        return
    if trained and not any(isinstance(parameter, ManagedParameter) for parameter in trained):
        refuse_unless(
            outermost_layers(trained) == [layer], "Call fully_shard on the whole model too, after its layers."
        )
        places = {id(parameter): place for place, parameter in enumerate(trained)}

        def first_place(optimizer: Any) -> int:
            held = [places[id(item)] for item in internals.optimizer_parameters(optimizer) if id(item) in places]
            return min(held, default=len(places))

        for optimizer in sorted(live_objects(Optimizer), key=first_place):
            if first_place(optimizer) < len(places):
                shard_optimizer(optimizer)


def _trained_layers(trained: list[Tensor], mesh: Any) -> list[nn.Layer]:
    """Those from `shard_layer`. Any others that hold trained parameters are put on the mesh now."""
    ids, meshes = {id(parameter) for parameter in trained}, script().meshes
    layers = [layer for layer in meshes if any(id(item) in ids for item in layer.parameters())]
    inside = {id(item) for layer in layers for item in layer.parameters()}
    others = [parameter for parameter in trained if id(parameter) not in inside]
    if others:
        mesh = meshes[layers[0]] if layers else mesh
        layers += [shard_layer(layer, mesh) for layer in outermost_layers(others)]
    inner = {id(part) for layer in layers for part in layer.sublayers()}
    return [layer for layer in layers if id(layer) not in inner]

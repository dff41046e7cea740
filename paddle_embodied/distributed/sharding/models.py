"""Hands a model's parameters to an engine, and shards its optimizer."""

import functools
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.files import digest
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.sharding.bucket import WeightSource
from paddle_embodied.distributed.sharding.engine import Engine
from paddle_embodied.distributed.sharding.optimizer import ShardedOptimizer, WholeStateOptimizer
from paddle_embodied.distributed.sharding.paddle_optimizers import can_shard_state, read_settings
from paddle_embodied.distributed.sharding.parameters import ManagedParameter
from paddle_embodied.distributed.sharding.stages import ShardingStage0
from paddle_embodied.ops import internals

logger = logging.getLogger(__name__)


def shard(
    layers: Sequence[nn.Layer],
    optimizer: Any,
    stage: ShardingStage0,
    mesh: Any,
    source: WeightSource | None = None,
    every: int = 1,
) -> ShardedOptimizer:
    """`layers` are the outermost that `optimizer` trains. Only every n-th `step()` and `clear_grad()` acts."""
    trained = internals.optimizer_parameters(optimizer)
    require(
        not any(isinstance(item, ManagedParameter) and not item.stop_gradient for item in trained),
        "Some of these parameters already belong to another sharded optimizer.",
    )
    settings = read_settings(optimizer) if can_shard_state(optimizer) else None
    model = layers[0] if len(layers) == 1 else nn.LayerDict({str(index): layer for index, layer in enumerate(layers)})
    copy_from_first_rank(model.buffers())
    engine = Engine(model, _parameters_to_take(model, trained), stage, mesh, source)
    for layer in layers:
        engine.watch(layer)
        layer.clear_gradients = functools.partial(_clear_gradients, layer)
    if settings is not None:
        return ShardedOptimizer(optimizer, engine, settings, every)
    if engine.shard_groups.level:
        logger.warning(
            f"{type(optimizer).__name__} runs its own step on whole tensors, so its state is not sharded. "
            "To shard it, write it as an update rule: see register_update_rule."
        )
    return WholeStateOptimizer(optimizer, engine, every)


def engines_of(tensors: Iterable[Tensor]) -> list[Any]:
    return list(dict.fromkeys(item.owner.engine for item in tensors if isinstance(item, ManagedParameter)))


def _parameters_to_take(model: nn.Layer, trained: list[Tensor]) -> dict[str, Tensor]:
    """The trained ones, and the model's frozen ones, which stage 3 shards too."""
    ids, inside = {id(parameter) for parameter in trained}, {id(item) for item in model.parameters()}
    parameters = {name: item for name, item in model.named_parameters() if id(item) in ids or item.stop_gradient}
    parameters |= {f"parameter_{index}": item for index, item in enumerate(trained) if id(item) not in inside}
    return {
        name: item
        for name, item in parameters.items()
        if not isinstance(item, ManagedParameter) and item.is_floating_point() and 0 not in item.shape
    }


def _clear_gradients(layer: nn.Layer, set_to_zero: bool = True) -> None:
    """Clears in one go the engines that lie wholly inside the layer."""
    parameters = [item for item in layer.parameters() if not item.stop_gradient]
    ids = {id(item) for item in layer.parameters()}
    whole = [item for item in engines_of(parameters) if all(id(member.parameter) in ids for member in item.members)]
    for engine in whole:
        engine.clear_gradients(set_to_zero)
    for parameter in parameters:
        if not isinstance(parameter, ManagedParameter) or parameter.owner.engine not in whole:
            parameter.clear_gradient(set_to_zero)


@paddle.no_grad()
def copy_from_first_rank(tensors: Iterable[Tensor]) -> None:
    """Sharded parameters are left out, since they are equal already."""
    ranks = world()
    if ranks.size == 1:
        return
    plain = [item for item in tensors if not isinstance(item, ManagedParameter) and internals.has_memory(item)]
    own = [internals.local(item).detach() for item in plain if 0 not in item.shape]
    shapes = ranks.all_gather_object("copying rank 0's weights", digest([list(tensor.shape) for tensor in own]))
    others = [rank for rank, listed in enumerate(shapes) if listed != shapes[0]]
    require(not others, f"Rank {brief(others)} built a model with other shapes than rank 0.")

    def broadcast() -> None:
        for tensor in own:
            if tensor.is_contiguous():  # what is not, such as a broadcast constant, cannot be written in place
                flat = tensor.reshape([-1]).clone()  # Paddle cannot view a part of a larger buffer as bytes
                ranks.everyone.broadcast(flat.view("uint8"))
                internals.copy_into(tensor, flat.reshape(tensor.shape))

    if own:
        ranks.scheduler.run_together("copying rank 0's weights", broadcast)

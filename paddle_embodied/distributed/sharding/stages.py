"""What to shard, and over which ranks."""

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import paddle.distributed as dist
from paddle import Tensor

from paddle_embodied.core.errors import UserError, require, unknown
from paddle_embodied.distributed.comm.world import World
from paddle_embodied.ops import internals


@dataclass(frozen=True)
class ShardingStage0:
    """Shards nothing. State is sharded along `sharding_mesh_dim` by the stages below, and summed over other axes.

    `units` are the layer paths gathered one at a time at stage 3; by default, the members of each LayerList and
    top-level Sequential. With `dtype="bfloat16"` they are stored and sent in it, except the paths in `float32`.
    They are widened while they compute, but for the parameters named in `narrow`, which become bfloat16 themselves.
    With `only_narrow`, all others stay float32, so that nothing is widened.
    """

    level: ClassVar[int] = 0
    sharding_mesh_dim: int | str = 0
    mesh: Any = None
    _: KW_ONLY
    units: Sequence[str] | None = None
    dtype: str = "float32"
    float32: Sequence[str] = ()
    narrow: Collection[str] = ()
    only_narrow: bool = False
    bucket_mb: float = 16.0


class ShardingStage1(ShardingStage0):
    """Shards the optimizer's state."""

    level = 1


class ShardingStage2(ShardingStage0):
    """Shards gradients too, during the backward pass."""

    level = 2


class ShardingStage3(ShardingStage0):
    """Shards parameters too."""

    level = 3


STAGES = (ShardingStage0, ShardingStage1, ShardingStage2, ShardingStage3)


def as_stage(stage: Any) -> ShardingStage0:
    """Ours, Paddle's, or None for stage 0."""
    if stage is None or isinstance(stage, ShardingStage0):
        return stage or ShardingStage0()
    for ours in STAGES[1:]:
        if isinstance(stage, getattr(dist, ours.__name__)):
            mesh, dimension = internals.sharding_of(stage)
            return ours(dimension, mesh)
    raise UserError(f"shard_optimizer takes ShardingStage1, 2 or 3, not {type(stage).__name__}.")


class ShardGroups:
    """A stage on a mesh: who shares a buffer's shards, and who holds copies of this rank's."""

    def __init__(self, stage: ShardingStage0, mesh: Any, ranks: World) -> None:
        require(stage.dtype in ("float32", "bfloat16"), f"dtype must be float32 or bfloat16, not {stage.dtype}.")
        ranks.check_mesh(mesh)
        self.world, self.mesh, self.level = ranks, mesh, stage.level if ranks.size > 1 else 0
        self.latest_reduction: Any = None  # the gradients that were sent last, and may still be under way
        axis = stage.sharding_mesh_dim
        if axis not in (*mesh.dim_names, *range(mesh.ndim)):
            raise unknown("mesh dimension", axis, mesh.dim_names)
        self.axis = mesh.dim_names.index(axis) if isinstance(axis, str) else axis
        grid = np.moveaxis(np.reshape(mesh.process_ids, mesh.shape), self.axis, -1)
        grid = np.sort(grid.reshape(-1, mesh.shape[self.axis] if self.level else 1), axis=1)
        self.shards, self.copies = ranks.group(grid.tolist()), ranks.group(grid.T.tolist())

    def as_partial(self, flat: Tensor) -> Tensor:
        """A label only. `dist.reshard` from Replicate would zero every rank but the first."""
        return self._labelled(flat, [dist.Partial(dist.ReduceType.kRedSum)] * self.mesh.ndim)

    def as_shard(self, flat: Tensor) -> Tensor:
        """Shard along the sharding axis; at stage 0, Replicate."""
        sharded = [self.level > 0 and axis == self.axis for axis in range(self.mesh.ndim)]
        return self._labelled(flat, [dist.Shard(0) if is_sharded else dist.Replicate() for is_sharded in sharded])

    def _labelled(self, flat: Tensor, placements: list) -> Tensor:
        return flat if self.world.size == 1 else internals.from_local(flat, self.mesh, placements)

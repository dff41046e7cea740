"""Divides a model's parameters into units and buckets. It allocates nothing, so a dry run can use it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from paddle import Tensor, nn

from paddle_embodied.core import paths
from paddle_embodied.distributed.sharding.stages import ShardingStage0
from paddle_embodied.ops import internals

_MOST_LEFT_WHOLE = 1 << 16  # elements. Beside narrow parameters, so small a one is not worth a collective of its own


@dataclass
class BucketPlan:
    unit: str | None  # None for parameters that are always whole
    trainable: bool
    dtype: str  # in which its weights are stored and sent
    parameter_dtype: str
    on_demand: bool  # its parameters have values only while their unit runs
    parameters: dict[str, Tensor] = field(default_factory=dict)

    @property
    def elements(self) -> int:
        return sum(math.prod(parameter.shape) for parameter in self.parameters.values())


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def _default_units(layer: nn.Layer, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, nn.Layer]]:
    is_list = isinstance(layer, nn.LayerList) or (isinstance(layer, nn.Sequential) and depth <= 1)
    for name, child in layer.named_children():
        if is_list and not isinstance(child, nn.LayerList | nn.LayerDict | nn.ParameterList):
            yield prefix + name, child
        else:
            yield from _default_units(child, f"{prefix}{name}.", depth + 1)


def find_units(model: nn.Layer, patterns: Sequence[str] | None) -> dict[str, nn.Layer]:
    if patterns is None:
        return dict(_default_units(model))
    layers = dict(model.named_sublayers())
    chosen = [
        name for name in paths.select(layers, patterns, "units") if any(paths.is_named(name, p) for p in patterns)
    ]
    return {name: layers[name] for name in chosen if not any(name.startswith(f"{outer}.") for outer in chosen)}


def _owners(model: nn.Layer, units: Mapping[str, nn.Layer]) -> dict[int, str | None]:
    """Each parameter's unit. One that is also reached from elsewhere has none, and stays whole.

    So do the running statistics that Paddle keeps as frozen parameters, since kernels write into them.
    """
    unit_names = {id(layer): name for name, layer in units.items()}
    owners: dict[int, str | None] = {}

    def visit(layer: nn.Layer, unit: str | None) -> None:
        unit = unit or unit_names.get(id(layer))
        for parameter in layer.parameters(include_sublayers=False):
            is_shared = owners.get(id(parameter), unit) != unit
            is_statistic = parameter.stop_gradient and bool(internals.statistics_of(layer))
            owners[id(parameter)] = None if is_shared or is_statistic else unit
        for child in layer.children():
            visit(child, unit)

    visit(model, None)
    return owners


def plan_buckets(
    model: nn.Layer, parameters: Mapping[str, Tensor], units: Mapping[str, nn.Layer], stage: ShardingStage0, level: int
) -> list[BucketPlan]:
    """In the model's order. A unit has buckets of its own where it is sharded or stored in bfloat16."""
    owners = _owners(model, units)
    plans: list[BucketPlan] = []
    filling: dict[tuple, BucketPlan] = {}
    for name, parameter in parameters.items():
        unit = owners.get(id(parameter))
        dtype = own_dtype = dtype_name(parameter)
        if unit is not None and dtype == "float32" and not any(paths.is_under(name, p) for p in stage.float32):
            dtype = stage.dtype if name in stage.narrow or not stage.only_narrow else dtype
        computed = dtype if name in stage.narrow else own_dtype
        if stage.narrow and computed == own_dtype and math.prod(parameter.shape) <= _MOST_LEFT_WHOLE:
            unit, dtype = None, own_dtype
        unit = unit if level == 3 or dtype != own_dtype else None
        key = (unit, not parameter.stop_gradient, dtype, computed)
        if key not in filling or (unit is None and _is_full(filling[key], parameter, stage.bucket_mb)):
            filling[key] = BucketPlan(*key, on_demand=unit is not None and (level == 3 or dtype != computed))
            plans.append(filling[key])
        filling[key].parameters[name] = parameter
    for plan in plans:  # vectors go last, since they often have no weight decay, and are then updated in one call
        plan.parameters = dict(sorted(plan.parameters.items(), key=lambda item: len(item[1].shape) <= 1))
    return plans


def _is_full(plan: BucketPlan, parameter: Tensor, megabytes: float) -> bool:
    return 4 * (plan.elements + math.prod(parameter.shape)) > megabytes * 2**20

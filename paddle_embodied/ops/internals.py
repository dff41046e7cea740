"""Every private name of Paddle that we use. unittests/ops/test_internals.py fails if a release changes one."""

import copy
import ctypes
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.distributed.auto_parallel import auto_dp_utils

SUM = core.ReduceOp.SUM
_CPU = paddle.CPUPlace()


def empty_on_cpu(shape: Sequence[int]) -> Tensor:
    """`paddle.empty` without its argument checks, which cost more than a small kernel."""
    return paddle._C_ops.empty(list(shape), paddle.float32, _CPU)


def from_local(tensor: Tensor, mesh: Any, placements: Sequence[Any]) -> Tensor:
    """Labels this rank's tensor as a dtensor. Nothing is copied or sent."""
    return core.dtensor_from_local(tensor, mesh, placements)


def local(tensor: Tensor) -> Tensor:
    """This rank's memory of a dtensor, outside autograd. A dense tensor is returned as it is."""
    return tensor._local_value() if tensor.is_dist() else tensor


def window(flat: Tensor, start: int, end: int) -> Tensor:
    """Elements [start, end) of a dense flat tensor, sharing its memory."""
    return flat._slice(start, end)


def has_memory(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor._is_initialized()


def free(tensor: Tensor) -> None:
    """Drops the memory and keeps the shape."""
    tensor.get_tensor()._clear()


def refill(tensor: Tensor, source: Tensor) -> None:
    """Points `tensor`, and what the autograd graph saved of it, at the memory of `source`."""
    tensor.get_tensor()._share_data_with(source.get_tensor())


def become(tensor: Tensor, source: Tensor) -> None:
    """Makes the same Python object hold `source`, which may be a dtensor where it was dense."""
    source._share_underline_tensor_to(tensor)


def after_gradient(parameter: Tensor, callback: Callable[[], None]) -> None:
    """Calls back each time a backward pass has added to `parameter.grad`."""
    parameter._register_backward_hook(callback)


def add_gradient(parameter: Tensor, gradient: Tensor) -> None:
    """Adds to `parameter.grad`, also while the parameter itself has no memory. No hook runs."""
    if has_memory(parameter.grad):
        local(parameter.grad).add_(local(gradient))
    else:
        parameter._copy_gradient_from(gradient)


def after_backward(callback: Callable[[bool], None]) -> None:
    """Calls back once, when the running backward pass ends, with whether it was the outermost one.

    Reentrant recomputation runs a pass inside a pass, and only the Python stack tells them apart.
    """

    def ended() -> None:
        frame, passes = inspect.currentframe(), 0
        while frame is not None:
            in_paddle = frame.f_globals.get("__name__", "").startswith("paddle.")
            passes += in_paddle and frame.f_code.co_name == "backward" and "run_backward" in frame.f_code.co_names
            frame = frame.f_back
        callback(passes <= 1)

    core.eager._add_backward_final_hook(ended)


def fused_adamw(
    buffers: Sequence[Tensor], step: int, rate: float, betas: tuple[float, float], epsilon: float, decay: float
) -> None:
    """The kernel of `paddle.optimizer.AdamW`, which has no public form for buffers of one's own."""
    weight, gradient, first, second = buffers
    rates, *powers = (paddle.full([1], value, "float32") for value in (rate, betas[0] ** step, betas[1] ** step))
    tensors = (weight, gradient, rates, first, second, None, *powers, None, None)
    paddle._C_ops.adamw_(*tensors, *betas, epsilon, 1.0, decay, True, False, 1000, False, True, False)


def store() -> Any:
    """The key-value store through which the launcher's ranks first meet."""
    return core.create_or_get_global_tcp_store()


def open_store(host: str, port: int, is_host: bool) -> Any:
    return core.TCPStore(host, port, is_host, 0, 900)  # for 0 ranks, so that the host does not wait for the others


def gloo_group(store: Any, rank: int, size: int, group_id: int) -> Any:
    return core.ProcessGroupGloo.create(store, rank, size, group_id)


def set_paddle_auto_dp(enabled: bool) -> None:
    auto_dp_utils._enable_auto_dp_mode = enabled


def optimizer_groups(optimizer: Any) -> list[dict[str, Any]]:
    """Each parameter group with every option filled in, under the names of the optimizer's own attributes."""
    names = ["beta1", "beta2", "epsilon", "weight_decay", "momentum", "use_nesterov", "rescale_grad", "amsgrad"]
    names += ["lazy_mode", "regularization_coeff", "apply_decay_param_fun", "lr_ratio", "grad_clip"]
    defaults = {name: getattr(optimizer, f"_{name}", None) for name in names}
    defaults["regularization"] = optimizer.regularization
    listed = optimizer._parameter_list or []
    groups = optimizer._param_groups if listed and isinstance(listed[0], dict) else [{"params": listed}]
    return [{**defaults, **group} for group in groups]


def regularizer_strength(regularizer: Any) -> float:
    return float(regularizer._coeff)


def scheduler(optimizer: Any) -> Any:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def has_stepped(optimizer: Any) -> bool:
    """Whether Paddle's optimizer holds moments of its own, from steps or from `set_state_dict`."""
    return any(optimizer._accumulators.values()) or bool(optimizer._accumulators_holder)


def sharding_of(stage: Any) -> tuple[Any, Any]:
    """The mesh and the dimension that one of Paddle's ShardingStage objects was given."""
    return stage._mesh, stage._sharding_mesh_dim


def uses_batch_statistics(layer: Any) -> bool:
    is_batch_norm = isinstance(layer, paddle.nn.layer.norm._BatchNormBase | paddle.nn.BatchNorm)
    return is_batch_norm and layer.training and not layer._use_global_stats


def loader_copy(loader: Any) -> Any:
    """A DataLoader with the same settings and no workers of its own yet."""
    twin = copy.copy(loader)
    twin._iterator, twin._persistent_workers = None, False
    return twin


def copy_into(target: Tensor, source: Tensor) -> None:
    """Overwrites the memory of a dense window. `copy_` and `set_value` may give it new memory instead."""
    if target.place.is_cpu_place() and source.place.is_cpu_place():
        source = source.contiguous()
        if source.shape != target.shape or source.dtype != target.dtype:
            raise ValueError(f"Cannot copy {source.shape} {source.dtype} into {target.shape} {target.dtype}.")
        ctypes.memmove(target.data_ptr(), source.data_ptr(), math.prod(source.shape) * source.element_size())
    elif target.ndim:
        target[:] = source
    else:
        paddle.assign(source, target)

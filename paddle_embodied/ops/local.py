"""Steps out of dtensors and back."""

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.core.trees import leaves, map_leaves


def on_local_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `function` on dense tensors, with gradients: for the few operations that Paddle lacks for dtensors."""
    convert = paddle.distributed.auto_parallel.api

    def to_local(value: Any) -> Any:
        is_dist = isinstance(value, Tensor) and value.is_dist()
        return convert.dtensor_to_local(value, value.process_mesh, value.placements) if is_dist else value

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        model = next((tensor for tensor in leaves((args, kwargs), Tensor) if tensor.is_dist()), None)
        result = function(*map_leaves(to_local, args), **map_leaves(to_local, kwargs))
        if model is None:
            return result
        mesh, placements = model.process_mesh, model.placements
        return map_leaves(
            lambda x: convert.dtensor_from_local(x.contiguous(), mesh, placements) if isinstance(x, Tensor) else x,
            result,
        )

    return wrapper

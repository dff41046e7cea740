"""Between NumPy arrays and tensors, bfloat16 included."""

from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.core.trees import map_leaves
from paddle_embodied.ops import internals


def to_array(tensor: Tensor) -> np.ndarray:
    """This rank's values. A float32 CPU tensor shares its memory with the result."""
    tensor = internals.local(tensor).detach().contiguous()
    if tensor.dtype == paddle.float32 and tensor.place.is_cpu_place() and 0 not in tensor.shape:
        return np.from_dlpack(tensor)
    return tensor.numpy().view(ml_dtypes.bfloat16) if tensor.dtype == paddle.bfloat16 else tensor.numpy()


def to_tensor(array: np.ndarray) -> Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return paddle.to_tensor(np.ascontiguousarray(array).view(np.uint16))  # which Paddle reads as bfloat16
    return paddle.to_tensor(array.astype(np.int32) if array.dtype == np.uint16 else array)


def to_tensors(tree: Any) -> Any:
    """The nest with each numeric array as a tensor."""
    return map_leaves(lambda x: to_tensor(x) if isinstance(x, np.ndarray) and x.dtype.kind in "fiub" else x, tree)

"""Pixels reach the device as small integers, and are scaled there."""

import paddle
from paddle import Tensor

from paddle_embodied.ops.exporting import exportable

_STEP, _MIDDLE = 1 / 256, 128  # of `transforms.images.compact`'s int16, in grey levels


@exportable
def signed_pixels(x: Tensor) -> Tensor:
    """A result of `transforms.images.compact`, in any arrangement, as float32 in -1..1."""
    if x.dtype == paddle.uint8:
        return x.astype("float32").scale_(2 / 255, -1.0)
    if x.dtype == paddle.int16:
        return x.astype("float32").scale_(_STEP * 2 / 255, _MIDDLE * 2 / 255 - 1)
    return x

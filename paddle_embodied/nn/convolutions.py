"""Convolutions and their norms, on channels-last images or sequences."""

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor, nn

from paddle_embodied.nn.layers import constant_parameter, freeze, normal_parameter
from paddle_embodied.ops import internals
from paddle_embodied.ops.channel_norms import batch_norm, folded, group_norm
from paddle_embodied.ops.grid_convolution import convolve, convolve_transposed

EPSILON = 1e-5


class Convolution(nn.Layer):
    """`kernel` has one side for sequences, and two for images. At a stride of 1, odd sides keep the size."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: Sequence[int],
        stride: int = 1,
        bias: bool = True,
        std: float | None = None,
    ) -> None:
        super().__init__()
        self.stride = stride
        self.stored_axes = (len(kernel) + 1, len(kernel), *range(len(kernel)))  # PyTorch has [out, in, *kernel]
        std = (3 * inputs * math.prod(kernel)) ** -0.5 if std is None else std
        self.weight = normal_parameter(self, [*kernel, inputs, outputs], std)
        self.bias = constant_parameter(self, [outputs], 0.0) if bias else None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return convolve(x, self.weight, self.bias, self.stride, residual)


class Upsampling(nn.Layer):
    """A transposed convolution that doubles the length of a sequence."""

    stored_axes = (2, 1, 0)

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = normal_parameter(self, [4, width, width], (12 * width) ** -0.5)
        self.bias = constant_parameter(self, [width], 0.0)

    def forward(self, x: Tensor) -> Tensor:
        return convolve_transposed(x, self.weight, self.bias)


class GroupNorm(nn.Layer):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        self.weight = constant_parameter(self, [width], 1.0)
        self.bias = constant_parameter(self, [width], 0.0)

    def forward(self, x: Tensor) -> Tensor:
        return group_norm(x, self.weight, self.bias, self.groups, EPSILON)


class FrozenBatchNorm(nn.Layer):
    """A batch norm that never changes, so that it can be folded into the convolution before it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.running_var = (constant_parameter(self, [width], 1.0) for _ in range(2))
        self.bias, self.running_mean = (constant_parameter(self, [width], 0.0) for _ in range(2))
        freeze(self)

    def folded_into(self, kernel: Tensor) -> tuple[Tensor, Tensor]:
        """That convolution's new kernel, and its bias."""
        return folded(kernel, (self.weight, self.bias, self.running_mean, self.running_var), EPSILON)


class BatchNorm(nn.BatchNorm2D):
    """Of images. The trainer gives it the statistics of all ranks."""

    keeps_unbiased_variance = True  # as PyTorch's does, and Paddle's does not
    KEPT = 0.9  # of the running statistics, at each step

    def __init__(self, width: int) -> None:
        super().__init__(width, self.KEPT, EPSILON, data_format="NHWC")

    def forward(self, x: Tensor) -> Tensor:
        running = list(internals.statistics_of(self).values())
        if not self.training:
            scale = self.weight * (running[1] + EPSILON).rsqrt()
            return x * scale + (self.bias - running[0] * scale)
        y, mean, variance = batch_norm(x, self.weight, self.bias, EPSILON)
        count = math.prod(x.shape[:-1])
        with paddle.no_grad():
            for kept, new in zip(running, (mean, variance * (count / max(1, count - 1))), strict=True):
                internals.copy_into(kept, kept * self.KEPT + new * (1 - self.KEPT))
        return y

"""The U-Net along a chunk's steps. Tensors are [samples, steps, channels]."""

import itertools

import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.models.diffusion.config import LAST_GROUPS, DiffusionConfig
from paddle_embodied.nn.convolutions import Convolution, GroupNorm, Upsampling
from paddle_embodied.nn.layers import Linear
from paddle_embodied.ops.channel_norms import film


def _pointwise(inputs: int, outputs: int) -> Linear:
    return Linear(inputs, outputs, stored_as=(outputs, inputs, 1))


class Unit(nn.Layer):
    def __init__(self, inputs: int, outputs: int, kernel: int, groups: int) -> None:
        super().__init__()
        self.conv, self.norm = Convolution(inputs, outputs, [kernel]), GroupNorm(outputs, groups)

    def forward(self, x: Tensor) -> Tensor:
        return ops.activation(self.norm(self.conv(x)), "mish")


class Block(nn.Layer):
    def __init__(self, inputs: int, outputs: int, condition: int, config: DiffusionConfig) -> None:
        super().__init__()
        self.conv1, self.conv2 = (Unit(width, outputs, config.kernel, config.groups) for width in (inputs, outputs))
        self.film = Linear(condition, outputs * (1 + config.film_scale))
        self.residual_conv = _pointwise(inputs, outputs) if inputs != outputs else None

    @ops.whole_block()
    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        y = self.conv2(film(self.conv1(x), self.film(condition)))
        return self.residual_conv.added_to(y, x) if self.residual_conv else y + x


class Level(nn.Layer):
    """Two blocks, and what then halves or doubles the steps."""

    def __init__(
        self, inputs: int, outputs: int, condition: int, config: DiffusionConfig, resample: nn.Layer | None
    ) -> None:
        super().__init__()
        self.blocks = nn.LayerList(Block(width, outputs, condition, config) for width in (inputs, outputs))
        self.resample = resample

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and that of the blocks alone."""
        for block in self.blocks:
            x = block(x, condition)
        return self.resample(x) if self.resample else x, x


class UNet(nn.Layer):
    def __init__(self, action_dim: int, condition: int, config: DiffusionConfig) -> None:
        super().__init__()
        widths, pairs = config.widths, list(itertools.pairwise((action_dim, *config.widths)))
        halving = [Convolution(width, width, [3], stride=2) for width in widths[:-1]]
        self.down = nn.LayerList(
            Level(*pair, condition, config, halve) for pair, halve in zip(pairs, [*halving, None], strict=True)
        )
        self.middle = Level(widths[-1], widths[-1], condition, config, None)
        self.up = nn.LayerList(
            Level(2 * wide, narrow, condition, config, Upsampling(narrow)) for narrow, wide in reversed(pairs[1:])
        )
        self.last = Unit(widths[0], widths[0], config.kernel, LAST_GROUPS)
        self.head = _pointwise(widths[0], action_dim)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        skips = []
        for level in self.down:
            x, skip = level(x, condition)
            skips.append(skip)
        x, _ = self.middle(x, condition)
        for level in self.up:  # as in the original, the first level's skip is never used
            x, _ = level(paddle.concat([x, skips.pop().astype(x.dtype)], axis=2), condition)
        return self.head(self.last(x))

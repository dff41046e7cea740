"""DaViT, Florence-2's vision tower, and its projector. Activations are [images, rows, columns, width]."""

import functools
import math
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones.sizes import FRAME_POSITIONS, GRID_POSITIONS, DavitSize
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.nn.dropout import path_factors
from paddle_embodied.nn.layers import MLP, Embedding, LayerNorm, Linear, constant_parameter, normal_parameter, project
from paddle_embodied.nn.positions import Angles
from paddle_embodied.ops import grids, precision
from paddle_embodied.ops.arrays import constant
from paddle_embodied.ops.attention import for_each_sample
from paddle_embodied.ops.channel_attention import channel_attention

_EPSILON = 1e-5


class Depthwise(nn.Layer):
    """Adds a depthwise 3x3 convolution of the input to the input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = normal_parameter(self, [width, 1, 3, 3], 27**-0.5)
        self.bias = constant_parameter(self, [width], 0.0)

    def forward(self, x: Tensor) -> Tensor:
        return grids.depthwise(x, self.weight, self.bias, plus_input=True)


class Downsampling(nn.Layer):
    """The strided convolution that opens a stage. The first one reads pixels, so its norm comes after it."""

    def __init__(self, inputs: int, outputs: int, is_first: bool) -> None:
        super().__init__()
        self.is_first = is_first
        self.kernel, self.stride = (7, 4) if is_first else (3, 2)
        self.conv = Linear(inputs * self.kernel**2, outputs, stored_as=(outputs, inputs, self.kernel, self.kernel))
        self.norm = LayerNorm(outputs if is_first else inputs, _EPSILON)

    @ops.whole_block()
    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(grids.unfold(x if self.is_first else self.norm(x), self.kernel, self.stride))
        return self.norm(x) if self.is_first else x


class Windows(NamedTuple):
    """The tokens of an image, window after window.

    The reference pads the windows at an image's edge with zero tokens, and attends to them. Those tokens are all equal,
    so one blank token whose score is raised by the log of their number gives the same result. The blank token is the
    row after the last real one.
    """

    order: np.ndarray
    back: np.ndarray  # where each real token is in `order`
    key_bias: np.ndarray
    ranges: Ranges


@functools.lru_cache(64)
def cut_into_windows(rows: int, columns: int, side: int) -> Windows:
    blank, members, biases = rows * columns, [], []
    grid = np.arange(blank).reshape(rows, columns)
    for top, left in np.ndindex(math.ceil(rows / side), math.ceil(columns / side)):
        real = grid[top * side : (top + 1) * side, left * side : (left + 1) * side].ravel()
        missing = side**2 - len(real)
        biases += [0.0] * len(real)
        if missing:
            members.append(np.append(real, blank))
            biases.append(np.log(missing))
        else:
            members.append(real)
    order = np.concatenate(members)
    ranges = Ranges.blocks([len(window) for window in members])
    return Windows(order, np.argsort(order)[:blank], np.array(biases, np.float32), ranges)


class WindowAttention(nn.Layer):
    def __init__(self, width: int, heads: int, side: int) -> None:
        super().__init__()
        self.heads, self.side = heads, side
        self.qkv = Linear(width, 3 * width)
        self.proj = Linear(width, width)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        images, rows, columns, width = x.shape
        windows = cut_into_windows(rows, columns, self.side)
        in_windows = ops.reordered(x.reshape([-1, width]), windows.order, images)
        q, k, v = project(in_windows, self.qkv, parts=3, head_size=width // self.heads)
        key_bias = constant(windows.key_bias).tile([images])
        mixed = ops.attention(q, k, v, for_each_sample(windows.ranges, images), key_bias=key_bias)
        return self.proj.added_to(residual, ops.reordered(mixed, windows.back, images).reshape(x.shape))


class ChannelAttention(nn.Layer):
    """The channels of a group attend to one another, each described by its values over the whole image."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        self.qkv = Linear(width, 3 * width)
        self.proj = Linear(width, width)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        images, rows, columns, width = x.shape
        q, k, v = project(x.reshape([images, rows * columns, width]), self.qkv, parts=3)
        return self.proj.added_to(residual, channel_attention(q, k, v, self.groups).reshape(x.shape))


class Block(nn.Layer):
    """Attention and an MLP, each after a depthwise convolution that tells a token about its neighbours."""

    def __init__(self, attention: nn.Layer, width: int, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.conv1, self.conv2 = (Depthwise(width) for _ in range(2))
        self.norm1, self.norm2 = (LayerNorm(width, _EPSILON) for _ in range(2))
        self.attn = attention
        self.ffn = MLP(width, 4 * width, "gelu")

    def forward(self, x: Tensor) -> Tensor:
        rate = self.drop_path * self.training
        return self._transform(x, path_factors(x, rate), path_factors(x, rate))

    @ops.whole_block()
    def _transform(self, x: Tensor, attention_factors: Tensor | None, mlp_factors: Tensor | None) -> Tensor:
        x = self.conv1(x)
        x = _with_branch(x, self.attn, self.norm1(x), attention_factors)
        x = self.conv2(x)
        return _with_branch(x, self.ffn, self.norm2(x), mlp_factors)


def _with_branch(x: Tensor, layer: nn.Layer, normed: Tensor, factors: Tensor | None) -> Tensor:
    if factors is None:
        return layer(normed, residual=x)
    branch = layer(normed)
    return x + branch * precision.cast(factors, branch.dtype)


class BlockPair(nn.Layer):
    def __init__(self, width: int, heads: int, window: int, drop_paths: list[float]) -> None:
        super().__init__()
        self.spatial_block = Block(WindowAttention(width, heads, window), width, drop_paths[0])
        self.channel_block = Block(ChannelAttention(width, heads), width, drop_paths[1])

    def forward(self, x: Tensor) -> Tensor:
        return self.channel_block(self.spatial_block(x))


class Davit(nn.Layer):
    def __init__(self, size: DavitSize) -> None:
        super().__init__()
        rates = iter(np.linspace(0, size.drop_path, 2 * sum(size.depths)).reshape(-1, 2).tolist())
        inputs = (3, *size.widths)
        self.convs = nn.LayerList(Downsampling(inputs[i], width, i == 0) for i, width in enumerate(size.widths))
        self.blocks = nn.LayerList(
            nn.LayerList(BlockPair(width, heads, size.window, next(rates)) for _ in range(depth))
            for depth, width, heads in zip(size.depths, size.widths, size.heads, strict=True)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        x = pixels
        for downsampling, pairs in zip(self.convs, self.blocks, strict=True):
            x = downsampling(x)
            for pair in pairs:
                x = pair(x)
        return x


class Projector(nn.Layer):
    """From DaViT's grid to [images, 1 + rows * columns, outputs]: the mean of the tokens, then the tokens."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.row_embeddings, self.column_embeddings = (Embedding(GRID_POSITIONS, width // 2) for _ in range(2))
        # The time code of video frames; a still image uses row 0. It is a parameter because weight files hold it.
        angles = Angles.at(np.arange(FRAME_POSITIONS), width)
        table = nn.initializer.Assign(np.stack([angles.sin, angles.cos], axis=-1).reshape(-1, width))
        self.frame_codes = self.create_parameter([FRAME_POSITIONS, width], default_initializer=table)
        self.frame_codes.stop_gradient = True
        self.image_projection = Linear(width, outputs, bias=False)
        self.image_proj_norm = LayerNorm(outputs, _EPSILON)

    def forward(self, grid: Tensor) -> Tensor:
        images, rows, columns, width = grid.shape
        row, column = (constant(index.ravel()) for index in np.indices((rows, columns)))
        places = paddle.concat([self.column_embeddings(column), self.row_embeddings(row)], axis=1)
        x = grid.reshape([images, -1, width]) + (places + self.frame_codes[:1])
        return self.image_proj_norm(self.image_projection(paddle.concat([x.mean(1, keepdim=True), x], axis=1)))

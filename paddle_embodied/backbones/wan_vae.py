"""Wan's causal video autoencoders, 2.1 and 2.2. They are always frozen, and everything is channels-last.

    latents = WanEncoder(size)(video)    # [clips, 1 + 4k, H, W, 3] -> [clips, 1 + k, H / stride, W / stride, channels]
    video = WanDecoder(size)(latents)    # the other way, in -1..1

Latents are posterior means, already normalised by channel. To go through a clip in pieces, pass one `Stream` to every
call. `wan_vae_names.vae_tensors` gives the upstream names.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import paddle
from paddle import Tensor, nn
from typing_extensions import Self

from paddle_embodied import ops
from paddle_embodied.backbones.wan_vae_size import TIME_STRIDE, WanVaeSize
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.core.weights import Upstream
from paddle_embodied.nn.layers import constant_parameter, freeze, normal_parameter
from paddle_embodied.ops.convolution import NORM_EPSILON, convolution

_MULTIPLIERS = (1, 2, 4, 4)
_PIECE = 1 << 24  # a long clip goes through in pieces whose widest activation has about this many values
_ACCELERATORS_PIECE = 1 << 27  # fewer pieces take fewer launches


@dataclass
class Stream:
    """The last frames that each layer saw. The first piece of a clip has 1 + 4k frames, and later ones 4k."""

    started: bool = False
    is_last: bool = False  # no piece follows, so nothing need be kept
    tails: dict[nn.Layer, Tensor] = field(default_factory=dict)

    def copy(self) -> Self:
        return type(self)(self.started, self.is_last, dict(self.tails))

    def extend(self, layer: nn.Layer, x: Tensor, keep: int) -> Tensor:
        """x after the frames kept for `layer`, whose last `keep` frames are kept in turn."""
        if layer in self.tails:
            x = paddle.concat([self.tails[layer], x], axis=1)
        if not self.is_last:
            self.tails[layer] = x[:, -keep:].clone()
        return x


class Convolution(nn.Layer):
    """Causal in time. With a stride it pads after the rows and columns only, and not at all in time."""

    def __init__(self, inputs: int, outputs: int, kernel: Sequence[int], stride: Sequence[int] = (1, 1, 1)) -> None:
        super().__init__()
        self.stored_as = (outputs, inputs, *kernel)
        self.kernel, self.stride = (1, *kernel)[-3:], stride
        self.weight = normal_parameter(self, [outputs, inputs, *self.kernel], (inputs * math.prod(kernel)) ** -0.5)
        self.bias = constant_parameter(self, [outputs], 0.0)

    def forward(
        self, x: Tensor, stream: Stream | None = None, norm: "ChannelNorm | None" = None, residual: Tensor | None = None
    ) -> Tensor:
        """With `norm`, it reads silu(norm(x))."""
        after = (0, self.kernel[1] // 2, self.kernel[2] // 2)
        before = list(after) if max(self.stride) == 1 else [0, 0, 0]
        if stream is not None:
            frames, reach = x.shape[1], self.kernel[0] - 1
            x = stream.extend(self, x, reach)
            before[0] = reach - (x.shape[1] - frames)
        weight, bias = self.weight, self.bias
        gain = None if norm is None else norm.gamma
        return convolution(x, weight, bias, self.stride, before, after, gain, residual)


class ChannelNorm(nn.Layer):
    def __init__(self, width: int, axes: int = 3) -> None:
        super().__init__()
        self.stored_as = (width, *[1] * axes)
        self.gamma = constant_parameter(self, [width], 1.0)

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.gamma, epsilon=NORM_EPSILON)


class ResidualBlock(nn.Layer):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = ChannelNorm(inputs), Convolution(inputs, outputs, (3, 3, 3))
        self.norm2, self.conv2 = ChannelNorm(outputs), Convolution(outputs, outputs, (3, 3, 3))
        self.conv_shortcut = Convolution(inputs, outputs, (1, 1, 1)) if inputs != outputs else None

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        residual = x if self.conv_shortcut is None else self.conv_shortcut(x)
        return self.conv2(self.conv1(x, stream, self.norm1), stream, self.norm2, residual)


class Middle(nn.Layer):
    """Two residual blocks, and between them one attention head that stays inside each frame."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = ResidualBlock(width, width), ResidualBlock(width, width)
        self.norm = ChannelNorm(width, axes=2)
        self.to_qkv, self.proj = Convolution(width, 3 * width, (1, 1)), Convolution(width, width, (1, 1))

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        x = self.first(x, stream)
        clips, frames, rows, columns, width = x.shape
        q, k, v = paddle.split(self.to_qkv(self.norm(x)).reshape([-1, 3, width]), 3, axis=1)
        mixed = ops.attention(q, k, v, Ranges.blocks([rows * columns] * (clips * frames)))
        return self.second(x + self.proj(mixed.reshape(x.shape)), stream)


def _blocks(inputs: int, outputs: int, count: int) -> nn.LayerList:
    return nn.LayerList(ResidualBlock(outputs if index else inputs, outputs) for index in range(count))


class DownStage(nn.Layer):
    """Divides the frames after the first by `time`, and the sides by `space`."""

    def __init__(self, size: WanVaeSize, inputs: int, outputs: int, time: int, space: int) -> None:
        super().__init__()
        self.time, self.space, self.has_shortcut = time, space, size.version == "2.2"
        self.resnets = _blocks(inputs, outputs, size.blocks)
        self.resample = Convolution(outputs, outputs, (3, 3), (1, 2, 2)) if space > 1 else None
        self.time_conv = Convolution(outputs, outputs, (3, 1, 1), (2, 1, 1)) if time > 1 else None

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        y = x
        for block in self.resnets:
            y = block(y, stream)
        if self.resample is not None:
            y = self.resample(y)
        if self.time_conv is not None:
            y = stream.extend(self, y, 1)
            if stream.started:
                y = self.time_conv(y)
            elif y.shape[1] > 1:
                y = paddle.concat([y[:, :1], self.time_conv(y)], axis=1)
        return y + self._shortcut(x, y.shape) if self.has_shortcut else y

    def _shortcut(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Lists each cell's values by channel, frame, row and column, and averages equal runs of them."""
        inputs, outputs, cell = x.shape[-1], shape[-1], (self.time, self.space, self.space)
        if x.shape == shape:
            return x
        run = inputs * math.prod(cell) // outputs
        kernel = (paddle.eye(outputs, dtype="float32") / run).repeat_interleave(run, axis=1).astype(x.dtype)
        before, bias = (x.shape[1] % self.time, 0, 0), paddle.zeros([outputs], x.dtype)
        return convolution(x, kernel.reshape([outputs, inputs, *cell]), bias, cell, before, (0, 0, 0))


class UpStage(nn.Layer):
    """Multiplies the frames after the first by `time`, and the sides by `space`."""

    def __init__(self, size: WanVaeSize, inputs: int, outputs: int, time: int, space: int) -> None:
        super().__init__()
        self.time, self.has_shortcut = time, size.version == "2.2" and space > 1
        self.outputs = outputs // 2 if size.version == "2.1" and space > 1 else outputs
        self.resnets = _blocks(inputs, outputs, size.blocks + 1)
        self.time_conv = Convolution(outputs, 2 * outputs, (3, 1, 1)) if time > 1 else None
        self.resample = Convolution(outputs, self.outputs, (3, 3)) if space > 1 else None

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        y, alone = x, int(not stream.started)
        for block in self.resnets:
            y = block(y, stream)
        if self.time_conv is not None and y.shape[1] > alone:
            clips, _, rows, columns, width = y.shape
            pairs = self.time_conv(y[:, alone:], stream).reshape([clips, -1, rows * columns, 2, width])
            doubled = pairs.transpose([0, 1, 3, 2, 4]).reshape([clips, -1, rows, columns, width])
            y = paddle.concat([y[:, :1], doubled], axis=1) if alone else doubled
        if self.resample is not None:
            y = self.resample(y.repeat_interleave(2, axis=3).repeat_interleave(2, axis=2))
        return y + self._shortcut(x)[:, alone * (self.time - 1) :] if self.has_shortcut else y

    def _shortcut(self, x: Tensor) -> Tensor:
        """Repeats each channel, and spreads the list over the channels, frames, rows and columns of a cell."""
        clips, frames, rows, columns, inputs = x.shape
        listed = x.repeat_interleave(self.outputs * self.time * 4 // inputs, axis=4)
        cells = listed.reshape([clips * frames, rows, columns, self.outputs, self.time, 2, 2])
        return cells.transpose([0, 4, 1, 5, 2, 6, 3]).reshape([clips, -1, 2 * rows, 2 * columns, self.outputs])


def _units_in_a_piece(x: Tensor, values: int) -> int:
    return max(1, (_PIECE if x.place.is_cpu_place() else _ACCELERATORS_PIECE) // values)


class _Half(nn.Layer):
    """What the encoder and the decoder share."""

    def __init__(self, size: WanVaeSize, inputs: int, first: int, middle: int, last: int, outputs: int) -> None:
        super().__init__()
        self.size = size
        self.conv_in, self.middle = Convolution(inputs, first, (3, 3, 3)), Middle(middle)
        self.norm_out, self.conv_out = ChannelNorm(last), Convolution(last, outputs, (3, 3, 3))

    def _head(self, x: Tensor, stream: Stream) -> Tensor:
        return self.conv_out(x, stream, self.norm_out)

    @paddle.no_grad()
    def _in_pieces(
        self, convert: Callable[[Tensor, Stream], Tensor], x: Tensor, stream: Stream | None, frames: int
    ) -> Tensor:
        state, pieces = stream or Stream(), []
        ends = [*range(frames + (not state.started), x.shape[1], frames), x.shape[1]]
        for start, end in zip([0, *ends], ends, strict=False):
            state.is_last = stream is None and end == ends[-1]
            pieces.append(convert(x[:, start:end] if len(ends) > 1 else x, state))
            state.started = True
        return paddle.concat(pieces, axis=1)


class WanEncoder(_Half):
    def __init__(self, size: WanVaeSize) -> None:
        widths = [size.width * multiplier for multiplier in (1, *_MULTIPLIERS)]
        super().__init__(size, 3 * size.fold**2, widths[0], widths[-1], widths[-1], 2 * size.channels)
        self.stages = nn.LayerList(
            DownStage(size, widths[index], widths[index + 1], time, space)
            for index, (time, space) in enumerate([(1, 2), (2, 2), (2, 2), (1, 1)])
        )
        self.quant_conv = Convolution(2 * size.channels, 2 * size.channels, (1, 1, 1))
        freeze(self)

    def forward(self, video: Tensor, stream: Stream | None = None) -> Tensor:
        """Float32 latents of RGB video [clips, frames, H, W, 3]: uint8, or else floats in -1..1."""
        clips, frames, height, width, _ = video.shape
        if stream is not None and stream.started and (frames % TIME_STRIDE or not frames):
            raise ValueError(f"A clip goes on in multiples of {TIME_STRIDE} frames, not {frames}.")
        self.size.latent_shape(1 if stream is not None and stream.started else frames, height, width)
        values = TIME_STRIDE * clips * height * width * self.size.width // self.size.fold**2
        return self._in_pieces(self._encode, video, stream, TIME_STRIDE * _units_in_a_piece(video, values))

    def _encode(self, x: Tensor, stream: Stream) -> Tensor:
        (clips, frames, height, width, _), fold = x.shape, self.size.fold
        if x.dtype == paddle.uint8:
            x = x.astype("float32").scale_(1 / 127.5, -1.0)
        if fold > 1:  # ordered colour, column, row
            cells = ops.permuted(x.reshape([-1, fold, width // fold, fold, 3]), [0, 2, 4, 3, 1])
            x = cells.reshape([clips, frames, height // fold, width // fold, -1])
        x = self.conv_in(x.astype(self.conv_in.weight.dtype), stream)
        for stage in self.stages:
            x = stage(x, stream)
        posterior = self.quant_conv(self._head(self.middle(x, stream), stream))
        mean, deviation = map(paddle.to_tensor, self.size.moments)
        return (posterior[..., : self.size.channels].astype("float32") - mean) / deviation


class WanDecoder(_Half):
    def __init__(self, size: WanVaeSize) -> None:
        widths = [size.decoder_width * multiplier for multiplier in reversed(_MULTIPLIERS)]
        super().__init__(size, size.channels, widths[0], widths[0], widths[-1], 3 * size.fold**2)
        self.post_quant_conv = Convolution(size.channels, size.channels, (1, 1, 1))
        self.stages = nn.LayerList()
        for width, (time, space) in zip(widths, [(2, 2), (2, 2), (1, 2), (1, 1)], strict=True):
            self.stages.append(UpStage(size, self.stages[-1].outputs if self.stages else width, width, time, space))
        freeze(self)

    def forward(self, latents: Tensor, stream: Stream | None = None) -> Tensor:
        """Float32 RGB video in -1..1, from latents [clips, frames, rows, columns, channels]."""
        clips, _, rows, columns, _ = latents.shape
        values = TIME_STRIDE * clips * rows * columns * 64 * 2 * self.size.decoder_width
        return self._in_pieces(self._decode, latents, stream, _units_in_a_piece(latents, values))

    def _decode(self, x: Tensor, stream: Stream) -> Tensor:
        mean, deviation = map(paddle.to_tensor, self.size.moments)
        x = self.post_quant_conv((x.astype("float32") * deviation + mean).astype(self.conv_in.weight.dtype))
        x = self.middle(self.conv_in(x, stream), stream)
        for stage in self.stages:
            x = stage(x, stream)
        x = self._head(x, stream).astype("float32").clip(-1, 1)
        (clips, frames, rows, columns, _), fold = x.shape, self.size.fold
        cells = x.reshape([-1, columns, 3, fold, fold]).transpose([0, 4, 1, 3, 2])
        return cells.reshape([clips, frames, rows * fold, columns * fold, 3])


# Regular expressions for each half's tensors in either layout, to be ignored by a model that holds only the other.
ENCODER_TENSORS = r"(encoder|quant_conv|conv1)\..*"
DECODER_TENSORS = r"(decoder|post_quant_conv|conv2)\..*"

_IN_BLOCK = {
    "norm1": "residual.0",
    "conv1": "residual.2",
    "norm2": "residual.3",
    "conv2": "residual.6",
    "conv_shortcut": "shortcut",
}
_AT_THE_ENDS = {"conv_in": "conv1", "norm_out": "head.0", "conv_out": "head.2"}
_BETWEEN_HALVES = {"quant_conv": "conv1", "post_quant_conv": "conv2"}


def vae_tensors(
    half: WanEncoder | WanDecoder, ours: str = "", theirs: str = "", original: bool = False
) -> dict[str, Upstream]:
    """Each parameter, with the prefix `ours`, under its two upstream names, with the prefix `theirs`.

    The name in diffusers comes first and so is the one exported, unless `original`.
    """
    layers, tensors = dict(half.named_sublayers()), {}
    for name, parameter in half.named_parameters():
        path, _, leaf = name.rpartition(".")
        names = [f"{theirs}{layer}.{leaf}" for layer in _layer_names(half, path)]
        shape = tuple(parameter.shape) if leaf == "bias" else layers[path].stored_as
        tensors[ours + name] = Upstream(tuple(names[::-1] if original else names), shape)
    return tensors


def _layer_names(half: WanEncoder | WanDecoder, path: str) -> tuple[str, str]:
    if path in _BETWEEN_HALVES:
        return path, _BETWEEN_HALVES[path]
    last = path.rpartition(".")[2]
    if path in _AT_THE_ENDS:
        names = path, _AT_THE_ENDS[path]
    elif path.startswith("stages."):
        names = _stage_names(half, path)
    elif last in _IN_BLOCK:
        index = int(path.startswith("middle.second"))
        names = f"mid_block.resnets.{index}.{last}", f"middle.{2 * index}.{_IN_BLOCK[last]}"
    else:
        names = f"mid_block.attentions.0.{last}", f"middle.1.{last}"
    side = "encoder" if isinstance(half, WanEncoder) else "decoder"
    return f"{side}.{names[0]}", f"{side}.{names[1]}"


def _stage_names(half: WanEncoder | WanDecoder, path: str) -> tuple[str, str]:
    """Upstream, a stage's resampling layers follow its blocks. Version 2.1 numbers all stages' layers in one run."""
    stage, *block = map(int, re.findall(r"\.(\d+)\.", path))
    way, blocks = "down" if isinstance(half, WanEncoder) else "up", len(half.stages[stage].resnets)
    last = path.rpartition(".")[2].replace("resample", "resample.1")
    index, inner = (block[0], _IN_BLOCK[last]) if block else (blocks, last)
    resampler = f"{way}sampler" if half.size.version == "2.2" else "upsamplers.0"
    nested = f"{way}_blocks.{stage}.{f'resnets.{index}' if block else resampler}.{last}"
    if half.size.version == "2.2":
        return nested, f"{way}samples.{stage}.{way}samples.{index}.{inner}"
    running = stage * (blocks + 1) + index
    return f"down_blocks.{running}.{last}" if way == "down" else nested, f"{way}samples.{running}.{inner}"

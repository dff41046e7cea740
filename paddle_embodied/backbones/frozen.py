"""Wan's frozen encoders, as families name them in `Family.encoders`. Paddle is imported only when one is built."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paddle_embodied.backbones.clip_inputs import ClipSize
from paddle_embodied.backbones.umt5_inputs import Umt5Size
from paddle_embodied.backbones.wan_vae_size import WanVaeSize
from paddle_embodied.core.encoders import Encoder
from paddle_embodied.core.weights import WeightMap

_PIXELS_AT_ONCE = 1 << 21  # in one frame of all the clips that are encoded together, which bounds the memory


def _tensor(array: np.ndarray) -> Any:
    from paddle_embodied.ops.arrays import to_tensor

    return to_tensor(np.ascontiguousarray(array))


@dataclass(frozen=True)
class WanEncoderFiles(Encoder):
    """Its weights are a file of their own, or a policy's file that holds them under `policy_prefix`."""

    policy_prefix: str = ""

    def _in_either_file(self, own: WeightMap) -> WeightMap:
        prefix = self.policy_prefix
        if not prefix:
            return own
        tensors = {
            name: replace(item, names=(*item.names, *(prefix + alias for alias in item.names)))
            for name, item in own.tensors.items()
        }
        root = prefix.partition(".")[0]
        rest_of_policy = rf"(?!{re.escape(prefix)}){re.escape(root)}\..*"
        unread = (f"{re.escape(prefix)}({pattern})" for pattern in own.ignored)
        return replace(own, tensors=tensors, ignored=(*own.ignored, *unread, rest_of_policy))


@dataclass(frozen=True)
class WanVideo(WanEncoderFiles):
    """RGB [1 + 4k, H, W, 3], as uint8 or as floats in -1..1, to normalised latents [1 + k, rows, columns, channels].

    Its layer has the two halves, `encoder` and `decoder`.
    """

    size: WanVaeSize

    def build(self) -> Any:
        from paddle import nn

        from paddle_embodied.backbones.wan_vae import WanDecoder, WanEncoder

        return nn.LayerDict({"encoder": WanEncoder(self.size), "decoder": WanDecoder(self.size)})

    def weight_map(self, layer: Any) -> WeightMap:
        from paddle_embodied.backbones.wan_vae import vae_tensors

        tensors = vae_tensors(layer.encoder, "encoder.") | vae_tensors(layer.decoder, "decoder.")
        return self._in_either_file(WeightMap(tensors))

    def feature_shape(self, inputs: np.ndarray) -> tuple[int, ...]:
        return self.size.latent_shape(*inputs.shape[:3])

    def encode(self, layer: Any, inputs: np.ndarray) -> Any:
        return layer.encoder(_tensor(inputs[None]))[0]

    def encode_batch(self, layer: Any, inputs: Sequence[np.ndarray]) -> Iterator[Any]:
        from paddle import concat

        for (shape, _), group in itertools.groupby(inputs, lambda clip: (clip.shape, clip.dtype)):
            clips, at_once = list(group), max(1, _PIXELS_AT_ONCE // math.prod(shape[1:3]))
            for start in range(0, len(clips), at_once):
                yield from layer.encoder(concat([_tensor(clip[None]) for clip in clips[start : start + at_once]]))


@dataclass(frozen=True)
class Umt5Text(WanEncoderFiles):
    """Unpadded token ids [L] to [L, width]."""

    size: Umt5Size
    is_seldom_needed = True

    def build(self) -> Any:
        from paddle_embodied.backbones.umt5 import Umt5Encoder

        return Umt5Encoder(self.size)

    def weight_map(self, layer: Any) -> WeightMap:
        from paddle_embodied.backbones.umt5 import weight_map

        return self._in_either_file(weight_map(layer))

    def feature_shape(self, inputs: np.ndarray) -> tuple[int, ...]:
        return len(inputs), self.size.width

    def encode(self, layer: Any, inputs: np.ndarray) -> Any:
        return layer(_tensor(inputs), [len(inputs)])

    def encode_batch(self, layer: Any, inputs: Sequence[np.ndarray]) -> list[Any]:
        lengths = list(map(len, inputs))
        return layer(_tensor(np.concatenate(inputs)), lengths).split(lengths)


@dataclass(frozen=True)
class ClipImage(WanEncoderFiles):
    """What `clip_pixels` returns, [side, side, 3], to [tokens, width]."""

    size: ClipSize

    def build(self) -> Any:
        from paddle_embodied.backbones.clip import ClipVision

        return ClipVision(self.size)

    def weight_map(self, layer: Any) -> WeightMap:
        from paddle_embodied.backbones.clip import weight_map

        return self._in_either_file(weight_map(layer))

    def feature_shape(self, inputs: np.ndarray) -> tuple[int, ...]:
        return self.size.tokens, self.size.width

    def encode(self, layer: Any, inputs: np.ndarray) -> Any:
        patch, across = self.size.patch, len(inputs) // self.size.patch
        cells = inputs.reshape(across, patch, across, patch, 3).transpose(0, 2, 4, 1, 3)
        return layer(_tensor(cells.reshape(across**2, -1)))

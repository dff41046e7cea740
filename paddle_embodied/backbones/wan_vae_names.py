"""The names of the Wan autoencoders' tensors, in diffusers and in the authors' .pth files."""

import re

from paddle_embodied.backbones.wan_vae import WanDecoder, WanEncoder
from paddle_embodied.core.weights import Upstream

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

"""From conversations to a batch: one sequence, in which each conversation sees only itself and starts at position 0."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from paddle_embodied.backbones.patch_grids import Splice
from paddle_embodied.backbones.qwen3_inputs import VisionInput, prompt_positions, rotary_angles
from paddle_embodied.backbones.sizes import Tiles
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.models.vlm.config import VlmConfig
from paddle_embodied.nn.positions import Angles
from paddle_embodied.packing.conversations import Conversation
from paddle_embodied.packing.image_rules import ImagePlan, TileRule
from paddle_embodied.packing.images import load_image
from paddle_embodied.packing.processor import ChatProcessor

_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class Prepared:
    """One conversation as the model reads it."""

    tokens: np.ndarray
    is_answer: np.ndarray
    is_image: np.ndarray
    positions: np.ndarray  # [tokens], or [tokens, 3] for Qwen3-VL
    pictures: list[np.ndarray]  # normalised [H, W, 3]: whole images, or SmolVLM2's tiles


def _resized(image: Image.Image, height: int, width: int, method: int) -> Image.Image:
    """Across and then down. Pillow rounds between the two passes, and from release 13 chooses their order itself."""
    return image.resize((width, image.height), method).resize((width, height), method)


def _pictures(image: Image.Image, plan: ImagePlan, processor: ChatProcessor) -> list[np.ndarray]:
    settings, rule = processor.settings, processor.rule
    is_tiled = isinstance(rule, TileRule)
    method = settings.get("resample", Image.Resampling.LANCZOS if is_tiled else Image.Resampling.BICUBIC)
    for height, width in plan.sizes:
        image = _resized(image, height, width, method)
    views = [image]
    if isinstance(rule, TileRule) and plan.runs > 1:
        side = rule.tile
        corners = [(left, top) for top in range(0, image.height, side) for left in range(0, image.width, side)]
        views = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        views.append(_resized(image, side, side, method))
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean = settings.get("image_mean", 0.5 if is_tiled else _CLIP_MEAN)
    std = settings.get("image_std", 0.5 if is_tiled else _CLIP_STD)
    if not settings.get("do_normalize", True):
        mean, std = 0, 1
    return [(np.asarray(view, np.float32) * np.float32(scale) - np.float32(mean)) / np.float32(std) for view in views]


def prepare(conversation: Conversation, processor: ChatProcessor, config: VlmConfig) -> Prepared:
    plans, pictures = [], []
    for source in conversation.images:
        image = load_image(source) if isinstance(source, str) else source
        plans.append(processor.rule.plan(image.height, image.width))
        pictures += _pictures(image, plans[-1], processor)
    encoded = processor.encode_turns(conversation.turns, plans)
    is_image, positions = encoded.tokens == processor.image_id, np.arange(len(encoded.tokens))
    if config.architecture == "qwen3_vl":
        side = config.qwen_vision.token_side
        positions = prompt_positions(is_image, [(item.shape[0] // side, item.shape[1] // side) for item in pictures])
    return Prepared(encoded.tokens, encoded.is_answer, is_image, positions, pictures)


@dataclass(frozen=True)
class VlmBatch:
    images: Tiles | VisionInput | None
    splice: Splice
    angles: Angles
    ranges: Ranges
    rows: Any  # the tokens that come just before an answer token
    targets: Any  # those answer tokens
    counts: Mapping[str, float]


def lay_out(conversations: Sequence[Prepared], config: VlmConfig) -> VlmBatch:
    tokens, is_image, positions = (
        np.concatenate([getattr(item, name) for item in conversations]) for name in ("tokens", "is_image", "positions")
    )
    rows = np.flatnonzero(np.concatenate([np.append(item.is_answer[1:], False) for item in conversations]))
    pictures = [picture for item in conversations for picture in item.pictures]
    images: Tiles | VisionInput | None = None
    if pictures and config.architecture == "smolvlm":
        images = Tiles.of(pictures, config.vision, config.pixel_shuffle)
    elif pictures:
        images = VisionInput.of(pictures, config.qwen_vision)
    return VlmBatch(
        images,
        Splice.of(tokens, is_image),
        rotary_angles(positions, config.language),
        Ranges.blocks([len(item.tokens) for item in conversations], causal=True),
        rows,
        tokens[rows + 1],
        {"text": float(len(rows))},
    )

"""What sets GR00T N1.7 apart: Qwen3-VL's tower, three rotary axes, images before text, and no final norm."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_embodied.backbones.qwen3_inputs import VisionInput, prompt_positions
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Robot, Sample
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models._groot.family import Groot
from paddle_embodied.models._groot.processing import IMAGE, PrepareViews, crop, token_grids
from paddle_embodied.models.groot_n1_7.config import TAGS, GrootN17Config
from paddle_embodied.models.groot_n1_7.layouts.lerobot import GrootLeRobotLayout
from paddle_embodied.models.groot_n1_7.layouts.nvidia import GrootN17Layout


@functools.lru_cache(maxsize=16)
def _weights(source: int, target: int) -> np.ndarray:
    """[target, source]. They have so few bits that sums of 8-bit pixels are exact in float32."""
    scale = source / target
    distance = np.abs(np.arange(source) + 0.5 - (np.arange(target)[:, None] + 0.5) * scale) / max(scale, 1)
    near, far = (1.5 * distance - 2.5) * distance**2 + 1, -0.5 * (distance - 1) * (distance - 2) ** 2
    weights = np.where(distance < 1, near, np.where(distance < 2, far, 0))
    weights /= weights.sum(1, keepdims=True)
    unit = 2.0 ** np.floor(np.log2((2**15 - 0.5) / weights.max()))
    return (np.sign(weights) * np.floor(np.abs(weights) * unit + 0.5) / unit).astype(np.float32)


def bicubic(frame: np.ndarray, height: int, width: int) -> np.ndarray:
    """uint8 [H, W, 3] to the same: across, then down."""
    for axis, target in ((1, width), (0, height)):
        if frame.shape[axis] != target:
            mixed = np.tensordot(_weights(frame.shape[axis], target), frame.astype(np.float32), (1, axis))
            frame = np.moveaxis(np.clip(np.floor(mixed + 0.5), 0, 255).astype(np.uint8), 0, axis)
    return frame


class StretchViews(PrepareViews):
    """LeRobot's own steps: stretch to a square, crop, and resize to that square again."""

    def resize_and_crop(self, frame: np.ndarray, place: np.ndarray | None) -> np.ndarray:
        edge = self.config.image_edge
        kept = np.full(2, round(edge * self.config.crop_fraction))
        return bicubic(crop(bicubic(frame, edge, edge), kept, place), edge, edge)


@register_model("groot_n1_7")
class GrootN17(Groot[GrootN17Config]):
    config_class = GrootN17Config
    tags = TAGS
    layouts = (GrootN17Layout(), GrootLeRobotLayout())

    @property
    def token_side(self) -> int:
        return self.config.vision.token_side

    def template(self, instruction: str, views: Sequence[int]) -> list[str | list[int]]:
        pieces: list[str | list[int]] = ["<|im_start|>user\n"]
        for tokens in views:
            pieces += ["<|vision_start|>", [IMAGE] * tokens, "<|vision_end|>"]
        return [*pieces, f"{instruction}<|im_end|>\n"]

    def last_resize(self, frame: np.ndarray, height: int, width: int) -> np.ndarray:
        return bicubic(frame, height, width)

    def prepare_views(self) -> PrepareViews:
        steps = StretchViews if self.config.stretch_to_square else PrepareViews
        return steps(self.config, self.token_side, self.last_resize)

    def resize(self, robot: Robot, camera: str) -> tuple[int, int, str] | None:
        return None if self.config.stretch_to_square else super().resize(robot, camera)

    def tower_input(self, images: Sequence[np.ndarray]) -> VisionInput:
        return VisionInput.of(images, self.config.vision)

    def positions(self, sample: Sample) -> np.ndarray:
        return prompt_positions(sample.extras["tokens"] == IMAGE, token_grids(sample, self.token_side))

    def build_policy(self) -> Any:
        from paddle_embodied.models.groot_n1_7.policy import build

        return build(self.config, self.width("state"), self.width("action"))

    def weight_map(self, policy: Any) -> WeightMap:
        from paddle_embodied.models.groot_n1_7.policy import weight_map

        return weight_map(policy, self.config, self.reshaped_tensors)

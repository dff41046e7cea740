"""What sets GR00T N1.7 apart: Qwen3-VL's tower, three rotary axes, images before text, and no final norm."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_embodied.backbones.qwen3_layout import VisionInput, prompt_positions
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Robot, Sample
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models._groot.family import Groot
from paddle_embodied.models._groot.processing import IMAGE, token_grids
from paddle_embodied.models._groot.views import PrepareViews
from paddle_embodied.models.groot_n1_7.config import TAGS, GrootN17Config
from paddle_embodied.models.groot_n1_7.layouts.lerobot import GrootLeRobotLayout
from paddle_embodied.models.groot_n1_7.layouts.nvidia import GrootN17Layout
from paddle_embodied.models.groot_n1_7.resizing import StretchViews, bicubic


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

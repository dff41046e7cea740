"""What sets GR00T N1.6 apart: Eagle 3's tower, and a prompt with a system turn and the text before the images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from paddle_embodied.backbones.eagle_inputs import MERGE, EagleInput
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models._groot.family import Groot
from paddle_embodied.models._groot.processing import IMAGE
from paddle_embodied.models.groot_n1_6.config import TAGS, GrootN16Config
from paddle_embodied.models.groot_n1_6.layouts import GrootN16Layout


@register_model("groot_n1_6")
class GrootN16(Groot[GrootN16Config]):
    config_class = GrootN16Config
    tags = TAGS
    layouts = (GrootN16Layout(),)

    @property
    def token_side(self) -> int:
        return MERGE * self.config.vision.patch

    def template(self, instruction: str, views: Sequence[int]) -> list[str | list[int]]:
        # The instruction and the first image's label are tokenized together, because a token may span both.
        text = f"<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n{instruction}"
        opening, closing = self.config.image_markers
        pieces: list[str | list[int]] = []
        for number, tokens in enumerate(views, 1):
            pieces += [f"{text}<image {number}>", [opening, *[IMAGE] * tokens, closing]]
            text = ""
        return [*pieces, "<|im_end|>\n"]

    def last_resize(self, frame: np.ndarray, height: int, width: int) -> np.ndarray:
        return np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC))

    def tower_input(self, images: Sequence[np.ndarray]) -> EagleInput:
        return EagleInput.of(images, self.config.vision)

    def build_policy(self) -> Any:
        from paddle_embodied.models.groot_n1_6.policy import build

        return build(self.config, self.width("state"), self.width("action"))

    def weight_map(self, policy: Any) -> WeightMap:
        from paddle_embodied.models.groot_n1_6.policy import weight_map

        return weight_map(policy, self.config, self.reshaped_tensors)

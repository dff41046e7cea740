"""The `model:` section of π0. The defaults are the published size."""

from dataclasses import dataclass
from typing import Literal

from paddle_embodied.core.settings import setting
from paddle_embodied.models.pi05.config import PiConfig
from paddle_embodied.robots.scaling import Scaling


@dataclass(frozen=True)
class Pi0Config(PiConfig):
    title = "π0"
    state_tokens = 1

    max_state_dim: int = setting(32, "States are padded to this width. 0: the widest robot's.", least=0)
    max_text_tokens: int = setting(48, "A longer prompt is an error.", least=1)
    prompt_format: Literal["lerobot", "openpi"] = setting(
        "lerobot", "The instruction and a newline. openpi strips it, and turns `_` and line breaks into spaces."
    )
    frames_in_corner: bool = setting(
        False, "Pad a frame on the left and top only, as LeRobot's π0 did up to 0.3.3. Else it is centred."
    )
    scaling: Scaling = setting("mean_std", "How states and actions are scaled.")

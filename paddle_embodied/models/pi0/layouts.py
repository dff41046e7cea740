"""Where π0's folders differ from π0.5's."""

import logging
from collections.abc import Mapping
from typing import Any

from paddle_embodied.core.sample import Robot
from paddle_embodied.layouts.keys import Always, Key
from paddle_embodied.layouts.lerobot.reading import SavedPolicy
from paddle_embodied.layouts.lerobot.steps import NORMALIZE, RELATIVE, RENAME, TO_BATCH, TO_DEVICE, TOKENIZE
from paddle_embodied.layouts.lerobot.writing import NewPolicy
from paddle_embodied.models.pi0.config import Pi0Config
from paddle_embodied.models.pi05.layouts.lerobot import SHARED_KEYS, PiLayout
from paddle_embodied.models.pi05.layouts.openpi import OpenpiLayout

_NEW_LINE = "pi0_new_line_processor"


def _warn_of_other_prompts(config: Pi0Config, layout: str) -> None:
    if config.prompt_format != layout:
        logging.getLogger(__name__).warning(
            f"This policy has model.prompt_format={config.prompt_format}, and will be prompted in {layout}'s way. Its "
            "actions there differ for an instruction with `_`, a line break, or a space at either end."
        )


class Pi0Layout(PiLayout):
    policy_type = "pi0"
    config_class = Pi0Config
    before = (RENAME, TO_BATCH, _NEW_LINE, TOKENIZE, TO_DEVICE, RELATIVE, NORMALIZE)
    table = (*SHARED_KEYS, Key("tokenizer_max_length", "max_text_tokens", 48), Always("rtc.max_delay", 0))

    def read_state_input(self, saved: SavedPolicy) -> dict[str, Any]:
        saved.required(_NEW_LINE)
        saved.config.expect("max_state_dim", saved.model["max_state_dim"])
        return {}

    def write_state_input(self, new: NewPolicy) -> None:
        new.keys["max_state_dim"] = new.family.width("state")
        _warn_of_other_prompts(new.config, self.name)


class Pi0OpenpiLayout(OpenpiLayout):
    config_class = Pi0Config
    scaling = "mean_std"
    own_keys = ("prompt_format",)

    def faults(self, family: Any, robot: Robot) -> Mapping[str, bool]:
        widths = "a model.max_state_dim other than model.max_action_dim, since it pads both to one width"
        return {widths: family.width("state") != family.width("action")}

    def config_arguments(self, config: Any) -> str:
        _warn_of_other_prompts(config, self.name)
        return "pi05=False"

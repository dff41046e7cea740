"""Where π0's folders differ from π0.5's."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, ClassVar

from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Origin, Request
from paddle_embodied.core.sample import Robot
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.layouts.keys import COUNT, Always, Fixed, Key, Table, says
from paddle_embodied.layouts.lerobot.reading import SavedPolicy
from paddle_embodied.layouts.lerobot.steps import NORMALIZE, RELATIVE, RENAME, TO_BATCH, TO_DEVICE, TOKENIZE
from paddle_embodied.layouts.lerobot.writing import NewPolicy
from paddle_embodied.models.pi0.config import Pi0Config
from paddle_embodied.models.pi05.config import TOKENIZER
from paddle_embodied.models.pi05.layouts.common import has_borders
from paddle_embodied.models.pi05.layouts.lerobot import SHARED_KEYS, PiLayout
from paddle_embodied.models.pi05.layouts.openpi import OpenpiLayout

_NEW_LINE = "pi0_new_line_processor"
_FIRST_PORTS_KEYS = ("proj_width", "num_steps", "resize_imgs_with_padding", "attention_implementation")
_BEFORE_TRANSFORMERS_4_52 = {
    ".paligemma.lm_head.": ".paligemma.language_model.lm_head.",
    ".paligemma.model.language_model.": ".paligemma.language_model.model.",
    ".paligemma.model.": ".paligemma.",
}


def with_first_ports_names(mapping: WeightMap) -> WeightMap:
    def earlier(name: str) -> str:
        return next((name.replace(new, old) for new, old in _BEFORE_TRANSFORMERS_4_52.items() if new in name), name)

    tensors = {
        ours: dataclasses.replace(own, names=tuple(dict.fromkeys((*own.names, *map(earlier, own.names)))))
        for ours, own in mapping.tensors.items()
    }
    return dataclasses.replace(
        mapping, tensors=tensors, ignored=(*mapping.ignored, r".*language_model\.model\.norm\.weight")
    )


def _faults(config: Pi0Config, robot: Robot) -> dict[str, bool]:
    return {"model.frames_in_corner, because it centres them": config.frames_in_corner and has_borders(robot)}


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
    table: ClassVar[Table] = (
        *SHARED_KEYS,
        Key("tokenizer_max_length", "max_text_tokens", 48),
        Always("rtc.max_delay", 0),
    )

    def read(self, folder: Folder, request: Request) -> Origin:
        is_first_port = any(says(folder, key) is not None for key in _FIRST_PORTS_KEYS)
        return PiLayout.read(_FirstPortLayout() if is_first_port else self, folder, request)

    def read_state_input(self, saved: SavedPolicy) -> dict[str, Any]:
        saved.required(_NEW_LINE)
        saved.config.expect("max_state_dim", saved.model["max_state_dim"])
        return {}

    def write_state_input(self, new: NewPolicy) -> None:
        new.refuse(_faults(new.config, new.robot))
        new.keys["max_state_dim"] = new.family.width("state")
        _warn_of_other_prompts(new.config, self.name)


class _FirstPortLayout(Pi0Layout):
    """Up to release 0.3.3, LeRobot had a port of its own: the same network, with other keys and other padding."""

    table = (
        Key("n_action_steps", "action_horizon", 50, COUNT),  # it denoises only the steps that it runs
        Key("num_steps", "inference_steps", 10),
        Key("tokenizer_max_length", "max_text_tokens", 48),
        Fixed("adapt_to_pi_aloha", False),  # its grippers' formula is not openpi's
        Fixed("use_delta_joint_actions_aloha", False),
        Fixed("use_cache", True),
        Always("frames_in_corner", True),
        Always("float32_times", True),
        "chunk_size proj_width attention_implementation empty_cameras",
        "freeze_vision_encoder train_expert_only train_state_proj",
    )

    def complete(self, saved: SavedPolicy) -> None:
        self.read_network(saved, "resize_imgs_with_padding")
        self.read_state_input(saved)
        saved.read_masked_prompt(TOKENIZER)
        saved.read_scaling()
        saved.model["replan_steps"] = saved.model["action_horizon"]


class Pi0OpenpiLayout(OpenpiLayout):
    config_class = Pi0Config
    scaling = "mean_std"
    own_keys = ("prompt_format",)

    def faults(self, family: Any, robot: Robot) -> Mapping[str, bool]:
        widths = "a model.max_state_dim other than model.max_action_dim, since it pads both to one width"
        return {widths: family.width("state") != family.width("action")} | _faults(family.config, robot)

    def config_arguments(self, config: Any) -> str:
        _warn_of_other_prompts(config, self.name)
        return "pi05=False"

"""LeRobot's π0.5 folder, and what π0's shares of it: as 0.7.1 saves it, and in the forms of older releases."""

import abc
import logging
from typing import Any, ClassVar

from paddle_embodied.core.hub import Folder, is_hub_name
from paddle_embodied.core.layouts import Origin, Request
from paddle_embodied.layouts.keys import COUNT, Fixed, Key, read_keys
from paddle_embodied.layouts.lerobot.layout import LeRobotLayout
from paddle_embodied.layouts.lerobot.reading import SavedPolicy
from paddle_embodied.layouts.lerobot.releases import releases_of
from paddle_embodied.layouts.lerobot.steps import NORMALIZE, RELATIVE, RENAME, TO_BATCH, TO_DEVICE, TOKENIZE, Step
from paddle_embodied.layouts.lerobot.writing import NewPolicy, write_tokenizer
from paddle_embodied.models.pi05.config import TOKENIZER, Pi05Config, PiConfig
from paddle_embodied.models.pi05.layouts.common import (
    check_expressible,
    prompt_faults,
    read_sizes,
    refuse_jax_scales,
    warn_of_other_resizing,
    warn_of_other_sizes,
    with_own_file,
    write_own_file,
)

_PROMPT = "pi05_prepare_state_tokenizer_processor_step"
_OLD_BORDER = -3.0  # LeRobot up to 0.4.4 padded frames of 0..1 with -1, and then took them to -1..1
_OTHER_ORIGIN = "LeRobot then learns relative actions from the oldest state, and adds them to the present one"
_PROMPT_KEYS = (Key("include_state_in_prompt", "state_in_prompt", True), Fixed("task_key", "task"), "max_state_dim")
SHARED_KEYS = (
    Key("chunk_size", "action_horizon", 50, COUNT),
    Key("n_action_steps", "replan_steps", 50),
    Key("num_inference_steps", "inference_steps", 10),
    Fixed("min_period", 4e-3),
    Fixed("max_period", 4.0),
    "paligemma_variant action_expert_variant",  # the tensors' shapes give the sizes
    "empty_cameras",  # they are masked, and take no positions
    "time_sampling_beta_alpha time_sampling_beta_beta time_sampling_scale time_sampling_offset",
    "freeze_vision_encoder train_expert_only",
)


class PiLayout(LeRobotLayout):
    config_class: ClassVar[type[PiConfig]]

    @abc.abstractmethod
    def read_state_input(self, saved: SavedPolicy) -> dict[str, Any]:
        """Reads how the state reaches the network. Returns the settings that only releases before 0.5 need."""

    @abc.abstractmethod
    def write_state_input(self, new: NewPolicy) -> None: ...

    def read(self, folder: Folder, request: Request) -> Origin:
        return super().read(folder, with_own_file(request, folder))

    def read_network(self, saved: SavedPolicy, size_key: str) -> None:
        refuse_jax_scales(saved.request, saved.folder)
        config, shapes = saved.config, saved.weights.shapes
        sizes, saved.missing = read_sizes(saved.folder, shapes, saved.request, self.config_class.title)
        config.expect(size_key, [sizes["vision"]["image_size"]] * 2)
        config.expect("max_action_dim", sizes["max_action_dim"])
        saved.model |= sizes | {"prompt_format": "lerobot"}

    def complete(self, saved: SavedPolicy) -> None:
        self.read_network(saved, "image_resolution")
        as_then = self.read_state_input(saved) | {"image_border": _OLD_BORDER}
        saved.read_masked_prompt(saved.config.take("text_tokenizer_name", TOKENIZER))
        saved.read_scaling()
        saved.read_relative_actions()
        saved.read_chunking(has_modes=True)
        saved.drop_unseen_cameras()
        if _is_from_before_0_5(saved):
            saved.model |= as_then
            todays = " ".join(f"model.{key}={getattr(self.config_class, key):g}" for key in as_then)
            logging.getLogger(__name__).info(
                f"{saved.folder} is assumed to have been trained by LeRobot 0.4.4 or earlier, and is given its inputs "
                "as it was then. To give them as LeRobot now does, which `export --layout lerobot` needs, set "
                f"{todays}."
            )

    def write_extras(self, new: NewPolicy) -> None:
        config: PiConfig = new.config
        check_expressible(self.name, config, new.robot, {"model.adapt_to_pi": config.adapt_to_pi})
        self.write_state_input(new)
        write_tokenizer(new.folder / "tokenizer", new.family.tokenizer, pad_token=0)  # padding is masked
        new.keys |= {
            "max_action_dim": new.family.width("action"),
            "image_resolution": [config.vision.image_size] * 2,
            "text_tokenizer_name": config.tokenizer if is_hub_name(config.tokenizer) else TOKENIZER,
        }
        new.write_prompt(config.max_text_tokens)
        new.write_scaling(config.scaling)
        new.write_relative_actions()
        new.write_chunking()
        write_own_file(new.folder, config, new.robot)
        warn_of_other_sizes(config, "LeRobot", "it prints a warning and goes on with random weights")
        warn_of_other_resizing(config, "LeRobot", "bilinear")


class Pi05Layout(PiLayout):
    policy_type = "pi05"
    config_class = Pi05Config
    usual_modes = dict.fromkeys(("STATE", "ACTION"), "QUANTILES")
    before = (RENAME, TO_BATCH, RELATIVE, NORMALIZE, _PROMPT, TOKENIZE, TO_DEVICE)
    table = (
        *SHARED_KEYS,
        Key("rtc_training_max_delay", "rtc.max_delay", 0),
        Key("tokenizer_max_length", "max_text_tokens", 200),
        Key("use_visual_memory", "memory.images", False),
        Key("use_proprioceptive_memory", "memory.states", False),
        Key("memory_frames", "memory.steps", 6, COUNT),
        Key("memory_stride", "memory.stride", 30, COUNT),
        Key("memory_temporal_attention_every", "memory.mix_every", 4, COUNT),
    )

    def read_state_input(self, saved: SavedPolicy) -> dict[str, Any]:
        saved.model |= read_keys(saved.required(_PROMPT), _PROMPT_KEYS)
        width, memory = saved.config.take("max_state_dim", 32), saved.model["memory"]
        if memory["states"]:
            memory["state_width"] = width
        if memory["states"] and saved.model["state_in_prompt"]:
            logging.getLogger(__name__).warning(
                f"{saved.folder} gets its state in the prompt too, as it does once LeRobot loads it. The files do not "
                "say whether it trained so. If it began with no policy's folder, set model.state_in_prompt=false."
            )
        return {"prompt_state_dim": width}

    def complete(self, saved: SavedPolicy) -> None:
        super().complete(saved)
        if saved.model["memory"]["states"] and saved.model.get("relative_action_dims"):
            raise saved.config.refusal("use_proprioceptive_memory", True, _OTHER_ORIGIN)

    def write_state_input(self, new: NewPolicy) -> None:
        new.refuse(prompt_faults(self.name, new.config, new.robot))
        if (memory := new.config.memory).states:
            new.refuse({f"model.memory.states with relative actions: {_OTHER_ORIGIN}": new.config.relative_action_dims})
            new.keys["max_state_dim"] = memory.state_width
        new.steps[_PROMPT] = Step({} if new.config.state_in_prompt else {"include_state_in_prompt": False})


def _is_from_before_0_5(saved: SavedPolicy) -> bool:
    """No file states LeRobot's version. Only those releases tied the embedding, and so saved it as `lm_head` alone.

    Without the `model.` prefix, the weights were converted from openpi, and LeRobot did not train them.
    """
    if saved.is_adapter:  # its base's tensors say nothing of it
        return releases_of(saved.folder, {"use_relative_actions": (0, 5, 1)}).may_be_before((0, 5, 0))
    shapes = saved.weights.shapes
    has_head = "model.paligemma_with_expert.paligemma.lm_head.weight" in shapes
    return has_head and not any(name.endswith("language_model.embed_tokens.weight") for name in shapes)

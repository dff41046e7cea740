"""LeRobot's SmolVLA folder. It only names the SmolVLM2 that it is built on, and takes all its sizes from there."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_embodied.backbones.sizes import LANGUAGE_256M, LANGUAGE_500M, TOWER
from paddle_embodied.core.errors import require
from paddle_embodied.core.files import write_json
from paddle_embodied.core.hub import is_hub_name, open_folder
from paddle_embodied.core.text import Tokenizer
from paddle_embodied.layouts.keys import COUNT, SQUARE, Conversion, Fields, Fixed, Key, says, section, write_keys
from paddle_embodied.layouts.lerobot.layout import LeRobotLayout
from paddle_embodied.layouts.lerobot.reading import SavedPolicy
from paddle_embodied.layouts.lerobot.releases import releases_of
from paddle_embodied.layouts.lerobot.steps import NORMALIZE, RELATIVE, RENAME, TO_BATCH, TO_DEVICE, TOKENIZE
from paddle_embodied.layouts.lerobot.writing import NewPolicy, write_tokenizer
from paddle_embodied.layouts.paths import original_of
from paddle_embodied.layouts.transformers import LLAMA, SIGLIP, read_smolvlm
from paddle_embodied.models.smolvla.config import LAYERS, ROPE_BASE, SmolVlaConfig

logger = logging.getLogger(__name__)

DEFAULT_BACKBONE = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
_PUBLISHED = {DEFAULT_BACKBONE: LANGUAGE_500M, "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": LANGUAGE_256M}
_OWN_BACKBONE = "tokenizer"  # the sub-folder with the tokenizer, and with SmolVLM2's sizes
_NEW_LINE = "smolvla_new_line_processor"
_IMAGE_TOKENS = {  # LeRobot asks the processor for these, though it does not use them
    "image_token": "<image>",
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
}
_NOT_NEGATIVE = Conversion(lambda count: max(0, count), demand="a whole number")


class SmolVlaLayout(LeRobotLayout):
    policy_type = "smolvla"
    before = (RENAME, TO_BATCH, _NEW_LINE, TOKENIZE, TO_DEVICE, RELATIVE, NORMALIZE)
    table = (
        Key("chunk_size", "action_horizon", 50, COUNT),
        Key("n_action_steps", "replan_steps", 50),
        Key("num_steps", "inference_steps", 10),
        Key("max_state_dim", "max_state_dim", 32),
        Key("max_action_dim", "max_action_dim", 32),
        Key("resize_imgs_with_padding", "image_size", [512, 512], SQUARE),
        Key("tokenizer_max_length", "max_text_tokens", 48),
        Key("num_vlm_layers", "language.layers", LAYERS, _NOT_NEGATIVE),
        Key("self_attn_every_n_layers", "self_attention_every", 2, _NOT_NEGATIVE),
        Key("expert_width_multiplier", "expert_width_multiplier", 0.75),
        Fixed("adapt_to_pi_aloha", False),
        Fixed("use_delta_joint_actions_aloha", False),
        Fixed("add_image_special_tokens", False),
        Fixed("use_cache", True),
        Fixed("min_period", 4e-3),
        Fixed("max_period", 4.0),
        "empty_cameras prefix_length pad_language_to",  # all that they add is masked
        "freeze_vision_encoder train_expert_only train_state_proj",
    )

    def complete(self, saved: SavedPolicy) -> None:
        backbone = _find_backbone(saved)
        saved.model |= read_backbone(backbone, saved.model["language"]["layers"])
        saved.config.expect("num_expert_layers", -1, 0, saved.model["language"]["layers"])
        if "cross" not in saved.config.take_as("attention_mode", str, "cross_attn"):
            saved.model["self_attention_every"] = 1
        saved.model["lagging_positions"] = _has_lagging_positions(saved)
        saved.required(_NEW_LINE)
        if (name := says(saved.folder, "vlm_model_name")) and TOKENIZE in saved.steps:
            saved.steps[TOKENIZE].config.forget("tokenizer_name", name)  # the backbone's, which has been found
        saved.read_masked_prompt(backbone, _PUBLISHED)
        saved.read_scaling()
        saved.read_relative_actions()
        saved.read_chunking()
        saved.drop_unseen_cameras()

    def write_extras(self, new: NewPolicy) -> None:
        new.refuse(
            {"a robot without a state": not new.has_state, "model.lagging_positions": new.config.lagging_positions}
        )
        _write_backbone(new.folder / _OWN_BACKBONE, new.config, new.family.tokenizer)
        backbone = published_name(new.config)
        if backbone is None:
            backbone = str(new.export.destination / _OWN_BACKBONE)
        # With `load_vlm_weights`, LeRobot would download them, and then keep ours in bfloat16.
        new.keys |= {"vlm_model_name": backbone, "load_vlm_weights": False}
        new.write_prompt(new.config.max_text_tokens, "longest")
        new.write_scaling(new.config.scaling)
        new.write_relative_actions(has_keys=False)
        new.write_chunking()


def _find_backbone(saved: SavedPolicy) -> str:
    name = saved.config.take_as("vlm_model_name", str, DEFAULT_BACKBONE)
    if saved.folder.has(f"{_OWN_BACKBONE}/config.json"):
        return saved.folder.location(_OWN_BACKBONE)
    location = saved.find(name, "config.json", _PUBLISHED)
    if original := original_of(location, _PUBLISHED):
        return location if os.path.exists(location) else original
    if os.path.exists(location) or is_hub_name(location):
        return location
    table = next((shape for tensor, shape in saved.weights.shapes.items() if "embed_tokens" in tensor), None)
    alike = [known for known, size in _PUBLISHED.items() if table == (SmolVlaConfig.vocab_size, size.width)]
    require(
        alike,
        f"{saved.folder} is built on {name}, which is not on this machine. Copy that model's config.json and "
        f"tokenizer.json into {saved.folder.location(_OWN_BACKBONE)}.",
    )
    logger.warning(
        f"{saved.folder} names {name}, which is not on this machine. By its size, it is assumed to be {alike[0]}."
    )
    return alike[0]


def _has_lagging_positions(saved: SavedPolicy) -> bool:
    """A rounding fault of the transformers that LeRobot 0.4 installs. It vanishes in bfloat16, which is what a
    backbone with `load_vlm_weights` computes in."""
    releases = releases_of(saved.folder, {"compile_model": (0, 4, 4)})
    if saved.config.take("load_vlm_weights", False) or releases.are_before((0, 4, 0)):
        return False
    if releases.may_be_before((0, 5, 0)) and "lagging_positions" not in saved.request.model:
        lags = releases.are_before((0, 5, 0))
        logger.warning(
            f"{saved.folder} is assumed {'' if lags else 'not '}to have been trained with transformers 4.57, as by "
            f"LeRobot 0.4, which shifts the positions of image patches. Otherwise set "
            f"model.lagging_positions={str(not lags).lower()}."
        )
    return releases.are_before((0, 5, 0))


def backbone_settings(sizes: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """Our `model:` keys, from those of a `vlm`. 0 layers or fewer means all."""
    language = dict(sizes["language"], rope_base=ROPE_BASE)
    if layers > 0:
        language["layers"] = min(layers, language["layers"])
    return {key: sizes[key] for key in ("vision", "pixel_shuffle", "vocab_size")} | {"language": language}


def read_backbone(source: str, layers: int) -> dict[str, Any]:
    """The two published ones need no download."""
    if source in _PUBLISHED:
        language, vision = dataclasses.asdict(_PUBLISHED[source]), dataclasses.asdict(TOWER)
        sizes = {"language": language, "vision": vision, "pixel_shuffle": 4, "vocab_size": SmolVlaConfig.vocab_size}
        return backbone_settings(sizes, layers)
    folder, _ = open_folder(source, "SmolVLM2 model named by `vlm_model_name`")
    config = Fields.of(folder, "config.json")
    return backbone_settings(read_smolvlm(config, section(config, "text_config")), layers)


def published_name(config: SmolVlaConfig) -> str | None:
    """Of the backbone that has this config's sizes, if there is one."""
    for name in _PUBLISHED:
        sizes = read_backbone(name, config.language.layers)
        if all(dataclasses.asdict(config)[key] == value for key, value in sizes.items()):
            return name
    return None


def _write_backbone(folder: Path, config: SmolVlaConfig, tokenizer: Tokenizer) -> None:
    """What transformers' `AutoConfig`, `AutoProcessor` and `AutoTokenizer` need, without weights."""
    more = {"processor_class": "SmolVLMProcessor", "extra_special_tokens": _IMAGE_TOKENS}
    write_tokenizer(folder, tokenizer, more, pad_token=0)  # padding is masked, so any token will do
    write_json(folder / "preprocessor_config.json", {"image_processor_type": "SmolVLMImageProcessor"})
    write_json(folder / "processor_config.json", {"processor_class": "SmolVLMProcessor"})
    text = write_keys(config.language, LLAMA) | {"model_type": "llama", "vocab_size": config.vocab_size}
    values = {"model_type": "smolvlm", "scale_factor": config.pixel_shuffle, "tie_word_embeddings": False}
    sections = {"text_config": text | {"pad_token_id": 0}, "vision_config": write_keys(config.vision, SIGLIP)}
    write_json(folder / "config.json", values | {"pad_token_id": 0} | sections)

"""Both loaders build N1.7's backbone, tokenizer and image processor from a Qwen3-VL folder that the policy names."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from paddle_embodied.core.errors import require
from paddle_embodied.core.files import write_json
from paddle_embodied.core.hub import Folder, open_folder
from paddle_embodied.core.layouts import Export, cannot_express
from paddle_embodied.core.text import FileTokenizer
from paddle_embodied.layouts import paths
from paddle_embodied.layouts.keys import NEEDED, Fields, read_keys, section, write_keys
from paddle_embodied.layouts.transformers import LLAMA, QWEN3_VISION
from paddle_embodied.models._groot.processing import minimum_in_effect
from paddle_embodied.models.groot_n1_7.config import GrootN17Config

COSMOS = "nvidia/Cosmos-Reason2-2B"
OWN_BACKBONE = "Qwen/Qwen3-VL-backbone"  # Isaac-GR00T picks the backbone's class by the start of this name
PUBLISHED = GrootN17Config()
_COSMOS_MIN_PIXELS = 256 * 256
_COSMOS_IMAGE_TOKEN = 151_655
_NORM = "model.language_model.norm.weight"
_TOKEN_IDS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_CHAT_TEMPLATE = (
    "<|im_start|>user\n{% for part in messages[0].content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{{ '<|im_end|>\\n' }}"
)
_TEXT_KEYS = [key._replace(default=NEEDED) for key in LLAMA if key.ours != "layers"]
_VISION_KEYS = [key._replace(default=NEEDED) for key in QWEN3_VISION]


def find(folder: Folder, name: str) -> str:
    return paths.find(folder, name, "config.json", [COSMOS])


def _names_cosmos(location: str) -> bool:
    """Whether it is the hub's name, or the path of a copy."""
    return bool(paths.original_of(location, [COSMOS]))


def read_sizes(location: str) -> dict[str, Any]:
    """Our settings, but for the number of language layers, which GR00T chooses."""
    if _names_cosmos(location):
        language = dataclasses.asdict(PUBLISHED.language)
        del language["layers"]
        return {
            "language": language,
            "vision": dataclasses.asdict(PUBLISHED.vision),
            "vocab_size": PUBLISHED.vocab_size,
        }
    folder, _ = open_folder(location, "backbone of the policy")
    config = Fields.of(folder, "config.json")
    config.expect("model_type", "qwen3_vl")
    text, vision = section(config, "text_config"), section(config, "vision_config")
    rope = Fields(text.take("rope_parameters", None) or text.take("rope_scaling"), f"The rotary part of {text.where}")
    rope.expect("rope_type", "default")
    text.expect("hidden_act", "silu")
    text.expect("attention_bias", False)
    vision.expect("hidden_act", "gelu_pytorch_tanh")
    language = read_keys(text, _TEXT_KEYS)
    language["rope_base"] = rope.take("rope_theta", None) or text.take("rope_theta")
    language["rope_sections"] = rope.take("mrope_section")
    tower = read_keys(vision, _VISION_KEYS)
    tower["position_side"] = math.isqrt(vision.take("num_position_embeddings"))
    return {"language": language, "vision": tower, "vocab_size": text.take("vocab_size")}


def read_min_pixels(location: str, edge: int, sizes: dict[str, Any]) -> int:
    """For `model.min_image_pixels`. With views of the published size it has no effect, and nothing is fetched."""
    if _names_cosmos(location) and edge >= PUBLISHED.image_edge:
        return 0
    folder, _ = open_folder(location, "image processor of the policy")
    options = Fields.of(folder, "preprocessor_config.json")
    for key in ("image_mean", "image_std"):
        options.expect(key, [0.5, 0.5, 0.5])
    for key in ("do_resize", "do_rescale", "do_normalize"):
        options.expect(key, True)
    options.expect("resample", 3)  # bicubic
    least = options.take("min_pixels", None) or Fields(options.take("size"), options.where).take("shortest_edge")
    return minimum_in_effect(edge, sizes["vision"]["patch"] * sizes["vision"]["merge"], least)


def write_backbone(export: Export, folder: Path, layout: str) -> str:
    """The name under which the loader finds the backbone. One that is not the published one is written out."""
    config: GrootN17Config = export.model.config
    tokenizer = export.model.tokenizer
    if not isinstance(tokenizer, FileTokenizer):
        raise cannot_express(layout, "a tokenizer that has no tokenizer.json, such as model.tokenizer=builtin")
    if not config.language.qk_norm:
        raise cannot_express(layout, "model.language.qk_norm=false")
    ids = {key: tokenizer.backend.token_to_id(token) for key, token in _TOKEN_IDS.items()}
    absent = [token for key, token in _TOKEN_IDS.items() if ids[key] is None]
    require(not absent, f"The {layout} layout needs a Qwen3-VL tokenizer. This one lacks {', '.join(absent)}.")
    if _is_cosmos(config) and ids["image_token_id"] == _COSMOS_IMAGE_TOKEN:
        return COSMOS

    own = folder / OWN_BACKBONE
    tokenizer.save(own)
    # The base class takes tokenizer.json as it is. Qwen's own class would rebuild parts of it.
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|im_end|>"}
    write_json(own / "tokenizer_config.json", tokenizer_config)
    (own / "chat_template.jinja").write_text(_CHAT_TEMPLATE)
    write_json(own / "config.json", _transformers_config(config) | ids)
    _write_image_processor(own, config)
    # Isaac-GR00T wants a file of weights here, and then replaces all of them with the policy's.
    export.save_tensors(own / "model.safetensors", {_NORM: export.tensors[f"backbone.model.{_NORM}"]})
    return str(export.destination / OWN_BACKBONE)


def _is_cosmos(config: GrootN17Config) -> bool:
    language = dataclasses.replace(config.language, layers=PUBLISHED.language.layers)
    side = config.vision.token_side
    minimums = {minimum_in_effect(config.image_edge, side, n) for n in (config.min_image_pixels, _COSMOS_MIN_PIXELS)}
    ours = (language, config.vision, config.vocab_size)
    return ours == (PUBLISHED.language, PUBLISHED.vision, PUBLISHED.vocab_size) and len(minimums) == 1


def _transformers_config(config: GrootN17Config) -> dict[str, Any]:
    language, vision = config.language, config.vision
    sections = language.rope_sections or (language.head_size // 2, 0, 0)
    text = write_keys(language, _TEXT_KEYS) | {
        "num_hidden_layers": language.layers,
        "vocab_size": config.vocab_size,
        "rope_theta": language.rope_base,
        "rope_scaling": {"rope_type": "default", "mrope_section": sections, "mrope_interleaved": True},
    }
    tower = write_keys(vision, _VISION_KEYS)
    tower |= {"num_position_embeddings": vision.position_side**2, "out_hidden_size": language.width}
    return {"model_type": "qwen3_vl", "text_config": text, "vision_config": tower, "tie_word_embeddings": True}


def _write_image_processor(folder: Path, config: GrootN17Config) -> None:
    options = {
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": max(1, config.min_image_pixels), "longest_edge": 1 << 26},
        "patch_size": config.vision.patch,
        "temporal_patch_size": config.vision.temporal_patch,
        "merge_size": config.vision.merge,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    write_json(folder / "preprocessor_config.json", options | {"image_processor_type": "Qwen2VLImageProcessorFast"})
    write_json(folder / "video_preprocessor_config.json", options | {"video_processor_type": "Qwen3VLVideoProcessor"})

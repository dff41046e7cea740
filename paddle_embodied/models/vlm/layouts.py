"""The folder in which transformers stores SmolVLM2 or Qwen3-VL."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from paddle_embodied.core.files import write_json
from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Export, Origin, Published, Request, WritableLayout, cannot_express
from paddle_embodied.layouts.keys import Fields, read_keys, says, section, write_keys
from paddle_embodied.layouts.transformers import LLAMA, QWEN3_VISION, SIGLIP, finish_config, read_decoder, read_smolvlm
from paddle_embodied.models.vlm.config import VlmConfig
from paddle_embodied.packing.image_rules import TileRule
from paddle_embodied.packing.processor import ChatProcessor

_CONFIG = "config.json"
_QWEN3_DEFAULTS = {"key_heads": 32, "head_size": 128, "mlp": 22016}
_QWEN3 = [key._replace(default=_QWEN3_DEFAULTS.get(key.ours, key.default)) for key in LLAMA]
_CLASSES = {  # the model, the processor and the image processor
    "smolvlm": ("SmolVLMForConditionalGeneration", "SmolVLMProcessor", "SmolVLMImageProcessor"),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", "Qwen3VLProcessor", "Qwen2VLImageProcessor"),
}
_QWEN3_TOKENS = {
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


class TransformersLayout(WritableLayout):
    name = "transformers"

    def recognises(self, folder: Folder) -> bool:
        return says(folder, "model_type") in tuple(_CLASSES)

    def read(self, folder: Folder, request: Request) -> Origin:
        config = Fields.of(folder, _CONFIG)
        architecture, text = config.take("model_type"), section(config, "text_config")
        # The settings of the other architecture go back to their defaults, which is all that the config allows.
        defaults = dataclasses.asdict(VlmConfig())
        model = {key: defaults[key] for key in ("vision", "pixel_shuffle", "qwen_vision")}
        model |= read_smolvlm(config, text) if architecture == "smolvlm" else _read_qwen3_vl(config, text)
        model["architecture"] = architecture
        model["tie_embeddings"] = config.take("tie_word_embeddings", text.take("tie_word_embeddings", False))
        config.ignore("image_token_id", *_QWEN3_TOKENS)  # the tokenizer says the same
        finish_config(text)
        finish_config(config)
        return Published(model, tokenizer=folder.location() if folder.has("tokenizer.json") else None)

    def write(self, export: Export, folder: Path) -> None:
        config, processor = export.model.config, export.model.tokenizer
        is_smolvlm = config.architecture == "smolvlm"
        if config.language.qk_norm == is_smolvlm or bool(config.language.rope_sections) == is_smolvlm:
            raise cannot_express(self.name, f"this model.language.qk_norm or .rope_sections in {config.architecture}")
        end = processor.end_of_answer()
        pad = processor.tokenizer.token_to_id(processor.names.get("pad_token", ""))
        write_json(
            folder / "generation_config.json", {"eos_token_id": end, "pad_token_id": end if pad is None else pad}
        )
        _write_processor(processor, folder)
        write_json(folder / _CONFIG, _model_config(config, processor))
        tied = {"lm_head.weight"} if config.tie_embeddings else set()
        tensors = {name: tensor for name, tensor in export.tensors.items() if name not in tied}
        export.save_tensors(folder / "model.safetensors", tensors, sharded=True)


def _read_qwen3_vl(config: Fields, text: Fields) -> dict[str, Any]:
    text.expect("model_type", "qwen3_vl_text")
    language, rope = read_decoder(text, _QWEN3, rope_base=5e5)
    language |= {"qk_norm": True, "rope_sections": rope.take("mrope_section", [24, 20, 20])}
    rope.expect("mrope_interleaved", True)
    rope.finish()
    vision = section(config, "vision_config")
    vision.expect("model_type", "qwen3_vl_vision", "qwen3_vl")
    vision.expect("hidden_act", "gelu_pytorch_tanh")
    vision.expect("in_channels", 3)
    vision.expect("out_hidden_size", language["width"])
    vision.expect("rope_parameters", None, {"rope_theta": 1e4, "rope_type": "axial"})
    positions = vision.take("num_position_embeddings", 2304)
    if not isinstance(positions, int) or math.isqrt(abs(positions)) ** 2 != positions:
        raise vision.refusal("num_position_embeddings", positions, "it must be a square number")
    size = read_keys(vision, QWEN3_VISION) | {"position_side": math.isqrt(positions)}
    finish_config(vision)
    return {"qwen_vision": size, "language": language, "vocab_size": text.take("vocab_size", 151_936)}


def _model_config(config: VlmConfig, processor: ChatProcessor) -> dict[str, Any]:
    """With the rotary settings under their older keys, which releases 4 and 5 of transformers both read."""
    language, tied = config.language, {"tie_word_embeddings": config.tie_embeddings}
    text: dict[str, Any] = (
        write_keys(language, LLAMA) | tied | {"vocab_size": config.vocab_size, "rope_theta": language.rope_base}
    )
    # These change nothing here, but other programs use them, so they are passed on from the model that we started from.
    first_text = json.loads(processor.files.get(_CONFIG, "{}")).get("text_config") or {}
    text |= {key: first_text[key] for key in ("max_position_embeddings", "pad_token_id") if key in first_text}
    values: dict[str, Any] = {
        "model_type": config.architecture,
        "architectures": [_CLASSES[config.architecture][0]],
        "dtype": "float32",
        "image_token_id": processor.image_id,
        **tied,
    }
    if config.architecture == "smolvlm":
        values["text_config"] = text | {"model_type": "llama"}
        values["vision_config"] = write_keys(config.vision, SIGLIP)
        return values | {"scale_factor": config.pixel_shuffle}
    rope = {"rope_type": "default", "mrope_section": language.rope_sections, "mrope_interleaved": True}
    values["text_config"] = text | {"rope_scaling": rope}
    values["vision_config"] = write_keys(config.qwen_vision, QWEN3_VISION) | {
        "out_hidden_size": language.width,
        "num_position_embeddings": config.qwen_vision.position_side**2,
    }
    ids = {key: processor.tokenizer.token_to_id(token) for key, token in _QWEN3_TOKENS.items()}
    return values | {key: token for key, token in ids.items() if token is not None}


def _write_processor(processor: ChatProcessor, folder: Path) -> None:
    """The processor's own files, with the image sizes that training used and the class names that `Auto` needs."""
    processor.save(folder)

    def stored(name: str) -> dict[str, Any]:
        return json.loads(processor.files.get(name, "{}"))

    _, processor_class, image_class = _CLASSES[processor.model]
    rule = processor.rule
    combined: dict[str, Any] = stored("processor_config.json") | {"processor_class": processor_class}
    images: dict[str, Any] = {"image_processor_type": image_class} | stored("preprocessor_config.json")
    images |= combined.get("image_processor", {})
    if isinstance(rule, TileRule):
        images["size"] = {"longest_edge": rule.longest_edge}
        combined["image_seq_len"] = rule.tokens_per_tile
    else:
        images["size"] = {"shortest_edge": rule.min_pixels, "longest_edge": rule.max_pixels}
        images |= {"min_pixels": rule.min_pixels, "max_pixels": rule.max_pixels}
    if "image_processor" in combined:
        combined["image_processor"] = images
    write_json(folder / "preprocessor_config.json", images)
    write_json(folder / "processor_config.json", combined)
    write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast"} | stored("tokenizer_config.json"),
    )

"""The files of two small processors that need no download, for models trained from scratch. Each byte is a token."""

import json
from collections.abc import Sequence

_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else IMAGE }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_SPECIAL = ["<system>", "<user>", "<assistant>", "<end>", "<image>", "<fence>", "<overview>", *_TILES]
_SMOLVLM = {
    "processor_class": "SmolVLMProcessor",
    "size": {"longest_edge": 64},
    "max_image_size": {"longest_edge": 32},
    "image_seq_len": 4,
}
_QWEN3_VL = {"processor_class": "Qwen3VLProcessor", "patch_size": 8, "min_pixels": 32**2, "max_pixels": 64**2}
BUILTIN = {"builtin": (_SMOLVLM, "<image>"), "builtin:qwen3_vl": (_QWEN3_VL, "<fence><image><fence>")}


def byte_tokenizer(special: Sequence[str], merges: Sequence[tuple[str, str]] = ()) -> str:
    """A tokenizer.json: the 256 bytes, then the merges, then the special tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]  # the format spells the rest from 256 on
    pieces = [*map(chr, [*printable, *range(256, 512 - len(printable))]), *map("".join, merges)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = {"special": True} | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": len(pieces) + index, "content": text, **flags} for index, text in enumerate(special)]
    model = {"type": "BPE", "vocab": {piece: index for index, piece in enumerate(pieces)}, "merges": merges}
    return json.dumps(
        {"version": "1.0", "added_tokens": added, "pre_tokenizer": level, "decoder": level, "model": model}
    )


def builtin_files(name: str) -> dict[str, str]:
    settings, image = BUILTIN[name]
    names = {"image_token": "<image>", "fake_image_token": "<fence>", "global_image_token": "<overview>"}
    return {
        "tokenizer.json": byte_tokenizer(_SPECIAL),
        "tokenizer_config.json": json.dumps({**names, "eos_token": "<end>"}),
        "preprocessor_config.json": json.dumps({**settings, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}),
        "chat_template.jinja": _TEMPLATE.replace("IMAGE", repr(image)),
    }

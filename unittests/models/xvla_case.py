"""The inputs that X-VLA's tests share with tools/references/xvla.py. It needs neither Paddle nor PyTorch."""

import json
import re
from typing import NamedTuple

from unittests.named_values import named_rng, normal, pixels

FRAME_SIZE = (60, 80)
TASKS = ["put the cup down", "open it", "put the lid on it"]
DOMAINS = [2, 0, 2]
FIRST_TIME = 0.6


class Variant(NamedTuple):
    mode: str
    width: int  # of the robot's state and action
    depths: tuple = (0, 0, 0, 1)
    views: int = 3
    soft_prompts: int = 2
    domain_projections: bool = False
    use_state: bool = True

    @property
    def cameras(self):
        return ["observation.images.base", "observation.images.wrist"][: self.views]


VARIANTS = {
    "ee6d": Variant("ee6d", 20, depths=(1, 1, 2, 1)),
    "agibot": Variant("agibot_ee6d", 10, domain_projections=True),
    "joint": Variant("joint", 14, views=1, soft_prompts=0),
    "auto": Variant("auto", 7, views=2, use_state=False),
}


def raw_inputs(variant):
    images = {name: pixels(name, 3, *FRAME_SIZE, 3) for name in variant.cameras}
    return images, normal("state", 3, variant.width), named_rng("action").random((3, 5, variant.width), "float32")


def write_tokenizer(folder):
    """A tokenizer.json of a few words, with BART's special tokens."""
    words = ["<s>", "<pad>", "</s>", "<unk>", *sorted(set(" ".join(TASKS).split()))]
    ends = {"sep": ["</s>", 2], "cls": ["<s>", 0], "trim_offsets": True, "add_prefix_space": False}
    description = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "RobertaProcessing", **ends},
        "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(words)}, "unk_token": "<unk>"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder / "tokenizer.json"


def original_name(name):
    """From transformers' name for a tensor to Microsoft's."""
    attention = "window_attn" if "spatial_block" in name else "channel_attn"
    for pattern, replacement in [
        (r"\.conv\.", ".proj."),
        (r"\.(conv\d|window_attn|channel_attn|ffn)\.", r".\1.fn."),
        (r"(conv\d\.fn)", r"\1.dw"),
        (r"ffn\.fn", "ffn.fn.net"),
        (r"_block\.norm1", f"_block.{attention}.norm"),
        (r"_block\.norm2", "_block.ffn.norm"),
        (r"multi_modal_projector\.", ""),
        (r"image_position_embed", "image_pos_embed"),
        (r"image_projection\.weight", "image_projection"),
        (r"language_model\.", "language_model.model."),
    ]:
        name = re.sub(pattern, replacement, name)
    return name

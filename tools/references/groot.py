"""Stores what the references of GR00T N1.7 and N1.6 make of raw samples, at a tiny size.

N1.7 is LeRobot's, from its processor to its decoded actions. No package has N1.6, so it is put together from
transformers' SigLIP2 and Qwen3, PyTorch's pixel unshuffle and LeRobot's head.
With `groot_n1_7 FOLDER` or `groot_n1_6 FOLDER`, loads an upstream export of that family's `_tiny` config strictly.
"""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from common import gradients, lerobot_features, randomise, shapes, store
from lerobot.policies.groot import groot_n1_7 as reference
from lerobot.policies.groot import processor_groot as processors
from lerobot.policies.groot.configuration_groot import GrootConfig
from lerobot.policies.groot.utils import relative_eef_to_absolute
from PIL import Image
from torch import nn
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.models.siglip2.image_processing_siglip2 import convert_image_to_patches

from unittests.models import groot_cases as cases
from unittests.named_values import normal

ID = {marker: id for id, marker in enumerate(cases.MARKERS)}
# The real template comes with gated files. This is Qwen3-VL's for one user turn.
TEMPLATE = (
    "<|im_start|>user\n{% for part in messages[0].content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{{ '<|im_end|>\\n' }}"
)
# Width, layers, MLP and heads, then what else each part needs.
SMALL = {
    "vision": (16, 3, 20, 2, {"patch": 4, "side": 7, "deepstack": [0, 1]}),
    "text": (24, 3, 28, 4, {"head": 16, "sections": [4, 2, 2], "vocabulary": cases.VOCABULARY}),
    "head": (16, 5, 12, 2, {"slots": 3, "positions": 8, "context_heads": 3, "horizon": cases.HORIZON}),
    "widths": (cases.STATE_WIDTH, cases.ACTION_WIDTH),
}
TINY = {
    "vision": (32, 2, 64, 2, {"patch": 8, "side": 4, "deepstack": [0]}),
    "text": (48, 2, 96, 4, {"head": 12, "sections": [2, 2, 2], "vocabulary": 2048}),
    "head": (96, 4, 192, 4, {"slots": 4, "positions": 64, "context_heads": 4, "horizon": 16}),
}


def head_config(sizes: dict, context_layers: int, dropout: float = 0.0) -> reference.GR00TN17Config:
    width, layers, hidden, heads, more = sizes["head"]
    features, block = sizes["text"][0], {"positional_embeddings": None, "dropout": dropout}
    context = {"num_attention_heads": more["context_heads"], "attention_head_dim": features // more["context_heads"]}
    blocks = {"num_layers": layers, "num_attention_heads": heads, "attention_head_dim": width // heads}
    return reference.GR00TN17Config(
        select_layer=sizes["text"][1],
        backbone_embedding_dim=features,
        hidden_size=hidden,
        input_embedding_dim=width,
        max_state_dim=sizes["widths"][0],
        max_action_dim=sizes["widths"][1],
        action_horizon=more["horizon"],
        max_num_embodiments=more["slots"],
        max_seq_len=more["positions"],
        tune_llm=True,
        tune_visual=True,
        vl_self_attention_cfg=block | context | {"num_layers": context_layers},
        diffusion_model_cfg=block | blocks | {"output_dim": hidden, "interleave_self_attention": True},
    )


def text_config(sizes: dict, **rope: object) -> dict:
    width, layers, mlp, heads, more = sizes["text"]
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim": more["head"],
        "vocab_size": more["vocabulary"],
        "rope_parameters": {"rope_type": "default", **rope},
    }


def n1_7(sizes: dict, context_layers: int = 1, dropout: float = 0.0) -> nn.Module:
    width, layers, mlp, heads, more = sizes["vision"]
    vision = {"hidden_size": width, "depth": layers, "intermediate_size": mlp, "num_heads": heads}
    vision |= {"patch_size": more["patch"], "num_position_embeddings": more["side"] ** 2}
    vision |= {"deepstack_visual_indexes": more["deepstack"], "out_hidden_size": sizes["text"][0]}
    text = text_config(sizes, rope_theta=5e6, mrope_section=sizes["text"][4]["sections"], mrope_interleaved=True)
    backbone = transformers.Qwen3VLConfig(
        text_config=text, vision_config=vision, image_token_id=ID["<|image_pad|>"], video_token_id=ID["<|video_pad|>"]
    )
    with patch.object(reference, "_cosmos_reason2_qwen3_vl_config", lambda: backbone):
        return (
            reference.GR00TN17(head_config(sizes, context_layers, dropout), load_backbone_weights=False).float().eval()
        )


class N16(nn.Module):
    """The parts, under the names that they have in NVIDIA's checkpoints."""

    def __init__(self, sizes: dict) -> None:
        super().__init__()
        width, layers, mlp, heads, more = sizes["vision"]
        self.patch, features = more["patch"], sizes["text"][0]
        tower = transformers.Siglip2VisionConfig(
            hidden_size=width,
            num_hidden_layers=layers,
            intermediate_size=mlp,
            num_attention_heads=heads,
            patch_size=self.patch,
            num_patches=more["side"] ** 2,
        )
        text = transformers.Qwen3Config(**text_config(sizes, rope_theta=1e6), tie_word_embeddings=True)
        connector = nn.LayerNorm(4 * width), nn.Linear(4 * width, features), nn.GELU(), nn.Linear(features, features)
        eagle = {
            "vision_model": nn.ModuleDict({"vision_model": transformers.Siglip2VisionModel(tower)}),
            "mlp1": nn.Sequential(*connector),
            "language_model": transformers.Qwen3ForCausalLM(text),
        }
        self.backbone = nn.ModuleDict({"model": nn.ModuleDict(eagle)})
        self.action_head = reference.GR00TN17ActionHead(head_config(sizes, 0))
        self.eval()

    def image_tokens(self, image: torch.Tensor) -> torch.Tensor:
        eagle, grid = self.backbone.model, [side // self.patch for side in image.shape[1:]]
        patches = convert_image_to_patches(image, self.patch)[None]
        seen = eagle.vision_model.vision_model(patches, torch.ones(patches.shape[:2]), torch.tensor([grid]))
        merged = nn.functional.pixel_unshuffle(seen.last_hidden_state[0].T.unflatten(1, grid), 2)
        return eagle.mlp1(merged.flatten(1).T)

    def features(self, inputs: dict) -> transformers.BatchFeature:
        qwen, is_image = self.backbone.model.language_model.model, inputs["input_ids"] == ID["<IMG_CONTEXT>"]
        images = torch.cat([self.image_tokens(image) for image in inputs["views"]])
        x = qwen.embed_tokens(inputs["input_ids"]).masked_scatter(is_image[..., None], images)
        masks = {"image_mask": is_image, "backbone_attention_mask": torch.ones_like(is_image)}
        return transformers.BatchFeature({"backbone_features": qwen(inputs_embeds=x).last_hidden_state, **masks})

    def forward(self, inputs: dict) -> transformers.BatchFeature:
        return self.action_head(self.features(inputs), transformers.BatchFeature(inputs))

    def get_action(self, inputs: dict, noise: torch.Tensor) -> transformers.BatchFeature:
        return self.action_head.get_action(self.features(inputs), transformers.BatchFeature(inputs), noise=noise)


def processed(folder: Path, raw: dict, tokenizer: transformers.PreTrainedTokenizerFast) -> tuple[dict, object]:
    """LeRobot's inputs for one raw sample, and its step that decodes actions."""
    tag = raw["embodiment"]
    features = lerobot_features(list(raw["images"]), (1, 1), cases.width(tag, "state"), cases.width(tag, "action"))
    config = GrootConfig(base_model_path=str(folder), embodiment_tag=tag, action_decode_transform=None, **features)
    config.max_state_dim, config.max_action_dim = SMALL["widths"]
    images = transformers.Qwen2VLImageProcessor(
        patch_size=4, image_mean=[0.5] * 3, image_std=[0.5] * 3, size={"shortest_edge": 64, "longest_edge": 1 << 24}
    )
    qwen = transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), TEMPLATE)
    batch = {name: torch.from_numpy(view).permute(0, 3, 1, 2) for name, view in raw["images"].items()}
    batch |= {
        "observation.state": torch.from_numpy(raw["state"]),
        "action": torch.from_numpy(raw["actions"])[None],
        "action_is_pad": torch.from_numpy(~raw["action_valid"])[None],
        "task": [raw["instruction"]],
    }
    with patch.object(processors, "_build_n1_7_processor", lambda *_, **__: qwen):
        before, after = processors.make_groot_pre_post_processors(config)
        return before(batch), after


def for_eagle(inputs: dict, raw: dict, tokenizer: transformers.PreTrainedTokenizerFast) -> dict:
    """Eagle's views and prompt. The prompt is tokenized whole."""
    views, prompt = [], inputs["language"][0]
    for number, view in enumerate(raw["images"].values(), 1):
        options = {"image_crop_size": None, "image_target_size": [1, 1], "crop_fraction": 0.95}
        cropped = processors._transform_n1_7_image_for_vlm_albumentations(
            view[0], shortest_image_edge=cases.EDGE, **options
        )
        height, width = smart_resize(*cropped.shape[:2], factor=8, min_pixels=256)
        resized = np.array(Image.fromarray(cropped).resize((width, height)))
        views.append(torch.from_numpy(resized).permute(2, 0, 1) / 127.5 - 1)
        prompt += f"<image {number}><img>{'<IMG_CONTEXT>' * (height * width // 64)}</img>"
    chat = f"<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n"
    return inputs | {"views": views, "input_ids": torch.tensor([tokenizer.encode(chat)])}


def run(model: nn.Module, folder: Path) -> dict:
    """Each sample runs alone, because in a batch N1.7 attends to the padding of shorter prompts."""
    is_eagle = isinstance(model, N16)
    cases.write_checkpoint_files(folder, use_percentiles=not is_eagle)
    file = str(cases.write_tokenizer(folder))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file, pad_token="<|endoftext|>")
    arrays, errors, cells = {}, 0, 0
    for index, (*_, time) in enumerate(cases.CASES):
        raw, noise = cases.raw_sample(index), torch.from_numpy(cases.noise(index))[None]
        inputs, decode = processed(folder, raw, tokenizer)
        inputs = for_eagle(inputs, raw, tokenizer) if is_eagle else inputs
        inputs = {key: value for key, value in inputs.items() if torch.is_tensor(value) or key == "views"}
        model.action_head.sample_time = lambda *_, time=time, **__: torch.tensor([time])
        with patch.object(reference, "sample_noise", return_value=noise):
            outputs = model(inputs)
        errors, cells = errors + outputs["action_loss"].sum(), cells + inputs["action_mask"].sum()
        sampled = model.get_action({k: v for k, v in inputs.items() if k != "action"}, noise=noise)["action_pred"]
        found = {key: inputs[key][0] for key in ("input_ids", "state", "action", "action_mask")}
        found |= {"features": outputs["backbone_features"][0], "sampled": sampled[0], "decoded": decode(sampled)[0]}
        found |= {} if is_eagle else {"patches": inputs["pixel_values"]}
        arrays |= {f"{key}/{index}": value for key, value in found.items()}
    loss = errors / cells
    loss.backward()
    return arrays | {"loss": loss} | gradients(model)


def published(family: str) -> dict[str, list[int]]:
    with torch.device("meta"):
        if family == "groot_n1_7":
            return shapes(reference.GR00TN17(reference.GR00TN17Config(), load_backbone_weights=False))
        sizes = {
            "vision": (1152, 27, 4304, 16, {"patch": 14, "side": 16}),
            "text": (2048, 16, 6144, 16, {"head": 128, "vocabulary": 151_680}),
            "head": (1536, 32, 1024, 32, {"slots": 32, "positions": 1024, "context_heads": 32, "horizon": 50}),
            "widths": (128, 128),
        }
        return shapes(N16(sizes))


BUILDERS = {"groot_n1_7": n1_7, "groot_n1_6": N16}


def main() -> None:
    for family, build in BUILDERS.items():
        model = build(SMALL)
        recipe = randomise(model)
        with tempfile.TemporaryDirectory() as folder:
            arrays = run(model, Path(folder))
        if family == "groot_n1_7":
            arrays["poses"] = relative_eef_to_absolute(normal("offsets", 1, 5, 9), normal("pose", 1, 9))[0]
        store(family, arrays, weights=recipe, shapes=shapes(model), published=published(family))


def load_export(family: str, folder: str) -> None:
    from safetensors.torch import load_file

    tensors = load_file(Path(folder) / "model.safetensors")
    widths = [tensors[f"action_head.{name}.W"].shape[1] for name in ("state_encoder.layer1", "action_encoder.W1")]
    print(BUILDERS[family](TINY | {"widths": widths}).load_state_dict(tensors, strict=True))


if __name__ == "__main__":
    load_export(*sys.argv[1:]) if len(sys.argv) > 1 else main()

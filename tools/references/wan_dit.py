"""Stores what the Wan transformers of diffusers compute at a tiny size, and their names at the published sizes."""

import torch
from common import gradients, randomise, shapes, store
from diffusers import WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

from unittests.named_values import normal

TINY = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 12, "freq_dim": 16, "ffn_dim": 40}
PUBLISHED = {
    "2.2": {"num_layers": 30, "num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48},
    "2.1": {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120},
}


def text(padded: int) -> torch.Tensor:
    real = torch.arange(padded) < torch.tensor([[8], [3]])
    return torch.from_numpy(normal("text", 2, 512, 12))[:, :padded] * real[..., None]


def original_to_diffusers() -> dict[str, str]:
    """What the converter of diffusers makes of the names that we take to be Wan's own."""
    layers = ["patch_embedding", "time_projection.1", "head.head", "blocks.0.norm3"]
    layers += [f"{path}.{index}" for path in ("text_embedding", "time_embedding", "blocks.0.ffn") for index in (0, 2)]
    layers += [f"img_emb.proj.{index}" for index in (0, 1, 3, 4)]
    layers += [f"blocks.0.{kind}_attn.{name}" for kind in ("self", "cross") for name in "qkvo"]
    layers += ["blocks.0.cross_attn.k_img", "blocks.0.cross_attn.v_img"]
    names = [f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]
    names += [f"blocks.0.{kind}_attn.norm_{name}.weight" for kind in ("self", "cross") for name in "qk"]
    names += ["blocks.0.cross_attn.norm_k_img.weight", "blocks.0.modulation", "head.modulation"]
    return {old: new for new, old in convert_wan_transformer_to_diffusers({name: name for name in names}).items()}


def main() -> None:
    frame_times = torch.tensor([[0.0, 300.0, 300.0], [0.0, 850.0, 125.0]])
    image = torch.from_numpy(normal("image", 2, 5, 10))
    cases = {
        "2.2": ({"in_channels": 6, "out_channels": 6}, (frame_times.repeat_interleave(6, 1), text(8))),
        "2.1": (
            {"in_channels": 9, "out_channels": 4, "image_dim": 10, "added_kv_proj_dim": 32},
            (torch.tensor([300.0, 850.0]), text(512), image),
        ),
    }
    arrays, facts = {}, {"original": original_to_diffusers()}
    for version, (sizes, conditions) in cases.items():
        model = WanTransformer3DModel(num_layers=2, **TINY, **sizes)
        facts[f"weights/{version}"] = randomise(model)
        output = model(torch.from_numpy(normal("latents", 2, sizes["in_channels"], 3, 4, 6)), *conditions).sample
        output.square().mean().backward()
        arrays |= {f"{version}/{name}": item for name, item in {"output": output, **gradients(model)}.items()}
        with torch.device("meta"):
            facts[f"published/{version}"] = shapes(WanTransformer3DModel(**PUBLISHED[version]))
    store("wan_dit", arrays, **facts)


if __name__ == "__main__":
    main()

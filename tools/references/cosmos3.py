"""Stores what LeRobot's Cosmos3 computes at a tiny size.

With a folder as argument, it loads that export of `cosmos3_tiny` strictly into diffusers' transformer instead.
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from common import gradients, lerobot_features, randomise, shapes, store
from diffusers import Cosmos3OmniTransformer
from lerobot.policies.cosmos3 import configuration_cosmos3 as configuration
from lerobot.policies.cosmos3 import modeling_cosmos3 as reference
from lerobot.policies.cosmos3 import processor_cosmos3 as processor
from lerobot.processor import TransitionKey

from unittests.named_values import named_rng, normal, pixels

TEXT = {
    "vocab_size": 512,
    "hidden_size": 24,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2]},
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 24}
# Name: actions, canvas, latent cells, frames a second, domain, whether it has a state row, words, noise level.
CLIPS = {
    "long": (8, (64, 64), (4, 4), 15.0, 2, True, 10, 0.85),
    "short": (4, (64, 96), (3, 5), 10.0, 3, False, 6, 0.3),
}
# Name: cameras, height and width.
RIGS = {"one": (1, 200, 300), "two": (2, 130, 190), "three": (3, 160, 280), "small": (1, 40, 48)}


def tiny() -> torch.nn.Module:
    backbone = configuration.Qwen3VLMoTConfig(text_config=TEXT, vision_config=VISION | {"deepstack_visual_indexes": []})
    config = configuration.Cosmos3NanoConfig(
        mot_backbone=backbone,
        vae=configuration.Wan2pt2VAEConfig(base_dim=4, decoder_base_dim=4, num_res_blocks=1),
        max_action_dim=12,
        num_embodiment_domains=6,
        fps=10.0,
        num_inference_steps=5,
        **lerobot_features(["observation.images.a"], (64, 64), 7, 7),
    )
    return reference.Cosmos3NanoPolicy(config)


def tensor(array) -> torch.Tensor:
    return torch.from_numpy(array)[None]


def inputs(config, name: str, frames: int | None = None) -> dict:
    """LeRobot takes one shape of clip at a time, so each runs alone."""
    actions, canvas, cells, fps, config.domain_id, config.use_state, words, _ = CLIPS[name]
    config.chunk_size, latent = actions, (1 + actions // 4, *cells)
    video = tensor(pixels(f"{name} video", actions + 1, *canvas, 3)[:frames]).permute(0, 4, 1, 2, 3)
    video_noise = tensor(normal(f"{name} video noise", *latent, 48)).permute(0, 4, 1, 2, 3)
    return {
        "input_ids": tensor(named_rng(f"{name} words").integers(1, 200, words)),
        "pixel_values_videos_gen": video / 127.5 - 1,
        "video_grid_thw_gen": torch.tensor([latent]),
        "second_per_grid_ts_gen": torch.tensor([4 / fps]),
        "state": reference.pad_vector(torch.from_numpy(normal(f"{name} state", 1, 7)), 12),
        "noise": reference.FlowState(video_noise, tensor(normal(f"{name} noise", actions + config.use_state, 12))),
    }


def run(policy: torch.nn.Module) -> dict:
    model, arrays, losses = policy.model, {}, []
    for name, (actions, *_, level) in CLIPS.items():
        target, sigma = reference.pad_vector(tensor(normal(f"{name} actions", actions, 7)), 12), torch.tensor([level])
        losses.append(model(**inputs(policy.config, name), actions=target, video_sigmas=sigma, action_sigmas=sigma)[0])
        for policy.config.guidance_scale in (1.0, 3.0):
            negative = {"negative_input_ids": torch.tensor([[5, 6, 7]])} if policy.config.guidance_scale != 1 else {}
            sampled, video = model.generate(**inputs(policy.config, name, frames=1), **negative)
            arrays[f"{name} actions {policy.config.guidance_scale}"] = sampled[0]
            arrays[f"{name} video {policy.config.guidance_scale}"] = video[0].permute(1, 2, 3, 0)
    loss = sum(losses) / len(losses)
    loss.backward()
    return arrays | {"loss": loss, **gradients(policy)}


def preprocess() -> tuple[dict, dict]:
    """Some rows of each rig's canvas, the latent cells that are kept, and the caption."""
    arrays, facts = {}, {}
    for name, (cameras, *size) in RIGS.items():
        views = {
            f"{i}": tensor(pixels(f"{name} {i}", 1, *size, 3)).permute(0, 1, 4, 2, 3) / 255 for i in range(cameras)
        }
        transition = {
            TransitionKey.OBSERVATION: views,
            TransitionKey.COMPLEMENTARY_DATA: {"task": ["Lift the café cup"]},
        }
        transition = processor.Cosmos3VideoCanvasProcessorStep(list(views), size, 15.0, 32)(transition)
        made = processor.Cosmos3PromptProcessorStep("Left is a wrist.", 15.0, 32, True)(transition)
        made = made[TransitionKey.COMPLEMENTARY_DATA]
        canvas = ((made["pixel_values_videos_gen"][0, :, 0].permute(1, 2, 0) + 1) * 127.5).round().byte()
        arrays[f"canvas {name}"] = canvas[::13, ::3]
        facts[name] = {"cells": made["video_grid_thw_gen"][0, 1:].tolist(), "caption": made["prompt"][0]}
    return arrays, facts


def levels(model: torch.nn.Module) -> dict:
    """Deciles of the training noise level."""
    torch.manual_seed(0)
    drawn = {name: model.sample_train_time(name, 200_000, 5.0) for name in ("waver", "uniform", "logitnormal")}
    return {f"levels {name}": values.quantile(torch.arange(1, 10) / 10) for name, values in drawn.items()}


def published() -> dict:
    config = configuration.Cosmos3NanoConfig(
        fps=15.0, **lerobot_features(["observation.images.a"], (360, 640), 8, 8) | {"device": None}
    )
    with torch.device("meta"), patch.object(torch.nn.Module, "to", lambda self, *_, **__: self):
        transformer = Cosmos3OmniTransformer(action_gen=True, action_dim=64)
        return {"lerobot": shapes(reference.Cosmos3NanoPolicy(config)), "diffusers": shapes(transformer)}


def load_export(folder: Path) -> None:
    from safetensors.torch import load_file

    model, tensors = (
        json.loads((folder / "run_config.json").read_text())["model"],
        load_file(folder / "model.safetensors"),
    )
    size = model["language"]
    transformer = Cosmos3OmniTransformer(
        head_dim=size["head_size"],
        hidden_size=size["width"],
        intermediate_size=size["mlp"],
        num_attention_heads=size["heads"],
        num_key_value_heads=size["key_heads"],
        num_hidden_layers=size["layers"],
        latent_channel=model["vae"]["channels"],
        patch_latent_dim=4 * model["vae"]["channels"],
        vocab_size=model["vocab_size"],
        action_gen=True,
        action_dim=tensors["action_proj_out.bias.weight"].shape[1],
        num_embodiment_domains=model["domains"],
    )
    print(transformer.load_state_dict(tensors, strict=True))


def main() -> None:
    policy = tiny()
    recipe = randomise(policy)
    trained = [name for name, parameter in policy.named_parameters() if parameter.requires_grad]
    policy.model.network.mot_backbone.requires_grad_(True)
    canvases, rigs = preprocess()
    arrays = run(policy) | canvases | levels(policy.model)
    store("cosmos3", arrays, weights=recipe, trained=trained, rigs=rigs, **published())


if __name__ == "__main__":
    if len(sys.argv) > 1:
        load_export(Path(sys.argv[1]))
    else:
        main()

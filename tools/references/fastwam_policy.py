"""Stores what FastWAM computes at a tiny size.

    fastwam_policy.py                  LeRobot's policy, which has the `uncond` variant
    fastwam_policy.py --authors DIR    `joint`, `idm` and the action expert's start, from a checkout of
                                       github.com/yuantianyuan01/FastWAM at 45d8e14
    fastwam_policy.py --load DIR       loads an upstream export of `fastwam_tiny` strictly

It is not called fastwam.py, which would hide the authors' package.
The frozen encoders have references of their own, so stand-ins give named values here and note what they are given.
"""

import argparse
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from common import gradients, lerobot_features, randomise, shapes, store
from lerobot.policies.fastwam import configuration_fastwam as settings
from lerobot.policies.fastwam import modeling_fastwam as reference

from unittests import named_values

CAMERAS = ["observation.images.a", "observation.images.b"]
TASKS = ["push the block", "lift"]
SHARED = {"num_heads": 2, "attn_head_dim": 12, "num_layers": 3, "text_dim": 10, "freq_dim": 16}
CHANNELS = 4
VIDEO = settings.default_video_dit_config(7) | SHARED | {"hidden_dim": 24, "ffn_dim": 28}
VIDEO |= {"in_dim": CHANNELS, "out_dim": CHANNELS}
ACTION = settings.default_action_dit_config(7) | SHARED | {"hidden_dim": 14, "ffn_dim": 20}
ACTION_PAD = torch.arange(8) >= torch.tensor([[8], [5]])
FRAME_PAD = torch.arange(9) >= torch.tensor([[6], [5]])


def normal(name: str, *shape: int) -> torch.Tensor:
    return torch.from_numpy(named_values.normal(name, *shape))


LATENTS, TEXT = normal("latents", 2, CHANNELS, 3, 4, 8), normal("text", 2, 12, 10)
TEXT_MASK = torch.arange(12) < torch.tensor([[9], [4]])
STATE, ACTIONS = normal("state", 2, 8), normal("action", 2, 8, 7)
VIDEO_NOISE, ACTION_NOISE = normal("video noise", *LATENTS.shape), normal("action noise", 2, 8, 7)


class Vae(torch.nn.Module):
    temporal_downsample_factor, upsampling_factor, model = 4, 16, SimpleNamespace(z_dim=CHANNELS)

    def __init__(self) -> None:
        super().__init__()
        self.presents = iter(LATENTS[:, None, :, :1])

    def encode(self, video, **_):
        if isinstance(video, list):
            return next(self.presents)
        self.given = video
        return LATENTS

    def decode(self, latents, **_):
        return torch.zeros(1, 3, 1, 2, 2)


class Text(torch.nn.Module):
    def tokenize(self, prompts, **_):
        self.given = prompts
        return TEXT_MASK.long(), TEXT_MASK

    def forward(self, ids, mask):
        return TEXT.clone()


def drawing(uniforms: list[list[float]], normals: list[torch.Tensor]):
    """Replaces torch's random draws, in order."""
    uniform, gaussian = iter(map(torch.tensor, uniforms)), iter(normals)
    draws = dict.fromkeys(("randn", "randn_like"), lambda *_, **__: next(gaussian).clone())
    return patch.multiple(torch, rand=lambda *_, **__: next(uniform), **draws)


def build(state_dim: int = 8, action_dim: int = 7, **options) -> torch.nn.Module:
    features = lerobot_features(CAMERAS, (64, 64), state_dim, action_dim)
    options |= {"proprio_dim": state_dim, "action_dim": action_dim, "dtype": torch.float32, "base_model_id": None}
    config, text = (
        settings.FastWAMConfig(image_size=(64, 128), action_horizon=8, n_action_steps=8, **options, **features),
        Text(),
    )
    loaders = {"build_wan_tokenizer": text.tokenize, "load_pretrained_wan_vae": Vae()}
    loaders["load_pretrained_wan_text_encoder"] = text
    with patch.multiple(reference, **{name: MagicMock(return_value=item) for name, item in loaders.items()}):
        return reference.FastWAMPolicy(config)


def store_lerobot() -> None:
    policy = build(video_dit_config=VIDEO, action_dit_config=ACTION)
    recipe = randomise(policy)
    batch = {
        name: torch.from_numpy(named_values.pixels(name, 2, 9, 80, 96, 3)).movedim(-1, 2) / 255 for name in CAMERAS
    }
    batch |= {f"{name}_is_pad": FRAME_PAD for name in CAMERAS}
    batch |= {"observation.state": STATE, "action": ACTIONS, "action_is_pad": ACTION_PAD, "task": TASKS}
    with drawing([[0.1, 0.4], [0.3, 0.05]], [VIDEO_NOISE, ACTION_NOISE]):
        loss = policy(batch)[0]
    loss.backward()
    arrays = {"uncond/loss": loss, "uncond/actions": policy.predict_action_chunk(batch, noise=ACTION_NOISE)}
    arrays |= {f"uncond/{name}": item for name, item in gradients(policy).items()}
    arrays["pixels"] = policy.model.vae.given[0, :, ::4, ::3, ::3].movedim(0, -1)
    with (
        torch.device("meta"),
        patch.object(torch.nn.Module, "to", lambda self, *_, **__: self),
        patch("lerobot.policies.fastwam.wan.modular.WanContinuousFlowMatchScheduler"),  # it reads a tensor's value
    ):
        published = shapes(build())
    prompts = policy.model.text_encoder.given
    store("fastwam", arrays, weights=recipe, prompts=prompts, shapes=shapes(policy), published=published)


def store_authors(checkout: Path) -> None:
    sys.path.insert(0, str(checkout / "src"))
    sys.modules.update(imageio=MagicMock(), omegaconf=MagicMock())  # imported, and not needed here
    from fastwam.models.wan22 import action_dit, fastwam_idm, fastwam_joint, mot, wan_video_dit

    video_size, action_size = ({k: v for k, v in size.items() if k != "fp32_attention"} for size in (VIDEO, ACTION))
    context, everything = TEXT * TEXT_MASK[..., None], torch.ones_like(TEXT_MASK)
    sample = {"video": torch.zeros(2, 3, 9, 64, 128), "context": context, "context_mask": everything}
    sample |= {"proprio": STATE[:, None], "action": ACTIONS, "action_is_pad": ACTION_PAD, "image_is_pad": FRAME_PAD}
    arrays = {}
    for variant, kind in {"joint": fastwam_joint.FastWAMJoint, "idm": fastwam_idm.FastWAMIDM}.items():
        video, action = (
            wan_video_dit.WanVideoDiT(has_image_input=False, **video_size),
            action_dit.ActionDiT(**action_size),
        )
        model = kind(video, action, mot.MoT({"video": video, "action": action}), Vae(), text_dim=10, proprio_dim=8)
        saved = torch.nn.ModuleDict({"mot": model.mot, "proprio_encoder": model.proprio_encoder})  # as its files are
        recipe = randomise(saved)
        normals = [VIDEO_NOISE, ACTION_NOISE, normal("guide noise", *LATENTS.shape)]
        with drawing([[0.1, 0.4], [0.3, 0.05], [0.9, 0.2], [0.5, 0.15]], normals):
            loss = model.training_loss(sample)[0]
        loss.backward()
        actions = []
        for i in range(2):
            options = {"proprio": STATE[i], "context": context[i], "context_mask": everything[i]}
            with drawing([], [VIDEO_NOISE[i : i + 1], ACTION_NOISE[i : i + 1]]):
                result = model.infer_action(None, torch.zeros(3, 64, 128), 8, 9, num_inference_steps=10, **options)
            actions.append(result["action"])
        results = {"loss": loss, "actions": torch.stack(actions), **gradients(saved)}
        arrays |= {f"{variant}/{name}": item for name, item in results.items()}

    script = runpy.run_path(str(checkout / "scripts" / "preprocess_action_dit_backbone.py"))["main"]
    stand_ins = {
        "_load_model_config": lambda _: (video_size, action_size, {}),
        "load_wan22_ti2v_5b_components": lambda **_: SimpleNamespace(dit=video),
    }
    with patch.dict(script.__globals__, stand_ins), patch.object(torch, "save") as save:
        sys.argv[1:] = ["--model-config", "unread", "--output", "unwritten"]
        script()
    arrays |= {f"start/{name}": item for name, item in save.call_args.args[0]["backbone_state_dict"].items()}
    store("fastwam_authors", arrays, weights=recipe)


def load_export(folder: Path) -> None:
    from safetensors.torch import load_file

    tensors = load_file(folder / "model.safetensors")
    state_dim, action_dim = (
        tensors["model.proprio_encoder.weight"].shape[1],
        len(tensors["model.mot.mixtures.action.head.bias"]),
    )
    shared = {"num_heads": 4, "attn_head_dim": 16, "num_layers": 2, "text_dim": 32, "freq_dim": 32, "ffn_dim": 128}
    shared["action_dim"] = action_dim
    video, action = VIDEO | shared | {"hidden_dim": 64, "in_dim": 8, "out_dim": 8}, ACTION | shared | {"hidden_dim": 96}
    policy = build(state_dim, action_dim, video_dit_config=video, action_dit_config=action)
    print(policy.load_state_dict(tensors, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--authors", type=Path)
    parser.add_argument("--load", type=Path)
    arguments = parser.parse_args()
    if arguments.load:
        load_export(arguments.load)
    elif arguments.authors:
        store_authors(arguments.authors)
    else:
        store_lerobot()

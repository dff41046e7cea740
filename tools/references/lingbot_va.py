"""Stores what LeRobot's LingBot-VA computes at a tiny size. With a folder as argument, loads that export strictly."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from common import gradients, lerobot_features, randomise, shapes, store
from lerobot.policies.lingbot_va import modeling_lingbot_va as reference
from lerobot.policies.lingbot_va import utils
from lerobot.policies.lingbot_va.configuration_lingbot_va import LingBotVAConfig
from transformers import UMT5Config, UMT5EncoderModel
from wan_vae import small_vae

from paddle_embodied.core.text import BuiltinTokenizer
from unittests.models.lingbot_va_cases import CASES, PROMPTS, Case
from unittests.named_values import normal

SIZES = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 16, "freq_dim": 8, "ffn_dim": 28}


def attend_densely() -> None:
    """The compiled kernel does not run on CPU, so LeRobot's own mask rule is evaluated for every pair of tokens."""

    def mask(rule, _batch, _heads, queries, keys, **_):
        return rule(torch.tensor(0), torch.tensor(0), torch.arange(queries)[:, None], torch.arange(keys)[None])

    def forward(self, *tensors):
        seen = self.cross_attention_mask if self.is_cross else self.attention_mask
        heads_first = (tensor.transpose(1, 2) for tensor in tensors)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, seen).transpose(1, 2)

    flex = utils.FlexAttnFunc
    flex.flex_attn, flex.compiled_create_block_mask, flex.forward = "unused", mask, forward


def tokenize(texts: list[str], max_length: int, **_) -> SimpleNamespace:
    rows = [BuiltinTokenizer(512).encode(text) for text in texts]
    ids = torch.tensor([row + [0] * (max_length - len(row)) for row in rows])
    return SimpleNamespace(input_ids=ids, attention_mask=(ids > 0).long())


def build(case: Case, mode: str) -> tuple[torch.nn.Module, dict]:
    ours = SimpleNamespace(**case.settings)
    config = LingBotVAConfig(
        **SIZES,
        num_layers=2,
        attn_mode=mode,
        dtype=torch.float32,
        obs_cam_keys=case.cameras,
        height=ours.image_size[0],
        width=ours.image_size[1],
        camera_layout={"row": "width_concat", "wrists_above": "robotwin_tshape"}[ours.camera_layout],
        used_action_channel_ids=list(ours.action_channels),
        action_per_frame=ours.actions_per_frame,
        frame_chunk_size=ours.chunk_frames,
        attn_window=ours.window,
        action_snr_shift=ours.action_shift,
        num_inference_steps=ours.video_steps,
        video_exec_step=-1 if ours.video_steps_run is None else ours.video_steps_run + 1,
        action_num_inference_steps=ours.action_steps,
        action_guidance_scale=ours.action_guidance,
        **lerobot_features(case.cameras, case.camera_size, 8, len(ours.action_channels)),
    )
    policy, vae = reference.LingBotVAPolicy(config), small_vae("2.2", 4, 4, 1)
    text = UMT5EncoderModel(UMT5Config(vocab_size=512, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)).eval()
    streams = {name: utils.WanVAEStreamingWrapper(vae) for name in ("streaming_vae", "streaming_vae_half")}
    policy._frozen = {"vae": vae, "text_encoder": text, "tokenizer": tokenize, **streams}
    return policy, {"weights": randomise(policy), "vae": randomise(vae), "text": randomise(text)}


def images(case: Case, name: str, count: int) -> dict[str, torch.Tensor]:
    return {
        camera: torch.from_numpy(item).permute(0, 3, 1, 2) / 255 for camera, item in case.images(name, count).items()
    }


def clip_loss(policy: torch.nn.Module, case: Case, index: int) -> torch.Tensor:
    """One clip alone, with the case's draws in place of the random ones."""
    frames, name = case.frames[index], f"clip{index}"
    batch = {camera: item[None] for camera, item in images(case, name, 4 * frames - 3).items()}
    batch |= {"action": torch.from_numpy(case.actions(index))[None], "task": [PROMPTS[index]]}
    kinds = ["video", "history", "action"] if case.has_noisy_history(index) else ["video", "action"]
    steps, noises = iter(kinds), iter(kinds)
    sizes = iter([case.chunk, case.window])
    with (
        patch.object(policy.config, "frame_chunk_size", frames),  # which is how many frames of actions it reads
        patch.object(reference, "_sample_timestep_id", lambda *_, **__: torch.tensor(case.steps(index, next(steps)))),
        patch.object(torch.Tensor, "normal_", lambda x: torch.from_numpy(normal(f"{name}{next(noises)}", *x.shape))),
        patch.object(torch, "rand", lambda _: torch.tensor(0.0 if case.has_noisy_history(index) else 1.0)),
        patch.object(torch, "randint", lambda *_: torch.tensor(next(sizes))),
        patch.object(torch, "bfloat16", torch.float32),  # it would round a float32 model's inputs, and then fail
    ):
        return policy(batch)[0]


def closed_loop(policy: torch.nn.Module, case: Case) -> torch.Tensor:
    config, actions = policy.config, []
    seen = images(case, "episode", sum(case.chunk_steps))
    for chunk, steps in enumerate(case.chunk_steps):
        noise = normal(f"action{chunk}", 1, 30, config.frame_chunk_size, config.action_per_frame, 1)
        video_noise = normal(f"video{chunk}", 1, 48, config.frame_chunk_size, *policy._latent_hw)
        for step in range(len(actions), len(actions) + steps):
            batch = {camera: item[step : step + 1] for camera, item in seen.items()} | {"task": PROMPTS[:1]}
            actions.append(
                policy.select_action(batch, noise=torch.tensor(noise), video_noise=torch.tensor(video_noise))
            )
    return torch.cat(actions)


def main() -> None:
    attend_densely()
    with torch.device("meta"):
        features = {**lerobot_features(["observation.images.image"], (128, 128), 8, 7), "device": None}
        published = shapes(reference.LingBotVAPolicy(LingBotVAConfig(**features)))
    for name, case in CASES.items():
        policy, recipes = build(case, "flex")
        loss = torch.stack([clip_loss(policy, case, index) for index in range(len(case.frames))]).mean()
        loss.backward()
        arrays = {"loss": loss, "actions": closed_loop(build(case, "torch")[0], case), **gradients(policy)}
        store(f"lingbot_va_{name}", arrays, shapes=shapes(policy), published=published, **recipes)


def load_export(folder: Path) -> None:
    """At the sizes that the export states."""
    from safetensors.torch import load_file

    described = json.loads((folder / "run_config.json").read_text())
    dit, tensors = described["model"]["dit"], load_file(folder / "model.safetensors")
    names = {"num_attention_heads": "heads", "attention_head_dim": "head_size", "text_dim": "text_width"}
    names |= {"freq_dim": "time_width", "ffn_dim": "mlp", "num_layers": "layers"}
    names |= {"in_channels": "in_channels", "out_channels": "out_channels"}
    width = described["model"]["action_dim"] or described["robots"][0]["action_dim"]
    features = lerobot_features(["observation.images.image"], (128, 128), 8, 7)
    config = LingBotVAConfig(**{theirs: dit[ours] for theirs, ours in names.items()}, action_dim=width, **features)
    print(reference.LingBotVAPolicy(config).load_state_dict(tensors, strict=True))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        load_export(Path(sys.argv[1]))
    else:
        main()

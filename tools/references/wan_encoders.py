"""Stores what transformers' UMT5 and CLIP, and diffusers' UniPC, compute at tiny sizes."""

import diffusers
import numpy as np
import torch
import transformers
from common import randomise, shapes, store

from unittests.named_values import named_rng, normal, pixels

LENGTHS = [150, 7]  # the first reaches past the last distance bucket


def umt5(**sizes: int) -> torch.nn.Module:
    config = transformers.UMT5Config(feed_forward_proj="gated-gelu", dropout_rate=0.0, **sizes)
    return transformers.UMT5EncoderModel(config).eval()


def solve(steps: int, shift: float) -> tuple[torch.Tensor, torch.Tensor]:
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
    )
    scheduler.set_timesteps(sigmas=np.linspace(float(np.float32(0.999)), 0, steps + 1)[:-1])
    x = torch.from_numpy(normal("start", 2, 6))
    for time in scheduler.timesteps:
        x = scheduler.step(torch.sin(3 * x + time / 200), time, x).prev_sample
    return x, scheduler.timesteps


@torch.no_grad()
def main() -> None:
    text = umt5(vocab_size=64, d_model=24, d_kv=5, d_ff=40, num_layers=2, num_heads=3)
    sizes = {"hidden_size": 20, "intermediate_size": 28, "num_hidden_layers": 3, "num_attention_heads": 2}
    vision = transformers.CLIPVisionModel(
        transformers.CLIPVisionConfig(image_size=42, patch_size=14, hidden_act="gelu", **sizes)
    ).eval()
    facts = {"umt5": randomise(text), "clip": randomise(vision)}
    with torch.device("meta"):
        facts["umt5_published"] = shapes(
            umt5(vocab_size=256_384, d_model=4096, d_kv=64, d_ff=10240, num_layers=24, num_heads=64)
        )
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    tokens = torch.from_numpy(named_rng("tokens").integers(0, 64, mask.shape))
    frames = torch.from_numpy(pixels("frames", 2, 30, 64, 3)).permute(0, 3, 1, 2) / 255
    mean, std = (
        torch.tensor(values)[:, None, None]
        for values in (transformers.image_utils.OPENAI_CLIP_MEAN, transformers.image_utils.OPENAI_CLIP_STD)
    )
    images = (torch.nn.functional.interpolate(frames, (42, 42), mode="bicubic") - mean) / std
    arrays = {
        "umt5": text(tokens, mask).last_hidden_state[mask],
        "clip": vision(images, output_hidden_states=True).hidden_states[-2].flatten(0, 1),
    }
    for steps in (1, 2, 3, 16, 30):
        arrays[f"unipc/{steps}"], arrays[f"unipc_times/{steps}"] = solve(steps, 5.0)
    store("wan_encoders", arrays, **facts)


if __name__ == "__main__":
    main()

"""Stores what the Wan autoencoders of diffusers give, for unittests/backbones/test_wan_vae.py."""

import dataclasses

import torch
from common import randomise, shapes, store
from diffusers import AutoencoderKLWan
from lerobot.policies.cosmos3.configuration_cosmos3 import Wan2pt2VAEConfig

from unittests.named_values import normal, pixels

PUBLISHED = {"2.1": {}, "2.2": dataclasses.asdict(Wan2pt2VAEConfig())}


def small_vae(version: str, width: int = 6, decoder_width: int = 10, blocks: int = 2) -> AutoencoderKLWan:
    sizes = {"base_dim": width, "decoder_base_dim": decoder_width, "num_res_blocks": blocks}
    return AutoencoderKLWan(**PUBLISHED[version] | sizes).eval()


def main() -> None:
    arrays, facts = {}, {}
    for version, published in PUBLISHED.items():
        vae = small_vae(version)
        facts[f"weights/{version}"] = randomise(vae)
        mean, deviation = (torch.tensor(vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
        video = torch.from_numpy(pixels("video", 2, 13, 32, 48, 3)).permute(0, 4, 1, 2, 3) / 127.5 - 1
        latents = torch.from_numpy(normal("latents", 1, 3, 1, 2, vae.z_dim)).permute(0, 4, 1, 2, 3)
        with torch.no_grad():
            encoded = (vae.encode(video).latent_dist.mode() - mean) / deviation
            decoded = vae.decode(latents * deviation + mean).sample
        arrays[f"encoded/{version}"] = encoded.permute(0, 2, 3, 4, 1)
        arrays[f"decoded/{version}"] = decoded.permute(0, 2, 3, 4, 1)
        with torch.device("meta"):
            facts[f"shapes/{version}"] = shapes(AutoencoderKLWan(**published))
    store("wan_vae", arrays, **facts)


if __name__ == "__main__":
    main()

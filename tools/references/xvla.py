"""Stores what LeRobot's X-VLA computes at a tiny size. With a folder as argument, loads that export strictly instead.

The export is one of `xvla_tiny`, written with `--layout upstream`.
"""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from common import gradients, lerobot_features, randomise, shapes, store
from lerobot.policies.xvla import modeling_xvla as reference
from lerobot.policies.xvla.configuration_xvla import XVLAConfig
from lerobot.policies.xvla.processor_xvla import make_xvla_pre_post_processors
from transformers import PreTrainedTokenizerFast

from unittests.models import xvla_case as case
from unittests.named_values import normal

_TEMPORAL = "model.vlm.multi_modal_projector.visual_temporal_embed.pos_idx_to_embed"


def florence(widths: list, heads: list, depths: list, window: int, text: tuple) -> dict:
    """`text` is layers, width, heads, MLP, vocabulary and positions."""
    keys = ("encoder_layers", "d_model", "encoder_attention_heads", "encoder_ffn_dim", "vocab_size")
    language = dict(zip((*keys, "max_position_embeddings"), text, strict=True))
    vision = {"embed_dim": widths, "num_heads": heads, "num_groups": heads, "depths": depths, "window_size": window}
    return {
        "vision_config": {**vision, "projection_dim": language["d_model"]},
        "text_config": {**language, "decoder_layers": 1, "decoder_attention_heads": 1},
    }


def config_for(variant: case.Variant, tokenizer: str) -> XVLAConfig:
    return XVLAConfig(
        florence_config=florence([4, 8, 12, 16], [1, 2, 3, 2], list(variant.depths), 3, (2, 12, 2, 20, 16, 16)),
        hidden_size=16,
        depth=2,
        num_heads=2,
        num_domains=3,
        dim_time=6,
        max_len_seq=32,
        chunk_size=5,
        n_action_steps=5,
        max_state_dim=20,
        tokenizer_max_length=8,
        tokenizer_name=tokenizer,
        resize_imgs_with_padding=(64, 64),
        action_mode=variant.mode,
        num_image_views=variant.views,
        len_soft_prompts=variant.soft_prompts,
        use_hetero_proj=variant.domain_projections,
        use_proprio=variant.use_state,
        **lerobot_features(variant.cameras, case.FRAME_SIZE, variant.width, variant.width),
    )


def processed(config: XVLAConfig, variant: case.Variant) -> dict[str, torch.Tensor]:
    """The raw samples through LeRobot's own processor."""
    images, states, actions = case.raw_inputs(variant)
    raw = {name: torch.from_numpy(frames).permute(0, 3, 1, 2) / 255 for name, frames in images.items()}
    raw |= {"observation.state": torch.from_numpy(states), "action": torch.from_numpy(actions), "task": case.TASKS}
    return make_xvla_pre_post_processors(config)[0](raw) | {"domain_id": torch.tensor(case.DOMAINS)}


def record(name: str, variant: case.Variant, tokenizer: str) -> None:
    config = config_for(variant, tokenizer)
    policy = reference.XVLAPolicy(config).eval()  # its dropout rates are constants
    recipe, batch = randomise(policy), processed(config, variant)
    noise = torch.from_numpy(normal("noise", 3, 5, policy.model.dim_action))
    with patch.multiple(torch, rand=lambda *_, **__: torch.tensor([case.FIRST_TIME]), randn_like=lambda _: noise):
        loss = policy(batch)[0]
    loss.backward()
    arrays = {"loss": loss, "actions": policy.predict_action_chunk(batch, noise=noise), **gradients(policy)}
    arrays["frame_codes"], facts = policy.state_dict()[_TEMPORAL], {"shapes": shapes(policy)}
    if name == "ee6d":
        inputs = policy._build_model_inputs(batch)
        arrays |= {"tokens": inputs["input_ids"], "image": inputs["image_input"][0, 0].permute(1, 2, 0)}
        facts |= {"published": published_shapes(), "original_names": original_names(facts["shapes"])}
    store(f"xvla_{name}", arrays, weights=recipe, **facts)


def published_shapes() -> dict[str, list[int]]:
    sizes = florence([256, 512, 1024, 2048], [8, 16, 32, 64], [1, 1, 9, 1], 12, (12, 1024, 16, 4096, 51289, 4096))
    features = {**lerobot_features(["observation.images.base"], (224, 224), 20, 20), "device": None}
    with torch.device("meta"), patch.object(torch.nn.Module, "to", lambda self, *_, **__: self):
        return shapes(reference.XVLAPolicy(XVLAConfig(florence_config=sizes, max_state_dim=20, **features)))


def original_names(shapes_now: dict[str, list[int]]) -> dict[str, str]:
    """The authors' name for each tensor, as confirmed by LeRobot's converter for their files."""
    names = {case.original_name(name): name for name in shapes_now}
    for old, new in names.items():
        assert list(reference._remap_vendored_florence_state_dict({old: torch.empty(1, 1)})) == [new], old
    return names


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = str(case.write_tokenizer(Path(folder)))
        PreTrainedTokenizerFast(tokenizer_file=file, pad_token="<pad>").save_pretrained(folder)
        for name, variant in case.VARIANTS.items():
            record(name, variant, folder)


def load_export(folder: Path) -> None:
    from safetensors.torch import load_file

    weights = load_file(folder / "model.safetensors")
    action_dim = weights["model.transformer.action_decoder.bias.weight"].shape[1]
    state_dim = weights["model.transformer.action_encoder.fc.weight"].shape[1] // 96 - action_dim - 8
    config = XVLAConfig(
        florence_config=florence([8, 16, 24, 32], [1, 1, 2, 2], [1, 1, 1, 1], 6, (1, 48, 2, 96, 2048, 128)),
        hidden_size=96,
        depth=2,
        num_heads=4,
        mlp_ratio=4 / 3,
        max_len_seq=256,
        dim_time=8,
        len_soft_prompts=4,
        num_domains=8,
        action_mode="auto",
        max_action_dim=action_dim,
        max_state_dim=state_dim,
        **lerobot_features(["observation.images.base"], (64, 64), state_dim, action_dim),
    )
    print(reference.XVLAPolicy(config).load_state_dict(weights, strict=True))


if __name__ == "__main__":
    load_export(Path(sys.argv[1])) if len(sys.argv) > 1 else main()

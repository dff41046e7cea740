"""LeRobot's side of `families.py`: each policy at the sizes of our job, on a batch of the same shapes."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "references"))
import torch
from answering import RATE_SIDE, answer
from common import lerobot_features


class Case(NamedTuple):
    policy: torch.nn.Module
    loss: Callable[[], torch.Tensor]
    predict: Callable[[], object]
    compile: Callable[[], None] | None = None  # LeRobot's own way, where it has one


def values(size: dict, names: str) -> tuple:
    return tuple(size[name] for name in names.split())


def cameras(count: int) -> list[str]:
    return [f"observation.images.camera_{index}" for index in range(count)]


def first(batch: dict) -> dict:
    return {key: value[:1] for key, value in batch.items() if key != "action"}


def text_mask(job: dict, length: int) -> torch.Tensor:
    return torch.arange(length) < torch.tensor(job["text_lengths"])[:, None]


def wan_encoders(model: dict) -> tuple[torch.nn.Module, torch.nn.Module]:
    from wan_encoders import umt5
    from wan_vae import small_vae

    names = ("vocab_size", "d_model", "d_kv", "d_ff", "num_layers", "num_heads")
    sizes = dict(zip(names, values(model["text"], "vocab_size width head_size mlp layers heads"), strict=True))
    return small_vae(*values(model["vae"], "version width decoder_width blocks")), umt5(**sizes)


def pi05(job: dict, model: dict, samples: int) -> Case:
    from pi05 import PI05Config, build

    side, views = model["vision"]["image_size"], cameras(3)
    config = PI05Config(**lerobot_features(views, (side, side), job["state_dim"], job["action_dim"]))
    language = values(model["language"], "width layers mlp heads key_heads head_size")
    expert = (model["expert_width"], language[1], model["expert_mlp"], *language[3:])
    policy = build(config, language, expert, values(model["vision"], "width layers mlp heads"), model["vocab_size"])
    batch = {name: torch.rand(samples, 3, side, side) for name in views[: job["cameras"]]} | {
        "observation.language.tokens": torch.randint(1, model["vocab_size"], (samples, config.tokenizer_max_length)),
        "observation.language.attention_mask": text_mask(job, config.tokenizer_max_length),
        "action": torch.randn(samples, model["action_horizon"], job["action_dim"]),
    }

    def compile_forward() -> None:
        policy.model.forward = torch.compile(policy.model.forward)

    return Case(policy, lambda: policy(batch)[0], lambda: policy.predict_action_chunk(first(batch)), compile_forward)


def smolvla(job: dict, model: dict, samples: int) -> Case:
    from smolvla import PUBLISHED, SmolVLAConfig, SmolVLAPolicy, transformers

    side, views, source = model["image_size"], cameras(job["cameras"]), PUBLISHED / "smolvla" / "backbone"
    backbone = transformers.AutoConfig.from_pretrained(source)
    names = ("hidden_size", "num_hidden_layers", "intermediate_size", "num_attention_heads")
    text = values(model["language"], "width layers mlp heads key_heads head_size")
    backbone.text_config.update(dict(zip((*names, "num_key_value_heads", "head_dim"), text, strict=True)))
    tower = values(model["vision"], "width layers mlp heads patch image_size")
    backbone.vision_config.update(dict(zip((*names, "patch_size", "image_size"), tower, strict=True)))
    backbone.text_config.vocab_size, backbone.scale_factor = model["vocab_size"], model["pixel_shuffle"]
    features = lerobot_features(views, (side, side), job["state_dim"], job["action_dim"])
    sizes = {"num_vlm_layers": text[1], "resize_imgs_with_padding": (side, side), "chunk_size": model["action_horizon"]}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(source, folder, dirs_exist_ok=True)
        backbone.save_pretrained(folder)
        policy = SmolVLAPolicy(SmolVLAConfig(vlm_model_name=folder, **sizes, **features)).float()
    length = max(job["text_lengths"])  # it pads to a batch's longest prompt
    batch = {name: torch.rand(samples, 3, side, side) for name in views} | {
        "observation.state": torch.randn(samples, job["state_dim"]),
        "observation.language.tokens": torch.randint(1, 200, (samples, length)),
        "observation.language.attention_mask": text_mask(job, length),
        "action": torch.randn(samples, model["action_horizon"], job["action_dim"]),
    }

    def compile_forward() -> None:
        policy.model.forward = torch.compile(policy.model.forward)

    return Case(policy, lambda: policy(batch)[0], lambda: policy.predict_action_chunk(first(batch)), compile_forward)


def groot_n1_7(job: dict, model: dict, samples: int) -> Case:
    import groot

    vision, text, head = values(model, "vision language head")
    tower = {"patch": vision["patch"], "side": vision["position_side"], "deepstack": vision["deepstack"]}
    rotary = {"head": text["head_size"], "sections": text["rope_sections"], "vocabulary": model["vocab_size"]}
    rest = {"horizon": model["action_horizon"]} | head
    sizes = {
        "vision": (*values(vision, "width layers mlp heads"), tower),
        "text": (*values(text, "width layers mlp heads"), rotary),
        "head": (head["heads"] * head["head_size"], *values(head, "layers hidden heads"), rest),
        "widths": values(model, "max_state_dim max_action_dim"),
    }
    policy = groot.n1_7(sizes, head["context_layers"], head["dropout"])
    policy.backbone.set_trainable_parameters(*values(model, "tune_llm tune_visual tune_top_llm_layers"))
    side, length, views = model["image_edge"] // vision["patch"], max(job["text_lengths"]), job["cameras"]
    ids, per_view = torch.randint(100, model["vocab_size"], (samples, length)), side**2 // 4
    for view in range(views):
        start = length - (view + 1) * (per_view + 2)
        ids[:, start : start + per_view] = groot.ID["<|image_pad|>"]
    mask = torch.zeros(samples, model["action_horizon"], model["max_action_dim"])
    mask[:, : model["embodiment"]["horizon"], : job["action_dim"]] = 1
    batch = {
        "input_ids": ids,
        "attention_mask": text_mask(job, length).flip(1).long(),
        "mm_token_type_ids": (ids == groot.ID["<|image_pad|>"]).int(),
        "state": torch.randn(samples, 1, model["max_state_dim"]),
        "embodiment_id": torch.zeros(samples, dtype=torch.long),
        "action": torch.randn(mask.shape),
        "action_mask": mask,
    }
    patches = torch.randn(samples * views * side**2, 3 * vision["temporal_patch"] * vision["patch"] ** 2)

    def images(count: int) -> dict:
        grids = torch.tensor([[1, side, side]] * (count * views))
        return {"pixel_values": patches[: count * views * side**2], "image_grid_thw": grids}

    return Case(
        policy, lambda: policy(batch | images(samples))["loss"], lambda: policy.get_action(first(batch) | images(1))
    )


def xvla(job: dict, model: dict, samples: int) -> Case:
    from xvla import XVLAConfig, florence, reference

    vision, head, views = model["vision"], model["head"], cameras(job["cameras"])
    text = values(model["language"], "layers width heads mlp vocab_size positions")
    config = XVLAConfig(
        florence_config=florence(*values(vision, "widths heads depths window"), text),
        hidden_size=head["width"],
        depth=head["layers"],
        num_heads=head["heads"],
        mlp_ratio=head["mlp"] / head["width"],
        num_image_views=model["views"],
        chunk_size=model["action_horizon"],
        n_action_steps=model["action_horizon"],
        **{name: model[name] for name in ("action_mode", "max_state_dim", "max_action_dim", "num_domains")},
        **lerobot_features(views, (vision["image_size"],) * 2, job["state_dim"], job["action_dim"]),
    )
    policy = reference.XVLAPolicy(config).eval()
    policy.train = lambda *_: policy  # its dropout rates are constants, and our bench size has none
    batch = {name: torch.randn(samples, 3, vision["image_size"], vision["image_size"]) for name in views} | {
        "observation.state": torch.randn(samples, job["state_dim"]),
        "observation.language.tokens": torch.randint(3, text[4], (samples, model["text_tokens"])),
        "domain_id": torch.zeros(samples, dtype=torch.long),
        "action": torch.rand(samples, model["action_horizon"], job["action_dim"]),
    }
    return Case(policy, lambda: policy(batch)[0], lambda: policy.predict_action_chunk(first(batch)))


def fastwam(job: dict, model: dict, samples: int) -> Case:
    from lerobot.policies.fastwam import configuration_fastwam as settings
    from lerobot.policies.fastwam import modeling_fastwam as reference
    from lerobot.policies.fastwam.wan.adapters import WanVideoVAE38
    from lerobot.policies.fastwam.wan.components import WanTextEncoder

    video, views, (vae, text) = model["video"], cameras(job["cameras"]), wan_encoders(model)
    names = ("num_heads", "attn_head_dim", "num_layers", "text_dim")
    shared = dict(zip(names, values(video, "heads head_size layers text_width"), strict=True))
    config = settings.FastWAMConfig(
        video_dit_config=settings.default_video_dit_config(job["action_dim"])
        | shared
        | {"hidden_dim": video["width"], "ffn_dim": video["mlp"]},
        action_dit_config=settings.default_action_dit_config(job["action_dim"])
        | shared
        | {"hidden_dim": model["expert_width"], "ffn_dim": model["expert_mlp"]},
        dtype=torch.float32,
        base_model_id=None,
        **lerobot_features(views, model["view_size"], job["state_dim"], job["action_dim"]),
    )
    mask = text_mask(job, model["text_tokens"])

    def tokenize(prompts: Any, **_: Any) -> tuple[torch.Tensor, torch.Tensor]:
        rows = mask[: 1 if isinstance(prompts, str) else len(prompts)]
        return rows.long(), rows

    with patch.multiple(
        reference,
        build_wan_tokenizer=lambda **_: tokenize,
        load_pretrained_wan_vae=lambda **_: WanVideoVAE38(device="cpu", pretrained=vae),
        load_pretrained_wan_text_encoder=lambda **_: WanTextEncoder(torch.float32, "cpu", pretrained=text),
    ):
        policy = reference.FastWAMPolicy(config)
    batch = {name: torch.rand(samples, model["video_frames"], 3, *model["view_size"]) for name in views} | {
        "observation.state": torch.randn(samples, job["state_dim"]),
        "action": torch.randn(samples, model["action_horizon"], job["action_dim"]),
        "task": ["lift"] * samples,
    }

    def predict() -> object:
        policy.reset()
        return policy.predict_action_chunk(first(batch) | {name: batch[name][:1, 0] for name in views})

    return Case(policy, lambda: policy(batch)[0], predict)


def lingbot_va(job: dict, model: dict, samples: int) -> Case:
    from lingbot_va import LingBotVAConfig, attend_densely, reference, utils

    attend_densely()
    views, frames, (vae, text) = cameras(job["cameras"]), model["clip_frames"][1], wan_encoders(model)
    names = ("num_attention_heads", "attention_head_dim", "text_dim", "ffn_dim", "num_layers")
    sizes = dict(zip(names, values(model["dit"], "heads head_size text_width mlp layers"), strict=True))
    features = lerobot_features(views, model["image_size"], job["state_dim"], job["action_dim"])
    mask = text_mask(job, model["max_text_tokens"]).long()

    def tokenize(prompts: list[str], **_: Any) -> SimpleNamespace:
        return SimpleNamespace(input_ids=mask[: len(prompts)], attention_mask=mask[: len(prompts)])

    def build(mode: str, chunk: int, dtype: str = "float32") -> torch.nn.Module:
        options = {"attn_mode": mode, "frame_chunk_size": chunk, "dtype": getattr(torch, dtype), "obs_cam_keys": views}
        policy = reference.LingBotVAPolicy(LingBotVAConfig(**sizes, **options, **features))
        stream = utils.WanVAEStreamingWrapper(vae)
        policy._frozen = {"vae": vae, "streaming_vae": stream, "text_encoder": text, "tokenizer": tokenize}
        return policy

    policy, actors = build("flex", frames), []
    embed = policy.transformer._input_embed  # training rounds its inputs to bfloat16, which a float32 model refuses
    policy.transformer._input_embed = lambda x, input_type="latent": embed(x.float(), input_type)
    batch = {name: torch.rand(samples, 4 * frames - 3, 3, *model["image_size"]) for name in views} | {
        "action": torch.randn(samples, frames * model["actions_per_frame"], job["action_dim"]),
        "task": ["lift"] * samples,
    }

    def predict() -> object:
        # Rollouts need the other attention mode, and a cache of the products' type.
        actors[:] = actors or [build("torch", model["chunk_frames"], job["dtype"])]
        actors[0].reset()
        return actors[0].predict_action_chunk({name: batch[name][:1, 0] for name in views} | {"task": ["lift"]})

    return Case(policy, lambda: policy(batch)[0], predict)


def cosmos3(job: dict, model: dict, samples: int) -> Case:
    from cosmos3 import VISION, configuration, reference

    size, vae, horizon, canvas = model["language"], model["vae"], model["action_horizon"], model["canvases"][0]
    names = [
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "head_dim",
        "num_attention_heads",
        "num_key_value_heads",
    ]
    text = dict(zip(names, values(size, "width mlp layers head_size heads key_heads"), strict=True))
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": size["rope_sections"]}
    config = configuration.Cosmos3NanoConfig(
        mot_backbone=configuration.Qwen3VLMoTConfig(
            text_config=text | {"vocab_size": model["vocab_size"]},
            vision_config=VISION | {"deepstack_visual_indexes": []},
        ),
        vae=configuration.Wan2pt2VAEConfig(
            base_dim=vae["width"], decoder_base_dim=vae["decoder_width"], num_res_blocks=vae["blocks"]
        ),
        chunk_size=horizon,
        fps=10.0,
        use_state=True,
        **lerobot_features(cameras(1), canvas, job["action_dim"], job["action_dim"]),  # the state is a row of actions
    )
    policy, mask = reference.Cosmos3NanoPolicy(config), text_mask(job, max(job["text_lengths"])).long()
    batch = {
        "input_ids": torch.randint(3, 200, mask.shape),
        "attention_mask": mask,
        "mm_token_type_ids": torch.zeros_like(mask),
        "pixel_values_videos_gen": 2 * torch.rand(samples, 3, horizon + 1, *canvas) - 1,
        "video_grid_thw_gen": torch.tensor([[1 + horizon // 4, canvas[0] // 16, canvas[1] // 16]] * samples),
        "second_per_grid_ts_gen": torch.full((samples,), 0.4),
        "observation.state": torch.randn(samples, job["action_dim"]),
        "action": torch.randn(samples, horizon, job["action_dim"]),
    }
    present = first(batch) | {"pixel_values_videos_gen": batch["pixel_values_videos_gen"][:1, :, :1]}

    def compile_layers() -> None:
        policy.model.network.compile_decoder_layers()
        policy.model.network.compile_vae_encoder()

    return Case(policy, lambda: policy(batch)[0], lambda: policy.predict_action_chunk(present), compile_layers)


def visuomotor_inputs(job: dict, model: dict, leading: tuple[int, ...]) -> tuple[dict, dict]:
    """The features and a batch. `leading` are the samples and, for a policy that takes them, the observation steps."""
    views, hidden = cameras(job["cameras"]), model["environment_dims"]
    features = lerobot_features(views, job["image_size"] or (), job["state_dim"] - hidden, job["action_dim"], hidden)
    batch = {name: torch.randn(*leading, *item.shape) for name, item in features["input_features"].items()}
    chunks = (leading[0], model["action_horizon"])
    batch |= {"action": torch.randn(*chunks, job["action_dim"]), "action_is_pad": torch.zeros(chunks, dtype=torch.bool)}
    return features | {"pretrained_backbone_weights": None}, batch


def act(job: dict, model: dict, samples: int) -> Case:
    from lerobot.policies.act.modeling_act import ACTConfig, ACTPolicy

    features, batch = visuomotor_inputs(job, model, (samples,))
    policy = ACTPolicy(ACTConfig(**features))
    return Case(policy, lambda: policy(batch)[0], lambda: policy.predict_action_chunk(first(batch)))


def diffusion(job: dict, model: dict, samples: int) -> Case:
    from lerobot.policies.diffusion.modeling_diffusion import DiffusionConfig, DiffusionPolicy

    features, batch = visuomotor_inputs(job, model, (samples, model["observation_steps"]))
    sizes = {"horizon": model["action_horizon"], "down_dims": model["widths"], "crop_shape": model["crop"]}
    policy = DiffusionPolicy(DiffusionConfig(**features, **sizes, n_action_steps=model["action_horizon"] // 2))

    def compile_unet() -> None:
        policy.diffusion.unet.compile()

    return Case(policy, lambda: policy(batch)[0], lambda: policy.predict_action_chunk(first(batch)), compile_unet)


def compile_blocks(module: torch.nn.Module) -> None:
    """For a policy with no option of its own: each block of each stack, as PyTorch advises for transformers."""
    for child in module.children():
        is_block = isinstance(module, torch.nn.ModuleList) and len(module) > 1
        if is_block and not isinstance(child, torch.nn.ModuleList) and list(child.children()):
            child.compile(dynamic=False)
        else:
            compile_blocks(child)


class Theirs:
    def __init__(self, job: dict) -> None:
        torch.manual_seed(0)
        families = (pi05, smolvla, groot_n1_7, xvla, fastwam, lingbot_va, cosmos3, act, diffusion)
        builders = {build.__name__: build for build in families}
        self.case = builders[job["family"]](job, job["model"], len(job["text_lengths"]))
        self.in_bfloat16 = job["dtype"] == "bfloat16"
        if job["compiled"]:
            torch._dynamo.config.recompile_limit = 64  # past it, the remaining shapes would silently run eagerly
            (self.case.compile or (lambda: compile_blocks(self.case.policy)))()
        self.trained = [item for item in self.case.policy.parameters() if item.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, 2.5e-5, fused=True)

    def step(self) -> None:
        self.case.policy.train()
        with torch.autocast("cpu", torch.bfloat16, enabled=self.in_bfloat16):
            loss = self.case.loss()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0, error_if_nonfinite=True)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def inference(self) -> None:
        """No step may follow. In bfloat16 the weights are stored so, or autocast would round them for each chunk."""
        if self.in_bfloat16 and self.optimizer:
            self.optimizer = None
            for layer in self._run_under_autocast():
                layer.bfloat16()
        self.case.policy.eval()
        with torch.autocast("cpu", torch.bfloat16, enabled=self.in_bfloat16):
            self.case.predict()

    def _run_under_autocast(self) -> set[torch.nn.Module]:
        """The layers with products. Some policies turn autocast off for a few."""
        inside, outside = set(), set()

        def note(layer: torch.nn.Module, _: Any) -> None:
            if isinstance(layer, torch.nn.Linear | torch.nn.modules.conv._ConvNd):
                (inside if torch.is_autocast_enabled("cpu") else outside).add(layer)

        with torch.nn.modules.module.register_module_forward_pre_hook(note):
            self.inference()
        return inside - outside

    def describe(self) -> dict[str, int]:
        self.step()
        return {"trained": sum(item.numel() for item in self.optimizer.state)}

    def product(self) -> Callable[[], object]:
        matrix = torch.rand(RATE_SIDE, RATE_SIDE, dtype=torch.bfloat16 if self.in_bfloat16 else torch.float32)
        return lambda: matrix @ matrix


if __name__ == "__main__":
    answer(Theirs)

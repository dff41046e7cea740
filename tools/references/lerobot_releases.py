"""Has the LeRobot release on the path write tiny policies, load them again, and act. lerobot_releases.sh runs it.

Each folder's record has its actions, the defaults of that release's config, and the files that were not stored because
another folder has the same. Before 0.5.0, π0.5 and π0 come from pi05_folder.py and pi0_first_port.py.
"""

import contextlib
import dataclasses
import importlib.metadata
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from common import ROOT, lerobot_features, randomise
from lerobot.configs.default import DatasetConfig
from lerobot.configs.policies import PreTrainedConfig
from lerobot.configs.train import TrainPipelineConfig
from lerobot.configs.types import NormalizationMode
from lerobot.policies import factory
from pi05_cases import TINY, randomise_in_bfloat16
from safetensors.torch import load_file

from unittests.models.pi05_robots import record, robot_rows
from unittests.named_values import random_weight

VERSION = importlib.metadata.version("lerobot")
PUBLISHED = ROOT / "unittests" / "published"
OUT = PUBLISHED / "releases" / VERSION
CAMERAS = {"observation.images.top": (48, 64), "observation.images.hand": (90, 70)}
STATES = robot_rows("state", 8)
HAS_STEPS = VERSION >= "0.4"
# Relative to the working directory, where they come before the hub's.
BACKBONE, PALIGEMMA, BART = "models/SmolVLM2-tiny", "google/paligemma-3b-pt-224", "facebook/bart-large"
EVERY_OPTION = {
    "target_modules": r".*(\.1\.self_attn\.q_proj|patch_embedding|text_model\.embed_tokens|action_in_proj)",
    "modules_to_save": ["action_out_proj"],
    "r": 2,
    "lora_alpha": 3,
    "use_rslora": True,
    "rank_pattern": {"action_in_proj": 4},
    "alpha_pattern": {"q_proj": 1},
    "bias": "lora_only",
}


def statistics() -> dict:
    def figures(rows: np.ndarray) -> dict[str, torch.Tensor]:
        found = {"mean": rows.mean(0), "std": rows.std(0), "min": rows.min(0), "max": rows.max(0)}
        found |= {f"q{share:02}": np.quantile(rows, share / 100, axis=0) for share in (1, 99)}
        return {name: torch.tensor(values, dtype=torch.float32) for name, values in found.items()}

    return {"observation.state": figures(STATES), "action": figures(robot_rows("action", 7))}


def lay_out_named_models() -> None:
    """transformers 4 and 5 both read a tokenizer and a processor in this form."""
    sources = {BACKBONE: "smolvla/backbone", PALIGEMMA: "pi05/lerobot/tokenizer", BART: "xvla/finetuned/tokenizer"}
    for name, source in sources.items():
        shutil.copytree(PUBLISHED / source, name)
        options = {"tokenizer_class": "PreTrainedTokenizerFast"}
        options["pad_token"] = json.loads(Path(name, "tokenizer_config.json").read_text())["pad_token"]
        if name == BACKBONE:
            images = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
            options["extra_special_tokens"] = images | {"global_image_token": "<global-img>"}
        Path(name, "tokenizer_config.json").write_text(json.dumps(options))
    processor = {"processor_class": "SmolVLMProcessor"}
    video = {"fps": 1, "max_frames": 1, "video_size": {"longest_edge": 32}}  # 4.51 wants it, and LeRobot uses none
    images = {"image_processor_type": "SmolVLMImageProcessor", "video_sampling": video}
    for file, more in {"processor": {}, "preprocessor": images}.items():
        Path(BACKBONE, f"{file}_config.json").write_text(json.dumps(processor | more))


def config_of(kind: str, **settings: object) -> PreTrainedConfig:
    return factory.make_policy_config(kind, **lerobot_features(list(CAMERAS), (48, 64), 8, 7), **settings)


def save_steps(config: PreTrainedConfig, folder: Path) -> None:
    if config.type == "smolvla" and not getattr(config, "use_peft", False):  # only there does the release matter
        TrainPipelineConfig(dataset=DatasetConfig("someone/cups"), policy=config).save_pretrained(folder)
    for pipeline in factory.make_pre_post_processors(config, dataset_stats=statistics()) if HAS_STEPS else ():
        pipeline.save_pretrained(folder)


def load(folder: Path) -> Callable[..., np.ndarray]:
    """As LeRobot's `make_policy` does, which itself wants a dataset. It computes in float32."""
    config, adapter = PreTrainedConfig.from_pretrained(folder), folder / "adapter_config.json"
    base = json.loads(adapter.read_text())["base_model_name_or_path"] if adapter.exists() else folder
    policy = factory.get_policy_class(config.type).from_pretrained(base, config=config).float()
    if adapter.exists():
        from peft import PeftModel

        policy = PeftModel.from_pretrained(policy, folder).eval()
    before, after = (
        factory.make_pre_post_processors(config, pretrained_path=folder) if HAS_STEPS else (dict, torch.clone)
    )

    @torch.no_grad()
    def act(frames: dict, state: np.ndarray, prompt: str, noise: np.ndarray) -> np.ndarray:
        batch = {name: torch.from_numpy(frame).permute(2, 0, 1)[None] / 255 for name, frame in frames.items()}
        batch = before(batch | {"observation.state": torch.from_numpy(state)[None], "task": [prompt]})
        start = torch.from_numpy(noise)[None]
        with patch("torch.randn", return_value=start):  # older X-VLAs draw their own
            return after(policy.predict_action_chunk(batch, noise=start.clone()))[0].numpy()

    return act


def is_same(first: Path, second: Path) -> bool:
    if first.suffix != ".safetensors":
        return first.read_bytes() == second.read_bytes()
    ours, theirs = load_file(first), load_file(second)
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name].float(), theirs[name].float()) for name in ours)


def store(folder: Path, name: str, width: int, **facts: object) -> None:
    config, borrowed = PreTrainedConfig.from_pretrained(folder), {}
    for file in sorted(path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".md"):
        others = sorted(PUBLISHED.rglob(file.name))
        if twin := next((other for other in others if is_same(folder / file, other)), None):
            borrowed[str(file)] = str(twin.relative_to(PUBLISHED))
        else:
            (OUT / name / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / file, OUT / name / file)
    defaults = {
        item.name: item.default_factory() if item.default is dataclasses.MISSING else item.default
        for item in dataclasses.fields(config)
    }
    written = json.loads((folder / "config.json").read_text())
    usual = [key for key in written if key in defaults and getattr(config, key) == defaults[key]]
    facts |= {"borrowed": borrowed, "keys_at_their_default": usual}
    record(OUT / f"{name}.json", CAMERAS, STATES, load(folder), (config.chunk_size, width), **facts)


def write_whole(config: PreTrainedConfig, width: int, fill: Callable = randomise_in_bfloat16) -> Path:
    folder = Path("outputs", config.type, "checkpoints", "last", "pretrained_model")
    policy = factory.get_policy_class(config.type)(config, **({} if HAS_STEPS else {"dataset_stats": statistics()}))
    kept = {name: value.clone() for name, value in policy.state_dict().items() if "normalize" in name}
    fill(policy)
    policy.load_state_dict(kept, strict=False, assign=True)
    policy.save_pretrained(folder)
    save_steps(config, folder)
    store(folder, config.type, width)
    return folder


def write_adapter(base: Path, name: str, merges: bool = False, **options: object) -> None:
    """As `lerobot-train --peft.r=2` saves it."""
    folder, config = Path("outputs", name), PreTrainedConfig.from_pretrained(base)
    config.pretrained_path = base
    policy = factory.get_policy_class(config.type).from_pretrained(base, config=config).float()
    policy = policy.wrap_with_peft(peft_cli_overrides={"method_type": "LORA", "r": 2, **options})
    for key, parameter in policy.named_parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + torch.from_numpy(random_weight(key, tuple(parameter.shape), 0.0)) / 4
    if merges:
        policy.merge_and_unload().save_pretrained(folder)
    else:
        policy.save_pretrained(folder)
        policy.config.save_pretrained(folder)
    save_steps(config, folder)
    store(folder, name, 32, base=None if merges else config.type)


def write_smolvla() -> None:
    sizes = {"num_vlm_layers": 2, "expert_width_multiplier": 1.0, "resize_imgs_with_padding": (32, 32)}
    sizes["num_steps"] = 2  # a random network this narrow multiplies rounding errors with each further step
    folder = write_whole(config_of("smolvla", vlm_model_name=BACKBONE, chunk_size=6, n_action_steps=4, **sizes), 32)
    if VERSION in ("0.4.3", "0.5.1", "0.6.1", "0.7.1"):
        write_adapter(folder, "smolvla_lora")
    if VERSION == "0.7.1":
        write_adapter(folder, "smolvla_merged", merges=True)
        write_adapter(folder, "smolvla_lora_options", **EVERY_OPTION)
        write_adapter(folder, "smolvla_dora", use_dora=True, target_modules=EVERY_OPTION["target_modules"])
        write_adapter(folder, "smolvla_lora_bias", lora_bias=True, target_modules=["action_in_proj"])


def write_pi(family: str) -> None:
    from pi05_folder import sized

    names = [*(f"joint_{index}.pos" for index in range(6)), "gripper.pos"]
    relative = {"use_relative_actions": True, "action_feature_names": names} if VERSION >= "0.5.1" else {}
    with sized(TINY, family):
        folder = write_whole(
            config_of(family, image_resolution=(56, 56), chunk_size=6, n_action_steps=4, **relative), 32
        )
        if VERSION in ("0.5.1", "0.7.1"):
            write_adapter(folder, f"{family}_lora")


def write_xvla() -> None:
    stored = json.loads((PUBLISHED / "xvla" / "authors" / "config.json").read_text())
    sizes = "florence_config hidden_size depth num_heads mlp_ratio len_soft_prompts dim_time max_len_seq".split()  # noqa: SIM905
    modes = dict.fromkeys(["VISUAL", "STATE"], NormalizationMode.IDENTITY) | {"ACTION": NormalizationMode.MEAN_STD}
    settings = {"tokenizer_max_length": 50, "chunk_size": 5, "n_action_steps": 3, "resize_imgs_with_padding": (64, 64)}
    settings |= {"max_state_dim": 20, "action_mode": "auto", "normalization_mapping": modes}
    write_whole(config_of("xvla", **{key: stored[key] for key in sizes}, **settings), 20, randomise)


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        lay_out_named_models()
        write_smolvla()
        if VERSION >= "0.4.3":
            write_xvla()
        for family in ("pi05", "pi0") if VERSION >= "0.5.0" else ():
            write_pi(family)

"""Runs LeRobot's own saving and loading code on tiny GR00T N1.7 folders. Nothing is patched.

    groot_folder.py                   writes unittests/published/groot_n1_7/lerobot* and their recorded actions
    groot_folder.py history           records the actions of a tag that sees earlier frames, in history.npz
    groot_folder.py FOLDER OUT.npz    loads a folder strictly, and records its actions

FOLDER is in LeRobot's layout, or in NVIDIA's, which LeRobot takes as `base_model_path`. LeRobot asks the hub for
NVIDIA's base model and tokenizer, so a hub cache is filled with tiny ones. `groot_isaac.py` writes those first.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import types
from pathlib import Path

CACHE = tempfile.TemporaryDirectory()
os.environ["HF_HUB_CACHE"] = CACHE.name

import groot_samples as samples  # noqa: E402
import torch  # noqa: E402
from common import lerobot_features  # noqa: E402
from lerobot.configs import PreTrainedConfig  # noqa: E402
from lerobot.policies.factory import make_pre_post_processors  # noqa: E402
from lerobot.policies.groot.configuration_groot import GrootConfig  # noqa: E402
from lerobot.policies.groot.modeling_groot import GrootPolicy  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

from unittests.named_values import normal, pixels  # noqa: E402

ROOT = samples.PUBLISHED / "groot_n1_7"
BASE, TOKENIZER = "nvidia/GR00T-N1.7-3B", "nvidia/Cosmos-Reason2-2B"
WIDTHS = {"max_state_dim": samples.STATE_WIDTH, "max_action_dim": samples.ACTION_WIDTH}


def cache(repo: str, folder: Path) -> None:
    entry, commit = Path(CACHE.name) / f"models--{repo.replace('/', '--')}", "0" * 40
    shutil.copytree(folder, entry / "snapshots" / commit)
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text(commit)


def features(cameras: list[str], state_width: int, action_width: int) -> dict:
    names = [f"observation.images.{camera}" for camera in cameras]
    return lerobot_features(names, samples.FRAME_SIZE, state_width, action_width)


def act(name: str, policy: GrootPolicy, before, after, frames: int = 1) -> dict:
    config, model = policy.config, policy._groot_model.config
    config.use_bf16 = False
    seen = samples.observation(name, list(config.image_features), config.robot_state_feature.shape[0])
    if frames > 1:
        seen |= {f"images/{key}": pixels(key, frames, *samples.FRAME_SIZE, 3) for key in config.image_features}
    batch = {key: torch.from_numpy(seen[f"images/{key}"]).movedim(-1, -3)[None] / 255 for key in config.image_features}
    batch |= {"observation.state": torch.from_numpy(seen["state"]), "task": samples.PROMPT}
    noise = normal(f"{name} noise", model.action_horizon, model.max_action_dim)
    actions = after(policy.predict_action_chunk(before(batch), noise=torch.from_numpy(noise)[None]))
    return seen | {"noise": noise, "actions": actions[0].numpy()}


def run_lerobot_folder(folder: Path) -> dict:
    policy = GrootPolicy.from_pretrained(folder, strict=True)
    return act("policy", policy, *make_pre_post_processors(PreTrainedConfig.from_pretrained(folder), str(folder)))


def run_nvidia_folder(folder: Path) -> dict[str, dict]:
    """Every tag that LeRobot can serve. It ignores mean-and-deviation scaling, and sines and cosines."""
    model = json.loads((folder / "config.json").read_text())
    cache(TOKENIZER, Path(model["model_name"]))
    modalities = json.loads((folder / "processor_config.json").read_text())["processor_kwargs"]["modality_configs"]
    stored = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    cases = {}
    for tag, statistics in json.loads((folder / "statistics.json").read_text()).items():
        widths = [sum(len(group["mean"]) for group in statistics[kind].values()) for kind in ("state", "action")]
        config = GrootConfig(
            base_model_path=str(folder),
            embodiment_tag=tag,
            action_decode_transform="none",
            max_state_dim=model["max_state_dim"],
            max_action_dim=model["max_action_dim"],
            **features(modalities[tag]["video"]["modality_keys"], *widths),
        )
        policy = GrootPolicy(config)
        for name, parameter in policy._groot_model.named_parameters():
            assert torch.equal(parameter, stored[name].float()), f"{name} was not loaded"
        cases[tag] = act(tag, policy, *make_pre_post_processors(config), len(modalities[tag]["video"]["delta_indices"]))
    return cases


def dataset_figures(name: str, *shape: int) -> dict[str, torch.Tensor]:
    return {key: torch.tensor(values) for key, values in samples.figures(name, *shape).items()}


def variants() -> dict[str, tuple[GrootConfig, dict]]:
    """The three ways in which `lerobot-train` sets a policy up, each with the arguments of its processors."""
    statistics = {"observation.state": dataset_figures("state", 5), "action": dataset_figures("action", 5)}
    arm = {**features(["wrist", "front"], 5, 5), **WIDTHS, "base_model_path": BASE}
    names = {"action": {"names": ["pan", "lift", "gripper", "flex", "roll"]}}
    cameras = {key: {"dtype": "video"} for key in arm["input_features"] if "images" in key}
    dataset = types.SimpleNamespace(features=names | cameras, stats=statistics)
    offsets = statistics | {"action": dataset_figures("offsets", 6, 5)}
    relative = {"use_relative_actions": True, "relative_exclude_joints": ["gripper"]}
    libero = {**features(["image", "image2"], 5, 4), **WIDTHS, "base_model_path": ".", "embodiment_tag": "libero_sim"}
    return {
        "lerobot": (GrootConfig(chunk_size=6, n_action_steps=6, **arm), {"dataset_stats": statistics}),
        "lerobot_relative": (
            GrootConfig(chunk_size=6, n_action_steps=4, num_inference_timesteps=5, **relative, **arm),
            {"dataset_stats": offsets, "dataset_meta": dataset},
        ),
        "lerobot_libero": (GrootConfig(**libero), {}),
    }


def write() -> None:
    cache(BASE, ROOT / "groot")
    cache(TOKENIZER, ROOT / "groot" / "Qwen" / "Qwen3-VL-tiny")
    cases = {}
    for name, (config, arguments) in variants().items():
        folder = ROOT / name
        shutil.rmtree(folder, ignore_errors=True)
        policy = GrootPolicy(config)
        with torch.no_grad():  # as after training, the weights are no longer the base model's
            for parameter in policy._groot_model.action_head.action_decoder.parameters():
                parameter.neg_()
        policy.save_pretrained(folder)
        for processor in make_pre_post_processors(config, **arguments):
            processor.save_pretrained(folder)
        cases[name] = run_lerobot_folder(folder)
        if name != "lerobot":  # all three have the same weights
            (folder / "model.safetensors").unlink()
    samples.record(ROOT / "lerobot.npz", cases)


def write_history() -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(ROOT / "groot"):
        folder = Path(shutil.copytree(ROOT / "groot", Path(scratch) / "groot"))
        values = json.loads((folder / "processor_config.json").read_text())
        values["processor_kwargs"]["modality_configs"]["libero_sim"]["video"]["delta_indices"] = [-15, 0]
        samples.edit_json(folder / "processor_config.json", **values)
        samples.record(ROOT / "history.npz", {"libero_sim": run_nvidia_folder(folder)["libero_sim"]})


if __name__ == "__main__":
    if len(sys.argv) == 1:
        with contextlib.chdir(ROOT / "groot"):
            write()
    elif sys.argv[1:] == ["history"]:
        write_history()
    elif (Path(sys.argv[1]) / "processor_config.json").exists():
        samples.record(Path(sys.argv[2]), run_nvidia_folder(Path(sys.argv[1])))
    else:
        samples.record(Path(sys.argv[2]), {"policy": run_lerobot_folder(Path(sys.argv[1]))})

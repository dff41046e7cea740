"""Has LeRobot's own code write tiny π0.5 and π0 folders, load them again, and act on raw observations.

Run it in both environments: that of setup_env.sh has LeRobot 0.7.1, and that of setup_openpi_env.sh has 0.4.4, which
wrote the published checkpoints. Only the size constants are patched.

Given folders, it checks those exports instead. pi05_exports.py calls it so.
"""

import contextlib
import functools
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pi05_cases as cases
import torch
from common import lerobot_features, shapes
from lerobot import __version__ as version
from lerobot.configs.types import NormalizationMode
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.pi05.configuration_pi05 import PI05Config

from unittests.models.pi05_robots import record, robot_rows
from unittests.paligemma_tokenizer import write_tokenizer

IS_OLD = version.startswith("0.4")
TOKENIZER = "google/paligemma-3b-pt-224"
POLICIES = {"pi05": modeling_pi05.PI05Policy, "pi0": modeling_pi0.PI0Policy}


@contextlib.contextmanager
def sized(sizes: dict, family: str = "pi05") -> Iterator[type]:
    """Gives the policy's class. LeRobot's loss has the eight heads written into it. Sampling takes any number."""
    reference = sys.modules[POLICIES[family].__module__]
    gemma = {name: reference.GemmaConfig(*arguments) for name, arguments in cases.gemma_sizes(sizes).items()}
    classes = ("PaliGemmaForConditionalGenerationWithPiGemma", "PiGemmaForCausalLM")
    if IS_OLD:
        classes = ("PaliGemmaForConditionalGeneration", "GemmaForCausalLM")
    with cases.smaller_backbones(reference, *classes, sizes), patch.object(reference, "get_gemma_config", gemma.get):
        yield POLICIES[family]


def figures(rows: np.ndarray) -> dict[str, torch.Tensor]:
    found = {"mean": rows.mean(0), "std": rows.std(0), "min": rows.min(0), "max": rows.max(0), "count": [len(rows)]}
    found |= {f"q{share:02}": np.quantile(rows, share / 100, axis=0) for share in (1, 10, 50, 90, 99)}
    return {name: torch.tensor(values, dtype=torch.float32) for name, values in found.items()}


def load(folder: Path, sizes: dict) -> Callable[..., np.ndarray]:
    """LeRobot's way from a folder to actions in robot units."""
    with sized(sizes, json.loads((folder / "config.json").read_text())["type"]) as policy_class:
        policy = policy_class.from_pretrained(folder)
    cases.require_all_loaded(policy, folder)
    return acting(policy, folder)


def acting(policy: torch.nn.Module, folder: Path) -> Callable[..., np.ndarray]:
    on_cpu = {"device_processor": {"device": "cpu"}}  # as LeRobot's own scripts pass it
    before, after = make_pre_post_processors(policy.config, pretrained_path=folder, preprocessor_overrides=on_cpu)

    def act(frames: dict, state: np.ndarray, prompt: str, noise: np.ndarray) -> np.ndarray:
        batch = {name: torch.from_numpy(frame).permute(2, 0, 1) / 255 for name, frame in frames.items()}
        batch = before(batch | {"observation.state": torch.from_numpy(state), "task": prompt})
        return after(policy.predict_action_chunk(batch, noise=torch.from_numpy(noise)[None]))[0].numpy()

    return act


def write_fine_tune(family: str, name: str, cameras: dict[str, tuple[int, int]], **settings: object) -> None:
    folder = cases.PUBLISHED / family / name
    shutil.rmtree(folder, ignore_errors=True)
    features = lerobot_features(list(cameras), next(iter(cameras.values())), 8, 7)
    config = POLICIES[family].config_class(image_resolution=(56, 56), empty_cameras=1, **features, **settings)
    with sized(cases.TINY, family) as policy_class:
        policy = policy_class(config)
    cases.randomise_in_bfloat16(policy)
    states = robot_rows("state", 8)
    statistics = {"observation.state": figures(states), "action": figures(robot_rows("action", 7))}
    policy.save_pretrained(folder)
    for pipeline in make_pre_post_processors(config, dataset_stats=statistics):
        pipeline.save_pretrained(folder)
    act = load(folder, cases.TINY)
    record(folder.with_suffix(".json"), cameras, states, act, (config.chunk_size, config.max_action_dim))


def write_base() -> None:
    """The small files of `lerobot/pi05_base`, which has no statistics. Its weights are those of an openpi folder."""
    folder = cases.PUBLISHED / "pi05" / "lerobot_base"
    folder.mkdir(parents=True, exist_ok=True)
    cameras = [f"observation.images.{name}_0_rgb" for name in ("base", "left_wrist", "right_wrist")]
    for pipeline in make_pre_post_processors(PI05Config(device="cpu")):
        pipeline.save_pretrained(folder)
    PI05Config(**lerobot_features(cameras, (224, 224), 32, 32)).save_pretrained(folder)


def write_published_shapes() -> None:
    """What `PI05Policy` asks for at the published size."""
    features = lerobot_features(["observation.images.base"], (224, 224), 8, 7)
    with torch.device("meta"), patch.object(torch.nn.Module, "to", lambda self, *_, **__: self):
        wanted = shapes(modeling_pi05.PI05Policy(PI05Config(**features)))
    lines = ",\n".join(f"{json.dumps(name)}: {shape}" for name, shape in wanted.items())
    (cases.PUBLISHED / "pi05" / "lerobot_shapes.json").write_text(f"{{\n{lines}\n}}\n")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_tokenizer(Path(TOKENIZER), cases.TINY["vocab_size"])  # a local folder is preferred to the hub
        if IS_OLD:  # set up as lerobot/pi05_libero_finetuned is, but with frames that need a border
            modes = dict.fromkeys(["STATE", "ACTION"], NormalizationMode.MEAN_STD)
            modes["VISUAL"] = NormalizationMode.IDENTITY
            settings = {"chunk_size": 12, "n_action_steps": 10, "normalization_mapping": modes}
            # We keep a resized frame to 1/256 of a grey level, which this random π0 magnifies. Halving needs no more.
            for family, size in (("pi05", (60, 80)), ("pi0", (84, 112))):
                cameras = dict.fromkeys(["observation.images.image", "observation.images.image2"], size)
                write_fine_tune(family, "lerobot_0_4", cameras, **settings)
            write_base()
            return
        for family in POLICIES:
            write_fine_tune(
                family,
                "lerobot",
                {"observation.images.top": (48, 64), "observation.images.hand": (90, 70)},
                chunk_size=6,
                n_action_steps=4,
                num_inference_steps=5,
                use_relative_actions=True,
                action_feature_names=[*(f"joint_{index}.pos" for index in range(6)), "Gripper.pos"],
            )
        write_published_shapes()


if __name__ == "__main__":
    for export in map(Path, sys.argv[1:]):
        cases.check_export(export, functools.partial(load, export))
    if len(sys.argv) == 1:
        main()

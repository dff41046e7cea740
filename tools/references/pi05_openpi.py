"""Has openpi's own code write tiny π0.5 and π0 folders, load them with `create_trained_policy`, and act on raw inputs.

It runs in the environment of setup_openpi_env.sh. The size constants are patched, the loader's cast to bfloat16 is
turned off, and the dataset module of a LeRobot that PyPI lacks, which serving imports and never uses, is left empty.

Given folders, it checks those exports instead. pi05_exports.py calls it so.
"""

import contextlib
import dataclasses
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest.mock import MagicMock, patch

import numpy as np
import pi05_cases as cases
import safetensors.torch
from sentencepiece import sentencepiece_model_pb2

from unittests.models.pi05_robots import record, robot_rows
from unittests.paligemma_tokenizer import write_tokenizer

for module in ("lerobot", "lerobot.common", "lerobot.common.datasets", "lerobot.common.datasets.lerobot_dataset"):
    sys.modules[module] = MagicMock()

from openpi.models import gemma  # noqa: E402
from openpi.models_pytorch import gemma_pytorch, pi0_pytorch  # noqa: E402
from openpi.policies.policy_config import create_trained_policy  # noqa: E402
from openpi.shared import normalize  # noqa: E402
from openpi.training.config import AssetsConfig, TrainConfig, get_config  # noqa: E402


def libero_message(frames: list[np.ndarray], state: np.ndarray) -> dict:
    return {"observation/image": frames[0], "observation/wrist_image": frames[1], "observation/state": state}


def droid_message(frames: list[np.ndarray], state: np.ndarray) -> dict:
    images = {"observation/exterior_image_1_left": frames[0], "observation/wrist_image_left": frames[1]}
    return images | {"observation/joint_position": state[:7], "observation/gripper_position": state[7:]}


def aloha_message(frames: list[np.ndarray], state: np.ndarray) -> dict:
    cameras = zip(ROBOTS["aloha"].cameras, frames, strict=False)
    return {"images": {name: frame.transpose(2, 0, 1) for name, frame in cameras}, "state": state}


@dataclasses.dataclass(frozen=True)
class Robot:
    asset: str
    cameras: tuple[str, ...]
    state_dim: int
    action_dim: int
    message: Callable[[list[np.ndarray], np.ndarray], dict]  # what its client sends
    stored_dim: int = 0  # the statistics that came with the base model are padded with zeros


ROBOTS = {
    "libero": Robot("physical-intelligence/libero", ("image", "wrist_image"), 8, 7, libero_message),
    "droid": Robot("droid", ("exterior_image_1_left", "wrist_image_left"), 8, 8, droid_message, 32),
    "aloha": Robot("trossen", ("cam_high", "cam_left_wrist", "cam_right_wrist"), 14, 14, aloha_message, 32),
}


@contextlib.contextmanager
def sized(sizes: dict) -> Iterator[None]:
    variants = {name: gemma.Config(*arguments) for name, arguments in cases.gemma_sizes(sizes).items()}
    with (
        cases.smaller_backbones(gemma_pytorch, "PaliGemmaForConditionalGeneration", "GemmaForCausalLM", sizes),
        patch.object(gemma, "get_config", variants.get),
        patch.object(gemma_pytorch.PaliGemmaWithExpertModel, "to_bfloat16_for_selected_params"),
    ):
        yield


def config_of(name: str) -> TrainConfig:
    config = get_config(name)
    return dataclasses.replace(config, model=dataclasses.replace(config.model, pytorch_compile_mode=None))


def install_tokenizer(home: Path, rows: int) -> None:
    """Puts the tests' tokenizer, as a SentencePiece model, where openpi caches PaliGemma's."""
    vocabulary = json.loads((write_tokenizer(home, rows) / "tokenizer.json").read_text())["model"]["vocab"]
    model = sentencepiece_model_pb2.ModelProto()
    trainer, normalizer, kinds = model.trainer_spec, model.normalizer_spec, model.SentencePiece
    trainer.model_type, trainer.byte_fallback, trainer.bos_piece = trainer.BPE, True, "<bos>"
    normalizer.add_dummy_prefix = normalizer.remove_extra_whitespaces = False
    for piece, index in vocabulary.items():
        kind = {"<unk>": kinds.UNKNOWN, "<bos>": kinds.CONTROL}.get(piece, kinds.NORMAL)
        model.pieces.add(piece=piece, score=-index, type=kinds.BYTE if piece.startswith("<0x") else kind)
    (home / "big_vision").mkdir()
    (home / "big_vision" / "paligemma_tokenizer.model").write_bytes(model.SerializeToString())
    os.environ["OPENPI_DATA_HOME"] = str(home)


def load(folder: Path, config: TrainConfig, sizes: dict) -> Callable[..., np.ndarray]:
    """openpi's way from a folder to actions in robot units, under its named config."""
    with sized(sizes):
        policy = create_trained_policy(config, folder, pytorch_device="cpu")
    cases.require_all_loaded(policy._model, folder)

    def act(frames: dict, state: np.ndarray, prompt: str, noise: np.ndarray) -> np.ndarray:
        message = ROBOTS[config.name.split("_")[1]].message(list(frames.values()), state)
        return policy.infer(message | {"prompt": prompt}, noise=noise)["actions"]

    return act


def statistics(rows: np.ndarray, stored_dim: int) -> normalize.NormStats:
    running = normalize.RunningStats()
    running.update(np.pad(rows.astype(np.float64), ((0, 0), (0, max(0, stored_dim - rows.shape[1])))))
    return running.get_statistics()


def write_folder(family: str) -> None:
    """One folder with every robot's statistics, as the base model has. The tests take them apart."""
    folder = cases.PUBLISHED / family / "openpi"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with sized(cases.TINY):
        model = pi0_pytorch.PI0Pytorch(config_of(f"{family}_libero").model)
    cases.randomise_in_bfloat16(model)
    safetensors.torch.save_model(model, folder / "model.safetensors")  # as its trainer and its converter do
    for kind, robot in ROBOTS.items():
        name = f"{family}_{kind}"
        states, actions = robot_rows("state", robot.state_dim), robot_rows("action", robot.action_dim)
        figures = {"state": statistics(states, robot.stored_dim), "actions": statistics(actions, robot.stored_dim)}
        normalize.save(folder / "assets" / robot.asset, figures)
        if kind == "aloha":
            states[:, [6, 13]] = [0.3, 0.8]  # a gripper's opening lies between 0 and 1
        cameras = dict(zip(robot.cameras, [(256, 256), (270, 480), (100, 80)], strict=False))
        noise_shape = (get_config(name).model.action_horizon, 32)
        act = load(folder, config_of(name), cases.TINY)
        record(folder.with_name(f"openpi_{name}.json"), cameras, states, act, noise_shape)


def check_export(folder: Path, home: Path) -> None:
    """The folder has the name of openpi's config, and only the asset id is changed in that."""
    (asset,) = (folder / "assets").iterdir()

    def load_export(sizes: dict) -> Callable[..., np.ndarray]:
        install_tokenizer(home, sizes["vocab_size"])
        config = config_of(folder.name)
        data = dataclasses.replace(config.data, assets=AssetsConfig(asset_id=asset.name))
        return load(folder, dataclasses.replace(config, data=data), sizes)

    cases.check_export(folder, load_export)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for export in map(Path, sys.argv[1:]):
            check_export(export, Path(scratch) / export.name)
        if len(sys.argv) == 1:
            install_tokenizer(Path(scratch), cases.TINY["vocab_size"])
            write_folder("pi05")
            write_folder("pi0")

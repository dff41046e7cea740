"""Trains a small policy on sound data and on three spoilt copies, and prints what the open-loop report says of each.

    python tools/benchmarks/planted_faults.py FOLDER

An arm of two joints moves to a goal that jumps now and then. Each camera shows one joint's goal.
"""

import json
import sys
from pathlib import Path

import numpy as np

from paddle_embodied import load_config, train
from paddle_embodied.cli import main
from paddle_embodied.data.writer import DatasetWriter

QUICKSTART = Path(__file__).resolve().parents[2] / "examples/quickstart.yaml"
SIDE, STEPS, GOALS = 24, 60, 4


def frames_of(goal: np.ndarray) -> np.ndarray:
    bar = np.exp(-(((np.linspace(-1.2, 1.2, SIDE) - goal[:, None]) / 0.4) ** 2))
    return np.broadcast_to(255 * bar[:, None, :, None], (len(goal), SIDE, SIDE, 3)).astype(np.uint8)


def write_data(path: Path, fault: str, episodes: int, seed: int) -> Path:
    rng = np.random.default_rng(seed)
    with DatasetWriter(path, 10, "arm") as writer:
        for _ in range(episodes):
            goals, unrelated = rng.uniform(-1, 1, (2, GOALS, 2)).repeat(STEPS // GOALS, axis=1)
            path_taken = [rng.uniform(-1, 1, 2)]
            for goal in goals:
                path_taken.append(path_taken[-1] + 0.2 * (goal - path_taken[-1]))
            states, actions = np.array(path_taken[:-1]), np.array(path_taken[1:])
            if fault == "copies_state":  # the operator's leader arm hardly leads
                states = actions = states[:1] + 0.05 * (states - states[:1])
            wrist = (unrelated if fault == "ignored_camera" else goals)[:, 1]
            columns = {"observation.state": states, "action": states if fault == "late" else actions}
            writer.add_episode("reach", columns, {"top": frames_of(goals[:, 0]), "wrist": frames_of(wrist)})
    return path


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    sound = write_data(folder / "unseen", "none", 5, seed=1)
    for fault in ("none", "ignored_camera", "copies_state", "late"):
        flags = {"dataset_path": write_data(folder / f"{fault}_data", fault, 100, seed=0), "output_dir": folder / fault}
        short = {"train_iters": 600, "validation_episodes": 0, "num_workers": 0, "sharding_stage": 0}
        run = train(load_config(QUICKSTART, f"model.vision.image_size={SIDE}", **flags, **short)).folder
        main(["eval", run, "--benchmark", "open-loop", "--dataset-path", sound, "--output-dir", run / "report"])
        (result,) = json.loads((run / "report/open_loop.json").read_text())["datasets"].values()
        print(f"| {fault} | {' '.join(result['findings']) or 'Nothing'} |", flush=True)

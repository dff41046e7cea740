"""Trains LeRobot's Diffusion Policy and ours on PushT for the same time, and scores both in the same episodes.

    python tools/benchmarks/pusht.py pusht_cchi_v7_replay.zarr [--minutes 20] [--episodes 500]

Both train at once, on one thread each, for the same CPU time. They have one size and one recipe, and see the
agent and the T's corners. LeRobot draws its batches from memory, which spares it its loader. `eval` then runs both.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from families import ALLOCATOR, TOOLS, row

from paddle_embodied import open_dataset
from paddle_embodied.data.writer import DatasetWriter

RECIPE = {"widths": [64, 128, 256], "horizon": 16, "run": 8, "steps": 10, "batch": 64, "rate": 1e-3}
ONE_THREAD = os.environ | ALLOCATOR | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def write_keypoints(source: str, folder: Path) -> None:
    """The demonstrations with the simulator's corners in place of the T's pose: as a dataset, and as arrays."""
    from gym_pusht.envs import PushTEnv

    (world := PushTEnv()).reset(seed=0)
    corners = np.array([complex(*point) for shape in world._block_shapes for point in shape.get_vertices()])
    dataset, states, actions = open_dataset(source, cameras=[]), [], []
    with DatasetWriter(folder / "dataset", 10, "pusht") as writer:
        for episode in map(dataset.episode, dataset.episode_ids):
            x, y, angle = episode.states[:, 2:, None].transpose(1, 0, 2)
            placed = (x + 1j * y + corners * np.exp(1j * angle)).astype(np.complex64).view(np.float32)
            states.append(np.concatenate([episode.states[:, :2], placed], axis=1))
            actions.append(episode.actions)
            writer.add_episode("push the T", {"observation.state": states[-1], "action": actions[-1]}, {})
    lengths = list(map(len, states))
    np.savez(folder / "arrays.npz", states=np.concatenate(states), actions=np.concatenate(actions), lengths=lengths)


def at_once(commands: list[list]) -> None:
    processes = [subprocess.Popen(list(map(str, command)), env=ONE_THREAD, stdout=sys.stderr) for command in commands]
    if sum(abs(process.wait()) for process in processes):
        sys.exit("A side failed. Its error is above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("demonstrations", help="Diffusion Policy's replay buffer.")
    parser.add_argument("--minutes", type=float, default=20, help="Of training, from the first step on.")
    parser.add_argument("--episodes", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="Of training.")
    parser.add_argument("--output-dir", type=Path, default=Path("outputs/pusht_against_lerobot"))
    arguments = parser.parse_args()
    folder = arguments.output_dir.resolve()
    if folder.exists():
        parser.error(f"{folder} exists. Remove it, or give another --output-dir")
    write_keypoints(arguments.demonstrations, folder)
    theirs = subprocess.check_output(["bash", TOOLS / "references" / "setup_env.sh"], text=True).strip()
    sides, script = {"ours": sys.executable, "lerobot": theirs}, TOOLS / "benchmarks" / "sides" / "pusht.py"
    job = json.dumps(RECIPE | {"seconds": 60 * arguments.minutes, "seed": arguments.seed})
    at_once([[python, script, side, folder, job] for side, python in sides.items()])
    scoring = [
        sys.executable,
        "-m",
        "paddle_embodied",
        "eval",
        "--benchmark",
        "pusht",
        "--episodes",
        arguments.episodes,
    ]
    at_once([[*scoring, folder / side, "--output-dir", folder / f"{side}_eval"] for side in sides])
    print(row("Side", "Steps", "Successes", "Mean score"), "|---|---|---|---|", sep="\n")
    for side in sides:
        episodes = list(map(json.loads, (folder / f"{side}_eval" / "results.jsonl").read_text().splitlines()))
        successes = f"{sum(item['success'] for item in episodes)} of {len(episodes)}"
        score = np.mean([item["score"] for item in episodes])
        print(row(side, (folder / f"{side}_steps.txt").read_text(), successes, f"{score:.3f}"))


if __name__ == "__main__":
    main()

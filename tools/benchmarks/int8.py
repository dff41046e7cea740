"""Compares a policy that is served with `--dtype int8` with the same one in float32.

python tools/benchmarks/int8.py NAME_bench ...        random weights, and random images
python tools/benchmarks/int8.py RUN --dataset PATH    a trained policy, and frames from across a dataset
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from paddle_embodied import load_config, load_policy, open_dataset, train
from paddle_embodied.cli.console import import_paddle


def observations(policy: Any, dataset_path: str | None) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    (robot,) = policy.metadata["robots"].values()
    if dataset_path is None:
        for _ in range(4):
            images = {name: rng.integers(0, 256, (*size, 3), np.uint8) for name, size in robot["cameras"].items()}
            yield {"images": images, "state": rng.normal(0, 0.3, robot["state_dim"]), "prompt": "fold the towel"}
        return
    dataset = open_dataset(dataset_path)
    for number in rng.choice(dataset.episode_ids, 100).tolist():
        episode = dataset.episode(number)
        step = int(rng.integers(len(episode)))
        images = {name: episode.frames(name, [step])[0] for name in robot["cameras"]}
        yield {"images": images, "state": episode.states[step], "prompt": episode.instruction}


def compare(name: str, run: Any, dataset_path: str | None) -> None:
    policies = {dtype: load_policy(run, dtype=dtype) for dtype in ("float32", "int8")}
    seconds, actions = ({dtype: [] for dtype in policies} for _ in range(2))
    for observation in observations(policies["float32"], dataset_path):
        for dtype, policy in policies.items():
            started = time.perf_counter()
            actions[dtype].append(policy.infer(observation)["actions"])
            seconds[dtype].append(time.perf_counter() - started)
    wide, narrow = (statistics.median(times[1:]) for times in seconds.values())
    sizes = [sum(item.size * item.element_size() for item in each.policy.parameters()) for each in policies.values()]
    change = np.abs(np.subtract(*actions.values())) / np.std(actions["float32"])
    print(f"| `{name}` | {wide / narrow:.2f} | {sizes[1] / sizes[0]:.0%} | {change.mean():.2%}, {change.max():.1%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="NAME_OR_RUN")
    parser.add_argument("--dataset")
    arguments = parser.parse_args()
    import_paddle()
    from paddle_embodied.ops.cpu.machine import tune_allocator

    tune_allocator()
    print(
        "| Policy | Speed, against float32 | Bytes of weights | Change in actions: mean, largest |\n|---|---|---|---|"
    )
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            flags = {"dataset_format": "dummy", "train_iters": 1, "visualdl": False, "output_dir": f"{folder}/run"}
            run = train(load_config(name, **flags)).folder if name.endswith("_bench") else name
            compare(name, run, arguments.dataset)

"""Trains a model of its published size for two steps on one process, and reports time and peak memory. Linux only.

Weights are random and the data is dummy, so nothing is downloaded or saved.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GIB = 2**30
NEEDED_GIB, RESERVE_GIB = 18, 1
CASES = {
    "xvla": ["--dtype", "float32", "model.action_mode=auto"],  # all trained
    "pi05": ["--dtype", "bfloat16", "--use-lora"],  # adapters on frozen weights
}


def available_gib() -> float:
    lines = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(lines["MemAvailable"].split()[0]) * 1024 / GIB


def command(name: str, cameras: int, folder: Path) -> list[str]:
    flags = "--dataset-format dummy --train-iters 2 --per-device-batch-size 1 --lr-warmup-iters 0 --save-interval 0"
    settings = f"model.tokenizer=builtin data.dummy.cameras={cameras} data.dummy.image_size=[224,224]"
    train = [sys.executable, "-m", "paddle_embodied", "train", "--model-name", name, "--output-dir", str(folder)]
    return [*train, *flags.split(), "--num-workers", "0", *CASES[name], *settings.split()]


def measure(name: str, cameras: int, folder: Path) -> dict[str, object]:
    started = time.perf_counter()
    process = subprocess.Popen(command(name, cameras, folder), stdout=sys.stderr)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if available_gib() < RESERVE_GIB:  # or the kernel would pick a process to kill, and perhaps another
            process.kill()
            sys.exit(f"Stopped {name}: less than {RESERVE_GIB} GiB of memory was left.")
        time.sleep(0.05)
    _, status, usage = ended
    if status:
        sys.exit(f"Training {name} failed.")
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    if rows[-1]["skipped_steps"]:
        sys.exit(f"{name} skipped an update, so these are not real steps.")
    return {
        "model": name,
        "cameras": cameras,
        "cpu_s": round(usage.ru_utime + usage.ru_stime, 1),
        "wall_s": round(time.perf_counter() - started, 1),
        "step_wall_s": [round(1 / row["samples_per_s"], 1) for row in rows],
        "peak_gib": round(usage.ru_maxrss * 1024 / GIB, 2),
        "loss": [round(row["loss"], 4) for row in rows],
        "grad_norm": [round(row["grad_norm"], 4) for row in rows],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CASES)
    parser.add_argument("--cameras", type=int, default=2, help="views of 224 x 224 pixels")
    arguments = parser.parse_args()
    if (available := available_gib()) < NEEDED_GIB:
        sys.exit(f"This needs {NEEDED_GIB} GiB of available memory, and there are {available:.1f}.")
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(arguments.model, arguments.cameras, Path(folder) / "run")))


if __name__ == "__main__":
    main()

"""Measures packing: the whole command at two sizes, then the fill and time of four distributions of lengths."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from paddle_embodied.packing.bins import lower_bound, pack_lengths  # noqa: E402
from unittests.packing.cases import DISTRIBUTIONS, sample, write_image, write_model  # noqa: E402

LIMIT = 20480


def measure_lengths() -> None:
    for name, draw in DISTRIBUTIONS.items():
        few, many = (draw(np.random.default_rng(0), count) for count in (50_000, 1_000_000))
        fills = [lower_bound(few, LIMIT) / len(pack_lengths(few, LIMIT, method=method)) for method in ("ffd", "best")]
        started = time.process_time()
        pack_lengths(many, LIMIT)
        seconds = time.process_time() - started
        print(f"{name}: ffd {fills[0]:.2%} and best {fills[1]:.2%} of the bound; a million take {seconds:.1f} CPU s")


def measure_command(folder: Path, rows: int) -> None:
    """One process, so its peak is the whole command's. Each row has one of 20 images and a short exchange."""
    rng = np.random.default_rng(0)
    images = [write_image(folder / f"{n}.jpg", *rng.integers(200, 1600, 2).tolist()) for n in range(20)]
    with (folder / "rows.jsonl").open("w") as file:
        for number in range(rows):
            row = sample("<image>\nRead the page.", f"Page {number}" + " and so on" * (number % 9))
            file.write(json.dumps(row | {"image_path": [images[number % len(images)]]}) + "\n")
    (folder / "list.txt").write_text("rows.jsonl")
    flags = ["--model-path", write_model(folder / "model", "hunyuan_vl"), "--input-list", "list.txt"]
    flags += ["--output", "packs.jsonl", "--count-output-dir", f"counts_{rows}", "--num-processes", "1"]
    command = [sys.executable, "-m", "paddle_embodied", "pack", *flags]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    print(f"{rows:,} rows: {usage.ru_utime + usage.ru_stime:.1f} CPU s, at most {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="The larger size. The smaller is a tenth.")
    most = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:  # first, since a child's peak starts from its parent's
        for size in (most // 10, most):
            measure_command(Path(scratch), size)
    measure_lengths()

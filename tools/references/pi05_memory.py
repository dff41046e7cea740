"""Records what LeRobot's π0.5 with memory does at each step of an episode. It keeps its own queue of observations.

pi05_memory.py                   writes unittests/references/pi05_memory.npz
pi05_memory.py FOLDER OUT.npy    does the same for one of our exports
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pi05_cases
import torch
from pi05_folder import load
from safetensors.torch import load_file, save_file

from unittests.models import pi05_memory_cases as cases


def add_tensors(file: Path, arrays: dict) -> None:
    save_file(load_file(file) | {name: torch.from_numpy(array) for name, array in arrays.items()}, file)


def play(folder: Path) -> np.ndarray:
    act = load(folder, pi05_cases.TINY)
    return np.stack([act(*step) for step in cases.episode()])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        np.save(sys.argv[2], play(Path(sys.argv[1])))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            played = {case: play(cases.write_folder(case, Path(scratch) / case, add_tensors)) for case in cases.CASES}
        np.savez_compressed(cases.SOURCE.parents[2] / "references" / "pi05_memory.npz", **played)

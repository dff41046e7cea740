"""Trains SmolVLA for a step on the real SmolVLM2-256M, exports it to ONNX, and compares the two on real frames.

It downloads 1 GB.
"""

import tempfile
from pathlib import Path

import numpy as np

from paddle_embodied import export, load_config, load_policy, open_dataset, train

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
DEMOS = Path(__file__).resolve().parents[2] / "examples/metaworld/demos"
TOLERANCES = {"float32": 1e-3, "float16": 3e-2}


def actions_of(source: Path) -> np.ndarray:
    policy, dataset, chunks = load_policy(source), open_dataset(DEMOS), []
    for episode in map(dataset.episode, dataset.episode_ids[::150]):
        images = {camera: episode.frames(camera, [0])[0] for camera in dataset.cameras}
        seen = {"images": images, "state": episode.states[0], "prompt": episode.instruction}
        chunks.append(
            policy.infer(seen | ({"previous_actions": chunks[-1][9:], "delay": 3} if chunks else {}))["actions"]
        )
    return np.stack(chunks)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        flags = {
            "pretrained_checkpoint": MODEL,
            "dataset_path": DEMOS,
            "output_dir": f"{scratch}/run",
            "visualdl": False,
        }
        step = {"train_iters": 1, "per_device_batch_size": 1, "lr_warmup_iters": 0, "num_workers": 0}
        run = train(load_config("smolvla", f"model.tokenizer={MODEL}", **flags, **step)).folder
        wanted = actions_of(run)
        for dtype, tolerance in TOLERANCES.items():
            error = np.abs(actions_of(export(run, f"{scratch}/{dtype}", "onnx", dtype=dtype)) - wanted).max()
            print(f"{dtype}: actions up to {np.abs(wanted).max():.1f} differ by {error:.1e}.")
            assert error <= tolerance

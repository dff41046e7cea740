"""Launched on several ranks: trains each run that FOLDER/runs.json lists, one after another."""

import functools
import json
import sys
from pathlib import Path

import numpy as np

from paddle_embodied import load_config, train
from paddle_embodied.checkpoint.reading import Checkpoint, list_checkpoints
from unittests.launching import report_cases, run_cases


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def curves(folder):
    return [[row["loss"], row["grad_norm"]] for row in metrics(folder)]


def saved_steps(folder):
    return [Checkpoint(path).step for path in list_checkpoints(folder)]


def last_weights(folder, averaged=False):
    checkpoint = Checkpoint(list_checkpoints(folder)[-1], averaged)
    return {name: np.asarray(checkpoint.read(name), np.float32) for name in checkpoint.shapes}


def run(source, dotlist, flags):
    return train(load_config(source, *dotlist, **flags)).step


def launch_runs(ranks, folder, runs):
    """`runs` is a list of (model name, dotlist, flags)."""
    folder.mkdir(exist_ok=True)
    (folder / "runs.json").write_text(json.dumps(runs, default=str))
    run_cases(__file__, ranks, folder)


if __name__ == "__main__":
    listed = json.loads((Path(sys.argv[1]) / "runs.json").read_text())
    report_cases({str(index): functools.partial(run, *item) for index, item in enumerate(listed)})

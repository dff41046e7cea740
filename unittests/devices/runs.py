"""Short runs that start from weights made on a CPU, since each kind of device draws its own random numbers."""

import contextlib
import json
from unittest.mock import patch

from paddle_embodied import load_config, train
from paddle_embodied.checkpoint.saving import Saver
from paddle_embodied.training.trainer import Trainer
from unittests.devices.harness import DEVICE, STEPS, counted
from unittests.training.runs import curves

FLAGS = {"dataset_format": "dummy", "global_batch_size": 3, "lr_warmup_iters": 0, "num_workers": 0, "visualdl": False}


def make_start(name, folder):
    """One step, so that no layer is still at zero."""
    train(load_config(name, **FLAGS, device="cpu", train_iters=1, output_dir=folder))


def config_from(start, folder, *dotlist, new_episodes=False, **flags):
    common = {"device": DEVICE, "train_iters": STEPS, "save_interval": 0, "pretrained_checkpoint": str(start)}
    common |= {"dtype": "float32"}
    dotlist += ("data.dummy.episode_frames=[31,40]",) * new_episodes  # the start's own cannot be held out
    return load_config(start.name, *dotlist, **FLAGS | common | {"output_dir": folder} | flags)


@contextlib.contextmanager
def watching(owner, method, counter):
    """Yields a list with the counter's rise during each call of the method."""
    rises, original = [], getattr(owner, method)

    def watched(*args, **kwargs):
        before = counted(counter)
        result = original(*args, **kwargs)
        rises.append(counted(counter) - before)
        return result

    with patch.object(owner, method, watched):
        yield rises


def action_errors(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row["val_action_error"] for row in rows if "val_action_error" in row]


def watched_run(config):
    """Trains, and reports the curves and the downloads."""
    overlaps = counted("overlaps")
    with (
        watching(Trainer, "_add_micro_batch", "downloads") as in_passes,
        watching(Trainer, "train_step", "downloads") as in_updates,
        watching(Trainer, "_timed_step", "downloads") as in_steps,
        watching(Trainer, "validate", "downloads") as in_validations,
        watching(Saver, "save", "downloaded_bytes") as saved,
    ):
        outcome = train(config)
    newest = outcome.folder / "checkpoints" / f"step_{outcome.step}"
    return {
        "curves": curves(outcome.folder),
        "action_errors": action_errors(outcome.folder),
        "overlaps": counted("overlaps") - overlaps,
        "in_passes": in_passes,
        "in_updates": in_updates,
        "in_steps": in_steps,
        "in_validations": in_validations,
        "downloaded_by_save": saved[-1] if saved else 0,
        "written_by_save": sum(path.stat().st_size for path in newest.glob("shard-*")),
    }

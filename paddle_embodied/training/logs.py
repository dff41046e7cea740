"""Where a run's metrics go: metrics.jsonl, the console, and the dashboards."""

import contextlib
import importlib
import json
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from paddle_embodied.core.config import RunConfig
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.files import replacing
from paddle_embodied.core.metrics import read_metrics
from paddle_embodied.training import transcript

Row = Mapping[str, float]
_PLAIN_INTERVAL = 10.0  # seconds between progress lines where no terminal can redraw a bar
_CLOSE_TIMEOUT = 30.0


class Log(Protocol):
    def write(self, row: Row) -> None: ...

    def close(self) -> None: ...


class MetricsFile:
    """Each step appears once: rows past the checkpoint that a run resumes from are dropped."""

    def __init__(self, path: Path, resumed_at: int) -> None:
        self.path, rows = path, read_metrics(path.parent, resumed_at)
        with self._explained(), replacing(path) as temporary:
            temporary.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        self.file = path.open("ab", buffering=0)  # with a buffer, a failed write would fail again in `close`

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Could not write {self.path}: {error.strerror}. Earlier checkpoints are intact. Make room, then "
                "continue with --resume."
            ) from None

    def write(self, row: Row) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in row.items()}
        unwritten = f"{json.dumps(finite)}\n".encode()
        with self._explained():
            while unwritten:
                unwritten = unwritten[self.file.write(unwritten) :]

    def close(self) -> None:
        self.file.close()


class Progress:
    """A bar on a terminal; elsewhere, such as under the launcher, the same text as a line now and then."""

    def __init__(self, first: int, total: int, folder: Path) -> None:
        self.first, self.total, self.folder = first, total, folder
        self.started, self.shown, self.noted = time.monotonic(), -math.inf, -math.inf
        self.redraws = sys.stderr.isatty() or os.environ.get("PADDLE_EMBODIED_TERMINAL") == "1"
        self.held_out = ""

    def write(self, row: Row) -> None:
        now, step = time.monotonic(), int(row["step"])
        if "val_loss" in row:
            self.held_out = f", val_loss {row['val_loss']:.4f}"
        if "val_action_error" in row:
            self.held_out += f", action error {row['val_action_error']:.4g}"
        if "val_hold_still_error" in row:
            self.held_out += f" (holding still {row['val_hold_still_error']:.4g})"
        if now - self.shown >= (0.2 if self.redraws else _PLAIN_INTERVAL) or step == self.total:
            skipped = f", {row['skipped_steps']:,.0f} skipped" if row.get("skipped_steps") else ""
            self.shown, metrics = now, f"loss {row['loss']:.4f}{skipped}{self.held_out}, {_speed(row['samples_per_s'])}"
            bar = "{percentage:3.0f}%|{bar:20}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left]{postfix}"
            text = tqdm.format_meter(
                step, self.total, now - self.started, bar_format=bar, postfix=metrics, initial=self.first
            )
            print(
                f"\r{text}\x1b[K" if self.redraws else text,
                end="" if self.redraws else "\n",
                file=sys.stderr,
                flush=True,
            )
            if now - self.noted >= _PLAIN_INTERVAL or step == self.total:
                self.noted = now
                transcript.note(self.folder, text)

    def close(self) -> None:
        if self.redraws:
            print(file=sys.stderr)


def _speed(samples_per_s: float) -> str:
    return f"{samples_per_s:.1f} samples/s" if samples_per_s >= 1 else f"{1 / samples_per_s:.1f} s a sample"


class Scalars:
    """VisualDL's writer and tensorboardX's have the same methods."""

    def __init__(self, writer: Any) -> None:
        self.writer = writer

    def write(self, row: Row) -> None:
        for key, value in row.items():
            if key != "step" and math.isfinite(value):
                self.writer.add_scalar(key, value, int(row["step"]))

    def close(self) -> None:
        # On a full disk the writer's own thread can die, and closing would then wait for it for ever.
        closing = threading.Thread(target=self._close, daemon=True)
        closing.start()
        closing.join(_CLOSE_TIMEOUT)

    def _close(self) -> None:
        try:
            self.writer.close()
        except OSError as error:
            logging.getLogger(__name__).warning(f"The last points of a dashboard's log were lost: {error.strerror}.")


class WeightsAndBiases:
    def __init__(self, config: RunConfig, folder: Path) -> None:
        wandb, where = _extra("wandb", "wandb"), {"dir": str(folder), "name": folder.name}
        where |= {"project": config.training.wandb_project, "mode": config.training.wandb_mode}
        try:
            self.run = wandb.init(**where, config=config.to_dict(), settings=wandb.Settings(quiet=True))
        except wandb.Error as error:
            mend = "Check `wandb login` and --wandb-project, or use --wandb-mode offline."
            raise UserError(f"Weights & Biases did not start: {str(error).rstrip('.')}. {mend}") from None

    def write(self, row: Row) -> None:
        self.run.log(dict(row), step=int(row["step"]))

    def close(self) -> None:
        self.run.finish()


def _extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"That log needs {module}: pip install 'paddle-embodied[{extra}]'.") from None


def open_logs(config: RunConfig, folder: Path, resumed_at: int) -> list[Log]:
    training = config.training
    logs: list[Log] = []
    if training.tensorboard_dir:
        logs.append(Scalars(_extra("tensorboardX", "tensorboard").SummaryWriter(training.tensorboard_dir)))
    if training.wandb_mode != "disabled":
        logs.append(WeightsAndBiases(config, folder))
    if training.visualdl:
        from visualdl import LogWriter

        logs.append(Scalars(LogWriter(str(folder / "visualdl"))))
    return [
        MetricsFile(folder / "metrics.jsonl", resumed_at),
        Progress(resumed_at, training.train_iters, folder),
        *logs,
    ]

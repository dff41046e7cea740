"""An evaluation's folder: what was asked for, and a row for each finished episode."""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.files import as_json, check_version, digest, read_json, replacing, short_name, write_json
from paddle_embodied.evaluation.rollout import Protocol, episode_seed

FORMAT_VERSION = 1
RECORD = "evaluation.json"
Row = dict[str, Any]
_OF_THE_POLICY = ("format_version", "policy", "served")


def _read_rows(path: Path) -> list[Row]:
    """A last line that a kill cut short is left out."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if line.strip()]


class Evaluation:
    """A folder that `eval` has written."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.rows = folder, _read_rows(folder / "results.jsonl")
        self.settings = {"rule_version": 1, "delay_steps": 0, "chunking": "blocking", **read_json(folder / RECORD)}
        check_version(self.settings.get("format_version"), FORMAT_VERSION, folder / RECORD)
        self.served = self.settings.get("served") or {}

    def describe_protocol(self) -> str:
        """Two evaluations have the same scenes and rules if this is the same."""
        usual = as_json(dataclasses.asdict(Protocol(self.settings["benchmark"]))) | {"rule_version": 1}
        chosen = {key: value for key, value in self.settings.items() if key not in _OF_THE_POLICY}
        chosen = {key: value for key, value in chosen.items() if value != usual.get(key)}
        words = [f"{key}={value}" for key, value in sorted((chosen.pop("options", {}) | chosen).items())]
        return self.settings["benchmark"] + f" ({', '.join(words)})" * bool(words)

    def describe_serving(self) -> str:
        steps, others = self.served.get("denoising_steps"), self.served.get("overridden")
        return f", denoising steps: {steps}" * bool(steps) + (f", with another {brief(others)}" if others else "")


def evaluations_in(run: Path | None, checkpoint: str) -> list[Evaluation]:
    """Those of a checkpoint that lie in its run's folder."""
    files = sorted([*run.glob(f"*/{RECORD}"), *run.glob(f"*/*/{RECORD}")]) if run else []
    found = [Evaluation(file.parent) for file in files]
    return [item for item in found if item.rows and item.served.get("checkpoint") == short_name(checkpoint)]


class Results:
    def __init__(
        self,
        folder: Path,
        protocol: Protocol,
        policy: str,
        rule_version: int = 1,
        notes: Sequence[str] = (),
        served: Mapping[str, Any] | None = None,
    ) -> None:
        """`policy` identifies the weights, so that a rerun cannot mix two policies' episodes. `served` names it."""
        self.folder, self.protocol, self.notes = folder, protocol, notes
        self.path = folder / "results.jsonl"
        settings = {"format_version": FORMAT_VERSION, "policy": policy, "rule_version": rule_version}
        settings |= as_json(dataclasses.asdict(protocol))
        if self.read():
            earlier = Evaluation(folder)
            changed = [key for key, value in settings.items() if earlier.settings.get(key) != value]
            require(not changed, f"{folder} holds results for another {brief(changed)}. Choose another --output-dir.")
        served = served or (read_json(folder / RECORD).get("served") if (folder / RECORD).exists() else None)
        write_json(folder / RECORD, settings | {"served": served})

    def read(self) -> list[Row]:
        return _read_rows(self.path)

    def _rewrite(self, rows: Sequence[Row]) -> None:
        with replacing(self.path) as temporary:
            temporary.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def keep_finished(self, tasks: Collection[str]) -> set[tuple[str, int]]:
        """Forgets these tasks' episodes that crashed or stuck, so that a rerun tries them again. Returns the rest."""
        rows = [row for row in self.read() if "error" not in row or row["task"] not in tasks]
        self._rewrite(rows)
        return {(row["task"], row["episode"]) for row in rows}

    def filming(self, task: str, episode: int, most: int) -> tuple[Path | None, bool]:
        """Where an episode's video goes, unless there are enough of failures; and whether a success is worth one."""
        filmed = [row["success"] for row in self.read() if row["task"] == task and row["video"]] if most else []
        return self.video(task, episode) if filmed.count(False) < most else None, len(filmed) < most

    def video(self, task: str, episode: int) -> Path:
        name = re.sub(r"[^\w-]+", "_", task, flags=re.ASCII)
        if name != task or len(name) >= 150:
            name = name[:100] + digest(task)[:6]  # two tasks must not end up with one name
        return self.folder / "videos" / f"{name}-{episode}.mp4"

    def add(self, task: str, episode: int, outcome: Row, most_videos: int | None = None) -> None:
        """A video beyond the task's `most_videos` displaces its last one of a success, or else the last of all."""
        video = self.video(task, episode)
        row = {"task": task, "episode": episode, "seed": episode_seed(self.protocol, task, episode), **outcome}
        row["video"] = str(video.relative_to(self.folder)) if video.exists() else None
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        if row["video"] and most_videos is not None:
            rows = self.read()
            filmed = [row for row in rows if row["task"] == task and row["video"]]
            if len(filmed) > most_videos:
                last = max(filmed, key=lambda row: (row["success"], row["episode"]))
                last["video"] = None
                self._rewrite(rows)
                self.video(task, last["episode"]).unlink(missing_ok=True)

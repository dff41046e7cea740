"""One episode while it is played: its frames are encoded as they come, so a long one needs little memory."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.transforms.encoding import VideoWriter

_ENCODING: dict[str, Any] = {"quality": 20, "keyframes": 10, "is_live": True}


@dataclass(frozen=True)
class Tick:
    """What the robot saw and did at one step. It holds copies, since a camera may reuse its array."""

    images: Mapping[str, np.ndarray]
    prompt: str
    numbers: Mapping[str, np.ndarray]

    @classmethod
    def of(
        cls, observation: Mapping[str, Any], action: Any, seconds: float, inference_seconds: float, intervention: bool
    ) -> "Tick":
        images = {camera: np.array(frame) for camera, frame in frames_of(observation).items()}
        numbers = {"observation.state": observation.get("state"), "action": action, "intervention": intervention}
        numbers |= {"seconds": seconds, "inference_seconds": inference_seconds}
        rows = {name: np.array(row, np.float32).ravel() for name, row in numbers.items() if row is not None}
        return cls(images, str(observation.get("prompt") or ""), {name: row for name, row in rows.items() if row.size})


def frames_of(observation: Mapping[str, Any]) -> dict[str, Any]:
    return {camera: frame for camera, frame in (observation.get("images") or {}).items() if frame is not None}


@dataclass(frozen=True)
class Taken:
    instructions: list[str]
    columns: dict[str, np.ndarray]
    videos: dict[str, Path]


class Take:
    def __init__(self, folder: Path, fps: float) -> None:
        """The videos go into `folder`, which is the caller's to remove."""
        self.folder, self.fps = folder, fps
        self._videos: dict[str, VideoWriter] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._steps: list[tuple[str, Mapping[str, np.ndarray]]] = []

    def add(self, tick: Tick) -> None:
        shapes = {name: array.shape for name, array in {**tick.images, **tick.numbers}.items()}
        self._shapes = self._shapes or shapes
        require(shapes == self._shapes, f"A camera, the state or the action changed at step {len(self._steps)}.")
        for number, (camera, frame) in enumerate(tick.images.items()):
            if camera not in self._videos:
                self._videos[camera] = VideoWriter(self.folder / f"{number}.mp4", frame.shape, self.fps, **_ENCODING)
            self._videos[camera].add(frame)
        self._steps.append((tick.prompt, tick.numbers))

    def finish(self, success: bool | None) -> Taken:
        """`success` is the same at every step, and NaN if it is not known."""
        for video in self._videos.values():
            video.close()
        prompts, rows = zip(*self._steps, strict=True)
        columns = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        columns["success"] = np.full(len(rows), np.nan if success is None else float(success))
        return Taken(list(prompts), columns, {camera: video.path for camera, video in self._videos.items()})

    def abandon(self) -> None:
        for video in self._videos.values():
            with contextlib.suppress(Exception):  # whatever ended the take may strike again
                video.close()

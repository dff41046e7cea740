"""Writes a LeRobot v3.0 dataset."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from typing_extensions import Self

from paddle_embodied.core.errors import require
from paddle_embodied.core.files import is_free, new_folder, write_json
from paddle_embodied.data.lerobot.output import Output


class DatasetWriter:
    """Use it in a `with` block. The folder appears only when the block ends without an error."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        fps: float,
        robot_type: str | None = None,
        quality: int = 23,
        keyframes: int = 2,
        frames_per_file: int = 50_000,
        *,
        names: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """`names` are those of a column's dimensions, such as the joints of `action`."""
        self.path = path = Path(path).expanduser().resolve()
        require(is_free(path), f"{path} already exists. Choose another folder.")
        self.frames_per_file, self._held_out = frames_per_file, 0
        self._output = Output(path, fps, robot_type, names or {}, {"quality": quality, "keyframes": keyframes})
        self._closing = contextlib.ExitStack()
        self._output.folder = self._closing.enter_context(new_folder(path))
        self._closing.push(self._finish)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._closing.__exit__(*failure)

    def _finish(self, kind: type | None, *_: object) -> None:
        self._output.close_files()
        if kind is None:
            require(len(self._output.episodes) > self._held_out, "A dataset needs at least one episode to train on.")
            self._output.commit(self._held_out)

    def add_episode(
        self,
        instruction: str | Sequence[str],
        columns: Mapping[str, Any],
        videos: Mapping[str, Any],
        held_out: bool = False,
    ) -> None:
        """`columns` are [T] or [T, D], and `videos` uint8 RGB [T, H, W, 3]. The instruction may be one for each step.

        Episodes that are `held_out` make the validation split, and come last.
        """
        require(held_out or not self._held_out, "Add the held-out episodes after all others.")
        self._output.add(instruction, columns, videos)
        self._held_out += held_out
        if self._output.open_frames >= self.frames_per_file:
            self._output.close_files()

    def add_groups(self, groups: Mapping[str, Mapping[str, tuple[int, int]]]) -> None:
        """For `state` and `action`: each joint group's start and end, as GR00T's meta/modality.json has them."""
        spans = {kind: {name: {"start": a, "end": b} for name, (a, b) in own.items()} for kind, own in groups.items()}
        write_json(self._output.folder / "meta" / "modality.json", spans)

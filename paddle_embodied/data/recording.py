"""A dataset that grows by one played episode at a time, and is whole after each."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import is_free, read_json
from paddle_embodied.data.clips import Clip
from paddle_embodied.data.lerobot.output import Output
from paddle_embodied.data.takes import Taken

_MARK = ".recording"  # only a folder that has it is ever added to. Takes lie in it until they are added


class Recording:
    def __init__(
        self, path: str | os.PathLike[str], fps: float, embodiment: str | None, robot: Mapping[str, Any]
    ) -> None:
        """`robot` is as a policy's metadata describes it. An earlier recording of that robot is continued."""
        self.path = path = Path(path).expanduser().resolve()
        self.fps, self.embodiment, self.scratch = fps, embodiment, path / _MARK / "takes"
        self._names = {"observation.state": robot.get("state_names", ()), "action": robot.get("action_names", ())}
        require(is_free(path) or (path / _MARK).is_dir(), f"{path} exists, and is no recording. Choose another folder.")
        self._lock = filelock.FileLock(path / _MARK / "lock", timeout=0, thread_local=False)
        try:
            (path / _MARK).mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another program is recording into {path}. Choose another folder.") from None
        except OSError as error:
            raise UserError(f"Cannot record into {path}: {error.strerror}.") from None
        try:
            self._output: Output | None = self._opened()
        except BaseException:
            self.close()
            raise
        self.episodes, self._features = len(self._output.episodes), self._output.features

    def _opened(self) -> Output:
        output, file = Output(self.path, self.fps, self.embodiment, self._names, {}), self.path / "meta" / "info.json"
        if file.exists():
            info = read_json(file)
            require(
                (info["robot_type"], info["fps"]) == (self.embodiment, self.fps),
                f"{self.path} is a recording of '{info['robot_type']}' at {info['fps']:g} steps a second, and this is "
                f"'{self.embodiment}' at {self.fps:g}. Choose another folder.",
            )
            output.take_up(info["features"])
        return output

    def check_cameras(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        known = {name: tuple(item["shape"]) for name, item in self._features.items() if item["dtype"] == "video"}
        require(
            not self._features or known == {stored_name(camera): shape for camera, shape in shapes.items()},
            f"{self.path} was recorded with the cameras {known}, and these are {dict(shapes)}. Choose another folder.",
        )

    def add(self, taken: Taken) -> None:
        """After a failure, the next episode starts from what the folder holds."""
        output, self._output = self._output or self._opened(), None
        clips = {stored_name(camera): Clip.of_file(file) for camera, file in taken.videos.items()}
        output.add(taken.instructions, taken.columns, clips)
        output.commit()
        self._output, self.episodes, self._features = output, len(output.episodes), output.features

    def close(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._lock.release()


def stored_name(camera: str) -> str:
    """LeRobot allows no slash."""
    return camera.replace("/", ".")

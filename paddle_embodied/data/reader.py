"""What a dataset format must provide. `Dataset` adds the user's settings on top."""

import abc
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.data.clips import Clip

EXAMPLE = " For example, "  # warnings that are the same up to these words are reported once, with their episodes
MOST_FPS = 1e6


class Reader(abc.ABC):
    """Register a subclass with `register_reader`. It is pickled into workers, so it opens files lazily."""

    lengths: dict[int, int]  # episode id -> frames; ids may have gaps
    cameras: list[str]  # those that are used if the user names none
    columns: list[str]  # the numeric ones
    action_keys: tuple[str, ...] = ("action",)  # used if the user names none and all exist
    state_keys: tuple[str, ...] = ("observation.state",)
    fps: float | None = None
    robot_type: str | None = None
    reserved: Sequence[int] = ()  # the episodes that the files set apart for validation or tests

    def __init__(self, path: Path) -> None:
        self.path = path
        self.warnings: list[str] = []

    @staticmethod
    def recognises(path: Path) -> bool:
        """Whether `--dataset-format auto` should pick this reader."""
        return False

    @abc.abstractmethod
    def read(self, episode: int, columns: Sequence[str]) -> list[np.ndarray]:
        """Each column as [frames, width]."""

    @abc.abstractmethod
    def instructions(self, episode: int) -> list[str]:
        """One for each frame."""

    @abc.abstractmethod
    def frames(self, episode: int, camera: str, indices: Sequence[int]) -> np.ndarray:
        """uint8 RGB [len(indices), H, W, 3]. The indices ascend."""

    @abc.abstractmethod
    def files(self, episode: int, cameras: Sequence[str]) -> list[Path]:
        """All that the episode's columns and these cameras come from. Caches are keyed by their sizes and times."""

    # The rest is optional.

    def select(self, episodes: Sequence[int], cameras: Sequence[str]) -> None:  # noqa: B027
        """Called before anything is read, with what the user chose."""

    def choose_instructions(self, key: str | None) -> list[str]:
        """Takes `data.instruction_key`. Returns the other keys that may hold instructions."""
        require(key in (None, "task_index"), f"data.instruction_key is '{key}', but {self.path} has no such key.")
        return []

    def subtasks(self, episode: int, key: str) -> list[str]:
        """For `data.subtask_key`: one for each frame, or empty text where there is none."""
        raise UserError(f"{self.path} is in a format that has no subtasks. Leave data.subtask_key out.")

    def optional_cameras(self) -> dict[str, str]:
        """Cameras that are used only if the user names them, each with a reason such as "is a depth map"."""
        return {}

    def unusable_cameras(self) -> dict[str, str]:
        """Image arrays that cannot be turned into RGB, each with the reason."""
        return {}

    def camera_aliases(self) -> dict[str, str]:
        """Other names that the user may call a camera by."""
        return {}

    def frame_files(self, episode: int, camera: str) -> list[Path]:
        """The files that must not change while a run decodes this camera."""
        return self.files(episode, [camera])

    def decoded_together(self, episode: int, camera: str, index: int) -> range:
        """The frames that decoding `index` passes through or could cheaply go on to."""
        return range(index, index + 1)

    def clip(self, episode: int, camera: str) -> Clip | None:
        """Where the frames lie, if they are a video's own."""
        return None

    def check(self, episode: int, cameras: Sequence[str]) -> list[str]:
        """Raises a `UserError` if the cameras cannot serve every frame; returns warnings. It decodes little."""
        return []

    def check_instructions(self, episode: int) -> list[str]:
        """Warnings about the episode's instructions. Not called if `data.instruction` replaces them."""
        return []

    def check_files(self) -> list[str]:
        """Warnings that belong to no one episode. Called after `check` has seen every episode."""
        return []

    def measured_fps(self, episode: int) -> float | None:
        """The rate that the recording itself shows, where `fps` is what the metadata declares."""
        return None

    def groups(self, kind: str) -> dict[str, tuple[str, int, int]]:
        """For `state` or `action`: joint group -> column, start, end."""
        return {}

    def dimension_names(self, column: str) -> list[str]:
        """Such as joint names, if the metadata has them."""
        return []

    def unit(self, column: str) -> str | None:
        return None


def checked_number(value: object, key: str, file: Path, least: float, most: float, whole: bool = False) -> float:
    """A number from metadata, which some writers store as text, or as a float where it counts something."""
    try:
        number = np.nan if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = np.nan
    if not least <= number <= most or (whole and not number.is_integer()):
        wanted = "a whole number" if whole else "a number"
        raise UserError(f"In {file}, '{key}' is {str(value)[:40]}. It must be {wanted} from {least:g} to {most:g}.")
    return number


def comparable(text: str) -> str:
    """Without what differs between two people's typing of one name: case, spaces, punctuation and forms of letters."""
    return re.sub(r"[\s_.-]", "", unicodedata.normalize("NFKC", text).casefold())


def is_hidden(relative: Path) -> bool:
    """Such as the ._NAME that a Mac leaves beside each file, or an editor's backup folder."""
    return any(part.startswith(".") or part == "__MACOSX" for part in relative.parts)

"""What flows from a dataset to a model, in NumPy."""

import dataclasses
import re
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from typing_extensions import Self

from paddle_embodied.core.errors import require
from paddle_embodied.robots.conventions import Conventions

UNNAMED = "robot"  # the embodiment of a policy whose folder gives its robot no name


@dataclass(frozen=True)
class Sample:
    """One time window. Replaced, never edited."""

    images: Mapping[str, np.ndarray] = field(default_factory=dict)  # camera -> RGB [T, H, W, 3] in 0..255
    state: np.ndarray | None = None  # [S, D], a row for each of the window's `states`
    actions: np.ndarray | None = None  # [A, D]; None when serving
    instruction: str = ""
    embodiment: str = ""
    frame_valid: np.ndarray | None = None  # [T]; False outside the episode, where the nearest frame repeats
    action_valid: np.ndarray | None = None  # [A], likewise
    extras: Mapping[str, Any] = field(default_factory=dict)
    state_valid: np.ndarray | None = None  # [S], as `frame_valid`
    present_row: int = 0  # of `state`

    @property
    def present_state(self) -> np.ndarray:
        """[D]. Relative actions start from this."""
        assert self.state is not None
        return self.state[self.present_row]

    @property
    def has_targets(self) -> bool:
        """True in training, and False when serving."""
        return self.actions is not None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def targets(self) -> np.ndarray:
        """The actions of a training sample."""
        assert self.actions is not None
        return self.actions

    def with_extras(self, **extras: Any) -> Self:
        return self.replace(extras={**self.extras, **extras})


@dataclass(frozen=True)
class Window:
    """Which steps make a sample, as offsets from the present. A served policy gets the frames and states up to 0."""

    frames: tuple[int, ...] = (0,)
    states: tuple[int, ...] = (0,)
    actions: tuple[int, ...] = (0,)

    @property
    def present_row(self) -> int:
        return self.states.index(0) if 0 in self.states else 0

    def past(self) -> "Window":
        """Without the frames and states that a robot has yet to see."""
        frames, states = (tuple(step for step in own if step <= 0) or (0,) for own in (self.frames, self.states))
        return Window(frames, states, self.actions)


def steps_at(step: int, offsets: Sequence[int], length: int = sys.maxsize) -> tuple[np.ndarray, np.ndarray]:
    """The steps of an episode that stand for these offsets, and whether each is real. Outside, the nearest repeats."""
    wanted = step + np.array(offsets, int)
    inside = np.minimum(np.maximum(wanted, 0), length - 1)
    return inside, inside == wanted


@dataclass(frozen=True)
class Robot:
    """What a dataset says about one embodiment."""

    embodiment: str
    cameras: dict[str, tuple[int, int]]  # name -> height, width; in the model's order
    state_dim: int
    action_dim: int
    fps: float | None  # None if nothing has said
    state_groups: dict[str, tuple[int, int]] = field(default_factory=dict)  # joint group -> start, end
    action_groups: dict[str, tuple[int, int]] = field(default_factory=dict)
    conventions: Conventions = Conventions()
    # Cameras that an earlier run had and this one does not. They keep their places in `cameras`, and are always absent.
    dropped_cameras: tuple[str, ...] = ()
    # For a published policy: the sizes in `cameras` are only examples, and frames are taken at the size that they have.
    takes_any_size: bool = False
    # The joint of each dimension, where a dataset named them. Later datasets of this robot are put in the same order.
    state_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    # What a published folder does not say: its `name`, `cameras`, `state_dim` or `action_dim`. Any robot's will fit.
    unknown: tuple[str, ...] = ()

    def width(self, kind: str) -> int:
        """Of the "state" or the "action"."""
        return self.state_dim if kind == "state" else self.action_dim

    def known_fps(self) -> float:
        """For a model that is told the rate."""
        require(self.fps, f"This model needs the frame rate of '{self.embodiment}', which is not stated. Set data.fps.")
        return float(self.fps or 0)

    def groups(self, kind: str) -> dict[str, tuple[int, int]]:
        return self.state_groups if kind == "state" else self.action_groups

    @property
    def active_cameras(self) -> dict[str, tuple[int, int]]:
        """Those that a client sends."""
        return {name: size for name, size in self.cameras.items() if name not in self.dropped_cameras}


def is_wrist_camera(name: str) -> bool:
    return bool(re.search(r"wrist|hand|gripper", name, re.IGNORECASE))


def seeded(*keys: int | str) -> np.random.Generator:
    """A generator that depends on the keys alone."""
    return np.random.default_rng([zlib.crc32(key.encode()) if isinstance(key, str) else key for key in keys])


@dataclass(frozen=True)
class Draw:
    """A sample's place in the run. All its randomness comes from here, so the layout of ranks cannot change it."""

    seed: int
    step: int
    place: int = 0
    batch_size: int = 1

    def rng(self, purpose: str) -> np.random.Generator:
        return seeded(self.seed, self.step, self.place, purpose)

    def step_rng(self, purpose: str) -> np.random.Generator:
        """The same stream for every sample of the global batch."""
        return seeded(self.seed, self.step, "step", purpose)


class Transform:
    """One reversible step between robot units and a model's input.

    `rng` is None where nothing may be random: serving, validation and `data.augment: false`.
    """

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        """The part that training and serving share: images, state and text."""
        return sample

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        """The part that follows in training, where a sample has actions and perhaps future frames."""
        return sample

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        """Both parts. A step that treats all samples alike may override this instead."""
        sample = self.apply_to_observation(sample, rng)
        return self.apply_to_targets(sample, rng) if sample.has_targets else sample

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        """Undoes `apply` on predicted actions. `seen` is the sample that `apply` was given."""
        return actions

    def offset_pairs(self) -> Sequence[tuple[int, int]]:
        """Each column of the action that it makes an offset, with the column of the state that it subtracts."""
        return ()

    def to_model_units(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        """Undoes `invert`, for actions that a robot sends back. Override it if that differs from treating targets."""
        if type(self).invert is Transform.invert:
            return actions
        return self.apply(seen.replace(actions=actions, action_valid=np.ones(len(actions), bool)), None).targets


class SampleSource(Protocol):
    """Numbered samples. It is pickled into the loading workers."""

    def __len__(self) -> int: ...

    def cost(self, index: int, draw: Draw) -> float:
        """Relative work, known without loading the sample."""

    def load(self, index: int, draw: Draw) -> Sample: ...

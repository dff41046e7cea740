"""Cuts robot episodes into the time windows that a family asks for."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paddle_embodied.core import advantage
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.processors import EpisodeProcessor
from paddle_embodied.core.ranges import offsets
from paddle_embodied.core.sample import Draw, Sample, Window, steps_at
from paddle_embodied.data.frame_cache import FrameCache, Stream
from paddle_embodied.data.marks import Marks
from paddle_embodied.data.scan import DatasetScan


class Part(NamedTuple):
    """Some episodes of one dataset, and their share of the samples."""

    scan: DatasetScan
    episodes: Sequence[int]
    weight: float | None = None
    marks: Mapping[int, Marks] | None = None  # by episode


class Place(NamedTuple):
    scan: DatasetScan
    episode: int
    step: int
    marks: Marks | None = None

    @property
    def length(self) -> int:
        return self.scan.dataset.lengths[self.episode]


class Windows:
    """A `SampleSource` with one sample for each step that a window may start at. Windows never cross episodes."""

    def __init__(self, parts: Sequence[Part], family: EpisodeProcessor, cache: FrameCache) -> None:
        self.parts, self.family, self.cache = parts, family, cache
        self._episodes = [(part, episode) for part in parts for episode in part.episodes]
        self.episode_sizes = [self._starts_in(part) for part in parts]  # in samples
        self.part_sizes = [sum(listed) for listed in self.episode_sizes]
        self._first = offsets(itertools.chain(*self.episode_sizes))

    def _starts_in(self, part: Part) -> list[int]:
        lengths = [part.scan.dataset.lengths[episode] for episode in part.episodes]
        needed = self.family.min_steps(part.scan.robot)
        require(
            max(lengths) >= needed,
            f"A sample of this model needs {needed} frames, and the longest episode of {part.scan.dataset.path} "
            f"has {max(lengths)}. Shorten the model's clip or horizon.",
        )
        return [max(0, length - needed + 1) for length in lengths]

    def __len__(self) -> int:
        return self._first[-1]

    def place(self, index: int) -> Place:
        number = bisect.bisect_right(self._first, index) - 1
        part, episode = self._episodes[number]
        return Place(part.scan, episode, index - self._first[number], part.marks[episode] if part.marks else None)

    def sample_weights(self) -> list[np.ndarray | None]:
        """For each part, how often each of its samples is to be drawn. None if all are alike."""
        found: list[np.ndarray | None] = []
        for part, sizes in zip(self.parts, self.episode_sizes, strict=True):
            if part.marks is None:
                found.append(None)
                continue
            pairs = zip(part.episodes, sizes, strict=True)
            weights = np.concatenate([part.marks[episode].weights[:size] for episode, size in pairs])
            require(
                weights.any(),
                f"No frame is left in episodes {brief(part.episodes)} of {part.scan.dataset.name}. Check "
                "data.weight_key and data.skip_idle.",
            )
            found.append(weights if np.ptp(weights) else None)
        return found

    def index_near(self, number: int, step: int) -> int | None:
        """The sample that starts at, or last before, a step of the episode with this position in the source."""
        first, end = self._first[number : number + 2]
        return min(first + step, end - 1) if end > first else None

    def describe(self, index: int) -> str:
        place = self.place(index)
        return f"{place.scan.dataset.name} episode {place.episode} frame {place.step}"

    def _window(self, place: Place, draw: Draw) -> Window:
        return self.family.window(place.scan.robot, place.length - place.step, draw.rng("window"))

    def cost(self, index: int, draw: Draw) -> float:
        place = self.place(index)
        return self.family.cost(place.scan.robot, self._window(place, draw))

    def load(self, index: int, draw: Draw, with_images: bool = True) -> Sample:
        place = self.place(index)
        scan, window = place.scan, self._window(place, draw)
        frames, frame_valid = steps_at(place.step, window.frames, place.length)
        states, state_valid = steps_at(place.step, window.states, place.length)
        actions, action_valid = steps_at(place.step, window.actions, place.length)
        tasks = scan.rows("tasks", place.episode, np.array([place.step]))
        assert tasks is not None
        robot, images = self.family.robots[scan.robot.embodiment], {}
        for camera in robot.cameras:
            if with_images and camera in scan.robot.cameras:
                stream = Stream(scan, place.episode, camera, self.family.resize(robot, camera))
                images[camera] = self.cache.frames(stream, frames.tolist(), place.step)
        sample = Sample(
            images=images,
            state=scan.rows("states", place.episode, states),
            actions=scan.rows("actions", place.episode, actions),
            instruction=scan.instructions[tasks[0, 0]],
            embodiment=robot.embodiment,
            frame_valid=frame_valid,
            action_valid=action_valid,
            extras={"dataset": scan.key, "episode": place.episode, "step": place.step, "window": window},
            state_valid=state_valid,
            present_row=window.present_row,
        )
        return sample if place.marks is None else self._marked(sample, place, place.marks, actions, draw)

    def _marked(self, sample: Sample, place: Place, marks: Marks, action_steps: np.ndarray, draw: Draw) -> Sample:
        if marks.is_wanted is not None:  # once control has changed hands, the rest of the chunk is not scored
            is_scored = np.logical_and.accumulate(marks.is_wanted[action_steps]) & sample.action_valid
            sample = sample.replace(action_valid=is_scored)
        if marks.subtasks is not None:
            sample = sample.with_extras(subtask=marks.subtasks[place.step])
        score = np.nan if marks.advantages is None else marks.advantages[place.step]
        if not np.isnan(score) and self._shows_label(place, draw):
            label = advantage.POSITIVE if score > 0 else advantage.NEGATIVE
            sample = sample.replace(instruction=sample.instruction + label)
        return sample

    def _shows_label(self, place: Place, draw: Draw) -> bool:
        return draw.rng("advantage").random() >= place.scan.dataset.config.advantage_dropout

"""Scores the policy in training as it would be served: raw observations in, and actions in robot units out."""

import collections
import functools
from dataclasses import dataclass

import numpy as np

from paddle_embodied.core import advantage
from paddle_embodied.core.sample import Draw
from paddle_embodied.data.sampler import Sampler
from paddle_embodied.data.windows import Windows
from paddle_embodied.serving.runner import PolicyRunner, Request


@dataclass(frozen=True)
class ActionErrors:
    runner: PolicyRunner
    source: Windows
    count: int  # samples, over all ranks
    rank: int
    ranks: int
    batch_size: int

    @functools.cached_property
    def _groups(self) -> list[list[int]]:
        """This rank's samples, in groups of one robot that run at once. They are the same in every validation."""
        count = min(self.count, len(self.source))
        sampler = Sampler(self.source.part_sizes, count, 0, sample_weights=self.source.sample_weights())
        by_robot = collections.defaultdict(list)
        for index in sampler.indices(0)[self.rank :: self.ranks]:
            by_robot[self.source.place(index).scan.robot.embodiment].append(index)
        size = 1 if self.source.family.streams else self.batch_size
        return [own[start : start + size] for own in by_robot.values() for start in range(0, len(own), size)]

    def __call__(self) -> tuple[dict[str, float], dict[str, float]]:
        """By embodiment: the sum of the absolute errors, and their number."""
        sums: dict[str, float] = collections.defaultdict(float)
        counts: dict[str, float] = collections.defaultdict(float)
        for group in self._groups:
            requests = [self._request(index) for index in group]
            for index, request, chunk in zip(group, requests, self.runner.predict(requests), strict=True):
                errors = self._errors(index, request.inverse(chunk))
                sums[request.sample.embodiment] += float(errors.sum(dtype=np.float64))
                counts[request.sample.embodiment] += errors.size
        return sums, counts

    def _request(self, index: int) -> Request:
        place = self.source.place(index)
        robot, dataset = self.source.family.robots[place.scan.robot.embodiment], place.scan.dataset
        episode, sample = dataset.episode(place.episode), self.source.load(index, Draw(0, 0), with_images=False)
        images = {camera: episode.frames(camera, [place.step])[0] for camera in dataset.cameras}
        states = place.scan.rows("states", place.episode, np.array([place.step]))
        session = self.runner.session()
        session.reset(seed=index)
        return session.prepare(
            {
                "images": dict.fromkeys(robot.active_cameras) | images,
                "state": None if states is None else states[0],
                "prompt": advantage.split(sample.instruction)[0],
                "embodiment": robot.embodiment,
            }
        )

    def _errors(self, index: int, predicted: np.ndarray) -> np.ndarray:
        """Up to the end of the episode."""
        place = self.source.place(index)
        steps = np.arange(place.step, min(place.step + len(predicted), place.length))
        columns = self.runner.family.embodiments[place.scan.robot.embodiment].predicted_columns
        recorded = place.scan.rows("actions", place.episode, steps)
        assert recorded is not None
        return np.abs(predicted[: len(steps)] - recorded[:, list(columns)])

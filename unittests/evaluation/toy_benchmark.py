"""A benchmark whose tasks are ways for an episode to end."""

import os
import time

import numpy as np

from paddle_embodied import register_benchmark
from paddle_embodied.evaluation.benchmark import Benchmark, Observation, finished


def numbered_frames(first, count):
    from unittests.datasets import numbered_frames  # which needs more than a client's install has

    return numbered_frames(first, count)


@register_benchmark("toy")
class Toy(Benchmark):
    install, fps, action_dim, episodes = "nothing", 10.0, 7, 1

    def tasks(self):
        return ["=<b>wins", "loses", "raises", "crashes", "sticks"]

    def step_limit(self, task):
        return 6

    def start(self, task, episode, seed):
        self.task, self.total = task, 0.0

    def observe(self):
        return Observation(dict.fromkeys("ab", np.zeros((16, 16, 3), np.uint8)), np.zeros(8, np.float32), "go")

    def step(self, action):
        self.total += float(action.sum())
        if not os.environ.get("TOY_IS_MENDED"):
            {"raises": lambda: 1 / 0, "crashes": os.abort, "sticks": lambda: time.sleep(600)}.get(self.task, int)()
        return finished(self.task != "loses")

    def details(self):
        return {"total": self.total}


@register_benchmark("counter")
class Counter(Toy):
    """Its state counts the steps. Episodes 3 and 5 fail, and its expert objects only at step 2."""

    def tasks(self):
        return ["count"]

    def step_limit(self, task):
        return 15

    def start(self, task, episode, seed):
        self.episode, self.steps, self.total = episode, 0, 0.0

    def observe(self):
        images = dict.fromkeys("ab", numbered_frames(self.steps, 1)[0])
        return Observation(images, np.full(8, self.steps, np.float32), "count")

    def expert_action(self):
        return np.full(7, 1000.0 if 2 <= self.steps < 12 else 0)

    def step(self, action):
        self.steps, self.total = self.steps + 1, self.total + float(action.sum())
        return finished(self.steps == 14 and self.episode not in (3, 5))

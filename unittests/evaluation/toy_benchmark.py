"""A benchmark whose tasks are ways for an episode to end."""

import os
import time

import numpy as np

from paddle_embodied import register_benchmark
from paddle_embodied.evaluation.benchmark import Benchmark, Observation, finished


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

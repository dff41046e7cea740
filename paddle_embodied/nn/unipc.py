"""UniPC (Zhao et al., 2023) for flow matching: second order, B(h) = e^-h - 1, extrapolating the clean sample.

    solver = UniPC(noise_levels(16, shift=5.0))
    for time in solver.times:
        x = solver.step(velocity(x, time), x)

Its coefficients are Python floats, so `x` may be an array or a tensor.
"""

import math
from typing import Any

import numpy as np


def noise_levels(steps: int, shift: float) -> np.ndarray:
    """Wan's schedule, in float64: an even grid from 0.999 down to 0, shifted. It has `steps` + 1 levels."""
    grid = np.linspace(float(np.float32(0.999)), 0, steps + 1)
    return shift * grid / (1 + (shift - 1) * grid)


class UniPC:
    """One trajectory through falling noise levels, of which the first is below 1. The velocity is noise - data."""

    def __init__(self, levels: np.ndarray) -> None:
        self.levels = [float(level) for level in levels]
        self.times = [int(1000 * level) for level in self.levels[:-1]]  # what the network is told: rounded down
        self._log_ratios = [math.log((1 - level) / level) if level else math.inf for level in self.levels]
        self._clean: list[Any] = []  # the last two estimates of the clean sample
        self._start: Any = None  # where the last step began
        self._taken = 0

    def step(self, velocity: Any, x: Any) -> Any:
        """From the present level to the next. The new velocity first corrects the step that led here."""
        now = self._taken
        clean = x - self.levels[now] * velocity
        if now:
            x = self._move(now - 1, clean)
        self._clean, self._start, self._taken = [*self._clean[-1:], clean], x, now + 1
        return self._move(now, None)

    def _move(self, start: int, arrived: Any) -> Any:
        """Predicts step `start`, or repeats it knowing the clean estimate that it `arrived` at."""
        level, latest = self.levels[start + 1], self._clean[-1]
        h = self._log_ratios[start + 1] - self._log_ratios[start]
        b = math.expm1(-h)
        if start in (0, len(self.times) - 1):  # no history yet, or a last step that may be infinitely long
            clean = latest if arrived is None else (latest + arrived) / 2
        else:
            back = (self._log_ratios[start - 1] - self._log_ratios[start]) / h
            slope = (self._clean[0] - latest) / back
            if arrived is None:
                clean = latest + slope / 2
            else:
                first = b / -h - 1
                second = 2 * (first / -h - 0.5)
                of_slope = (first - second) / (b * (1 - back))
                clean = latest + of_slope * slope + (first / b - of_slope) * (arrived - latest)
        return level / self.levels[start] * self._start - (1 - level) * b * clean

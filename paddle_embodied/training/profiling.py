"""`--profile`: where the time of chosen steps went, and their trace for chrome://tracing or Perfetto."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paddle
from typing_extensions import Self

from paddle_embodied.core.config import TrainingConfig


class Profiler:
    def __init__(self, config: TrainingConfig, rank: int) -> None:
        is_traced = config.profile and rank in config.profile_ranks
        self.steps = range(config.profile_step_start, config.profile_step_end + 1) if is_traced else range(0)
        folder = Path(config.profile_output_dir or Path(config.output_dir) / "profile").expanduser()
        self.path = folder / f"rank_{rank}.json"
        self._profiler: Any = None
        self._seconds: list[dict[str, float]] = []  # of each traced step, by part

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.before(0)

    def before(self, step: int) -> None:
        if step in self.steps and self._profiler is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._profiler = paddle.profiler.Profiler(on_trace_ready=lambda done: done.export(str(self.path)))
            self._profiler.start()
        elif step not in self.steps and self._profiler is not None:
            self._profiler.stop()
            self._profiler = None
            self._report()

    def add(self, seconds: Mapping[str, float]) -> None:
        if self._profiler is not None:
            self._seconds.append(dict(seconds))

    def _report(self) -> None:
        if not self._seconds:
            return
        parts = {part: sum(step.get(part, 0) for step in self._seconds) for part in self._seconds[0]}
        total, ordered = sum(parts.values()), sorted(parts, key=lambda part: -parts[part])
        shares = ", ".join(f"{part} {parts[part] / total:.0%}" for part in ordered)
        advice = " It waits for data: raise --num-workers or data.frame_cache_gb." * (parts["data"] > total / 4)
        logging.getLogger(__name__).info(
            f"A traced step took {total / len(self._seconds):.3g} s: {shares}.{advice} The trace is {self.path}."
        )

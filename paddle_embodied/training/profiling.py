"""`--profile`: a trace of chosen steps, for chrome://tracing or Perfetto."""

from pathlib import Path
from typing import Any, Self

import paddle

from paddle_embodied.core.config import TrainingConfig


class Profiler:
    def __init__(self, config: TrainingConfig, rank: int) -> None:
        is_traced = config.profile and rank in config.profile_ranks
        self.steps = range(config.profile_step_start, config.profile_step_end + 1) if is_traced else range(0)
        folder = Path(config.profile_output_dir or Path(config.output_dir) / "profile").expanduser()
        self.path = folder / f"rank_{rank}.json"
        self._profiler: Any = None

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

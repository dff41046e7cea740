"""Finds the checkpoint in one of openpi's folders. It has JAX's weights in params/, or PyTorch's in one file."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from typing_extensions import Self

from paddle_embodied.core.errors import require
from paddle_embodied.core.hub import Folder
from paddle_embodied.layouts.keys import says
from paddle_embodied.layouts.orbax import MARKS, OrbaxArrays, is_orbax
from paddle_embodied.models.pi05.layouts.common import WEIGHTS, title_of
from paddle_embodied.models.pi05.layouts.jax_weights import tensor_names

_PARAMS = "params"
_UNFINISHED = ".orbax-checkpoint-tmp"
_IN_A_STEP = ("metadata.pt", "_CHECKPOINT_METADATA", *(f"{_PARAMS}/{mark}" for mark in MARKS))


def _steps(run: Folder) -> list[str]:
    """Oldest first. One that is still being written has more in its name than a number."""
    found = {file.partition("/")[0] for mark in _IN_A_STEP for file in run.glob(f"[0-9]*/{mark}")}
    return sorted(filter(str.isdecimal, found), key=int)


@dataclass(frozen=True)
class OpenpiCheckpoint:
    folder: Folder  # with assets/, if it has any
    arrays: OrbaxArrays | None  # None if the weights are PyTorch's
    title: str  # of the network
    steps: Sequence[str] = ()  # of the run, if it was chosen as the last of those

    @classmethod
    def find(cls, folder: Folder) -> Self | None:
        """From a step's folder, its params/, or a run's folder of steps."""
        name = PurePosixPath(folder.location().partition("@")[0]).name
        if is_orbax(folder) and not folder.has(WEIGHTS):
            return cls._of_jax(folder.relative("..") if name == _PARAMS else folder, folder)
        steps = [] if folder.has(WEIGHTS) or is_orbax(folder, _PARAMS) else _steps(folder)
        step = folder.relative(steps[-1]) if steps else folder
        if step.has(WEIGHTS):
            is_marked = says(step, "paligemma_variant") or step.has("assets") or step.has("metadata.pt")
            names = step.tensor_shapes(WEIGHTS) if is_marked and not says(step, "type") else {}  # LeRobot's has a type
            is_openpis = any(name.startswith("paligemma_with_expert.") for name in names)
            return cls(step, None, title_of(names), steps) if is_openpis else None
        if is_orbax(step, _PARAMS) or step.has("_CHECKPOINT_METADATA"):
            require(step.has(_PARAMS), f"{step} is an Orbax checkpoint without openpi's {_PARAMS}/. Copy it again.")
            return cls._of_jax(step, step.relative(_PARAMS), steps)
        return None

    @classmethod
    def _of_jax(cls, step: Folder, params: Folder, steps: Sequence[str] = ()) -> Self:
        require(
            not any(_UNFINISHED in part for part in params.location().split("/")[-2:]),
            f"Orbax has not finished writing {params}. Give an earlier step, or the run's folder.",
        )
        arrays = OrbaxArrays(params)
        title = title_of(tensor_names(arrays))
        require(title != "π0-FAST", f"{step} holds a π0-FAST, which has no action expert and is not supported.")
        return cls(step, arrays, title, steps)

    def announce(self) -> None:
        if self.steps:
            logging.getLogger(__name__).info(f"Reading {self.folder}, the run's latest step of {len(self.steps)}.")

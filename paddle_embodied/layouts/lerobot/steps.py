"""LeRobot's processor pipelines: a JSON list of steps, each with its settings and perhaps a file of tensors."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets NumPy, and so safetensors, hold bfloat16)
import numpy as np
import safetensors.numpy

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import why_unreadable, write_json
from paddle_embodied.core.hub import Folder, inside
from paddle_embodied.layouts.keys import Fields

LAYOUT = "lerobot"
PREPROCESSOR, POSTPROCESSOR = "policy_preprocessor", "policy_postprocessor"
RENAME, TOKENIZE = "rename_observations_processor", "tokenizer_processor"
NORMALIZE, UNNORMALIZE = "normalizer_processor", "unnormalizer_processor"
RELATIVE, ABSOLUTE = "relative_actions_processor", "absolute_actions_processor"
TO_BATCH, TO_DEVICE = "to_batch_processor", "device_processor"  # these compute nothing
_EARLIER_NAMES = {"delta_actions_processor": RELATIVE}


@dataclass(frozen=True)
class StoredStep:
    config: Fields
    folder: Folder
    state_file: str | None
    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)  # of a step that has no file of its own

    def state(self) -> dict[str, np.ndarray]:
        if self.state_file is None:
            return dict(self.tensors)
        path = self.folder.path(self.state_file)
        try:
            return safetensors.numpy.load_file(path)
        except (safetensors.SafetensorError, OSError) as error:
            raise UserError(f"{why_unreadable(path, error)}.") from None


def read_pipeline(folder: Folder, file: str, order: Sequence[str], anywhere: Collection[str]) -> dict[str, StoredStep]:
    """By name. Each step must be one of `order`, and come in that order unless it may be `anywhere`."""
    if not folder.has(f"{file}.json"):
        return {}
    pipeline, steps = Fields.of(folder, f"{file}.json"), {}
    for stored in pipeline.take_as("steps", list, []):
        entry = Fields(stored, f"A step of {pipeline.where}")
        name = str(entry.take("registry_name", None) or entry.take("class"))  # a class is named, and never imported
        name, state_file = _EARLIER_NAMES.get(name, name), entry.take_as("state_file", str)
        if name in (TO_BATCH, TO_DEVICE):
            continue
        require(
            name in order and name not in steps,
            f"{pipeline.where} has steps that are not supported, and cannot be left out: {name}.",
        )
        config = Fields(entry.take("config", {}), f"The step {name} of {pipeline.where}")
        steps[name] = StoredStep(config, folder, state_file and inside(folder, state_file))
    for first, second in itertools.pairwise(name for name in steps if name not in anywhere):
        is_in_order = order.index(first) < order.index(second)
        require(is_in_order, f"{pipeline.where} runs {first} before {second}. Only the other order is supported.")
    return steps


@dataclass(frozen=True)
class Step:
    """A step to be written."""

    config: Mapping[str, Any] = field(default_factory=dict)
    state: Mapping[str, np.ndarray] = field(default_factory=dict)
    artifacts: Mapping[str, str] = field(default_factory=dict)  # config key -> a path that LeRobot finds in the folder


def write_pipeline(folder: Path, file: str, steps: Sequence[tuple[str, Step]]) -> None:
    entries = []
    for index, (name, step) in enumerate(steps):
        entry: dict[str, Any] = {"registry_name": name, "config": {**step.config, **step.artifacts}}
        if step.artifacts:
            entry["artifacts"] = dict(step.artifacts)
        if step.state:
            entry["state_file"] = f"{file}_step_{index}_{name}.safetensors"
            tensors = {key: np.ascontiguousarray(value) for key, value in step.state.items()}
            (folder / entry["state_file"]).write_bytes(safetensors.numpy.save(tensors))
        entries.append(entry)
    write_json(folder / f"{file}.json", {"name": file, "steps": entries})

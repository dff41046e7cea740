"""The files of an ONNX export, and the policy that its graphs make."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core.chunking import Chunking
from paddle_embodied.core.errors import UserError, brief, one_line, require
from paddle_embodied.core.files import check_version, read_json, why_unreadable
from paddle_embodied.core.model import Model, Offers
from paddle_embodied.core.trees import named_leaves
from paddle_embodied.nn import flow
from paddle_embodied.serving.onnx.inputs import kind_of, read_input
from paddle_embodied.serving.onnx.providers import open_session

FORMAT_VERSION = 1
MANIFEST, WEIGHTS, TIMES, EXAMPLE = "onnx.json", "weights.bin", "times.npz", "example.npz"
OBSERVE = "observe.onnx"
# The inputs of the second graph that change from step to step, and the output that holds actions or a velocity.
STEP_X, STEP_TIME, RESULT = "step.x", "step.time.", "result"


@dataclass(frozen=True)
class Manifest:
    dtype: str
    step: str | None  # the method that the second graph stands for, and its file's stem: `velocity` or `denoise`
    steps: int | None  # denoising steps, unless --steps says otherwise
    times: Mapping[str, Sequence[float]]  # for each number of steps that it can take
    leaves: Mapping[str, str | None]  # of the observation batch: `kind_of` each, or None for one that is not read
    format_version: int = FORMAT_VERSION

    @staticmethod
    def read(folder: Path) -> "Manifest":
        values = read_json(folder / MANIFEST)
        try:
            check_version(values["format_version"], FORMAT_VERSION, folder / MANIFEST)
            return Manifest(**values)
        except (KeyError, TypeError) as error:
            raise UserError(f"{folder / MANIFEST} is damaged ({error!r}).") from None


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as file:
            return dict(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(why_unreadable(path, error)) from None


def chunking_of(model: Model) -> Chunking:
    return getattr(model.config, "rtc", None) or Chunking()


class Graphs:
    """They have the methods of the network that they were made from."""

    def __init__(self, folder: Path, device: str) -> None:
        self.manifest = manifest = Manifest.read(folder)
        self._first = open_session(folder / OBSERVE, device)
        self.provider = self._first.get_providers()[0]
        self._context = [item.name for item in self._first.get_outputs()]
        self._from_batch = [item.name for item in self._first.get_inputs()]
        if manifest.step:
            self._second = open_session(folder / f"{manifest.step}.onnx", device)
            self._for_steps = [item.name for item in self._second.get_inputs() if not item.name.startswith("step.")]
            tables = read_arrays(folder / TIMES)
            times = tables.pop("times").tolist()
            self._at_time = {t: {name: table[i, ...] for name, table in tables.items()} for i, t in enumerate(times)}

    def observe(self, batch: Any) -> Any:
        leaves, expected = named_leaves(batch), self.manifest.leaves
        kinds = {name: expected.get(name, "") and kind_of(leaf) for name, leaf in leaves.items()}
        differing = sorted({name for name, _ in kinds.items() ^ expected.items()})
        require(not differing, f"The export was made for batches that differ in {brief(differing)}. Export it again.")
        results = self._run(self._first, {name: read_input(leaves, name) for name in self._from_batch})
        if not self.manifest.step:
            return results[0]
        made = dict(zip(self._context, results, strict=True))
        return {name: made[name] if name in made else read_input(leaves, name) for name in self._for_steps}

    def step(self, x: np.ndarray, t: float, context: Mapping[str, np.ndarray]) -> np.ndarray:
        return self._run(self._second, {STEP_X: np.ascontiguousarray(x, np.float32), **self._at_time[t], **context})[0]

    def _run(self, session: Any, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return session.run(None, inputs)
        except Exception as error:  # its errors have no base of their own
            raise UserError(f"{self.provider} cannot run the export on this observation: {one_line(error)}") from None


class OnnxPolicy:
    """A `Policy` that only acts, through the same sampler as the one that it was made from."""

    def __init__(self, graphs: Graphs, model: Model, mark: bytes, steps: int | None = None) -> None:
        """`mark` tells its weights from others."""
        self._manifest = manifest = graphs.manifest
        self.observe, self.velocity, self.denoise = graphs.observe, graphs.step, graphs.step
        self.mark, self.inference_steps = mark, steps or manifest.steps
        self._sampler = model.sampler_class(model.config) if model.sampler_class else None
        self._is_flow = manifest.step == "velocity"
        self.offers = Offers(chunking_of(model), guidance=True) if self._is_flow else Offers()
        require(
            not steps or str(steps) in manifest.times,
            f"This export has no times for {steps} denoising steps. Export it again with "
            f"model.{model.steps_setting}={steps}.",
        )

    def times(self) -> Sequence[float]:
        return self._manifest.times[str(self.inference_steps)]

    def predict(self, batch: Any, memory: Any = None, **options: Any) -> tuple[np.ndarray, Any]:
        if self._is_flow:
            return flow.sample(self, batch, **options), None
        return self._sampler.predict(self, batch, memory) if self._sampler else (self.observe(batch), None)

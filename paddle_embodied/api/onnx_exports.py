"""Writes an ONNX export, which checks itself against its policy, and opens one, which checks the runtime."""

import contextlib
import gc
import importlib.util
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.api.origin import config_of, tokenizer_source
from paddle_embodied.core.errors import UserError, require, unknown
from paddle_embodied.core.layouts import Origin
from paddle_embodied.core.model import Model
from paddle_embodied.core.processors import CoTrainingProcessor
from paddle_embodied.core.trees import named_leaves
from paddle_embodied.onnx_export.examples import Batch, requests_of, unseen_batch, varied_batches
from paddle_embodied.serving.onnx.example import TOLERANCES, check_example, deviation, make_example
from paddle_embodied.serving.onnx.policy import EXAMPLE, Graphs, OnnxPolicy, read_arrays
from paddle_embodied.serving.runner import PolicyRunner
from paddle_embodied.transforms.pipeline import Pipeline

logger = logging.getLogger(__name__)

_ON_THE_HOST = ("advantage_guidance", "rtc.overlap", "rtc.schedule", "rtc.max_guidance", "rtc.method", "rtc.ramp_rate")


def require_exportable(model: Model, dtype: str) -> None:
    name = model.config.model_type
    if dtype not in TOLERANCES:
        raise unknown("--dtype", dtype, TOLERANCES)
    require(model.robots, f"{name} drives no robot, and an ONNX export writes no text. Use --layout native.")
    require(
        not (model.encoders or model.episodes.streams),
        f"{name} is a world-action model, whose frozen encoders have no ONNX form. Use --layout native.",
    )
    require(
        not (isinstance(model.episodes, CoTrainingProcessor) and model.episodes.has_subtasks),
        "This policy first writes its subtask, and an ONNX export writes no text. Use --layout native.",
    )
    require(importlib.util.find_spec("onnx"), "This needs onnx. In the checkout, run: pip install -e '.[onnx]'")


def write_onnx(
    folder: Path, model: Model, load: Callable[[], PolicyRunner], policy: Any, read: Callable[[str], Any], dtype: str
) -> None:
    """`load` gives the runner to compare with. It is let go before the graphs are opened, so one copy is in memory."""
    from paddle_embodied.onnx_export.writing import write_policy

    runner = load()
    first, *others = varied_batches(runner)
    example, answered = make_example(runner, first[0]), [(first, _actions(runner, first))]
    for batch in others:
        with contextlib.suppress(UserError, ValueError):  # the export need not take what the policy does not
            answered.append((batch, _actions(runner, batch)))
    traced = [requests_of(runner, batch) for batch, _ in answered]
    has_absent = any(frames is None for batch, _ in answered for seen in batch for frames in seen["images"].values())
    if any(len(batch) > 1 for batch, _ in answered):
        unseen = unseen_batch(runner, has_absent)
        answered.append((unseen, _actions(runner, unseen)))
    batches = [model.episodes.collate([item.sample for item in own], [item.draw for item in own]) for own in traced]
    del runner, traced
    gc.collect()

    write_policy(folder, model, policy, read, batches, dtype)
    np.savez_compressed(folder / EXAMPLE, **example)  # type: ignore[arg-type]
    exported = PolicyRunner(OnnxPolicy(Graphs(folder, "cpu"), model, b""), model, Pipeline(model, model.statistics))
    error = np.max([deviation(_actions(exported, batch), wanted) for batch, wanted in answered])
    mend = "Leave --dtype out." if dtype == "float16" else "Is all that `predict` draws or reads in its batch?"
    require(error <= TOLERANCES[dtype] / 2, f"The export's scaled actions are off by {error:.2g}. {mend}")
    logger.info(
        f"On {len(answered)} made-up batches, the export's scaled actions are within {error:.1e} of the policy's."
    )


def _actions(runner: PolicyRunner, batch: Batch) -> Sequence[np.ndarray]:
    return runner.predict(requests_of(runner, batch))


def onnx_runner(
    origin: Origin, model: Model, seed: int, device: str, dtype: str | None, cuda_graphs: bool
) -> PolicyRunner:
    assert origin.folder is not None
    given = origin.request.model
    require(not dtype, "An ONNX export has the type that `export --dtype` gave it. Leave --dtype out.")
    require(not cuda_graphs, "--cuda-graphs is for a policy that Paddle runs. Leave it out.")
    for key in named_leaves(given):
        require(
            key in (*_ON_THE_HOST, model.steps_setting),
            f"model.{key} is built into an ONNX export. Give it to `export`, and leave it out here.",
        )
    graphs, example = Graphs(origin.folder, device), read_arrays(origin.folder / EXAMPLE)
    steps = getattr(model.config, model.steps_setting) if model.steps_setting in given else None
    policy = OnnxPolicy(graphs, model, example["scaled_actions"].tobytes(), steps)

    config = config_of(origin)
    stored = origin.family(config.model, origin.embodiments, tokenizer_source(config, origin)) if given else model
    as_exported = PolicyRunner(OnnxPolicy(graphs, stored, b""), stored, Pipeline(stored, stored.statistics))
    check_example(as_exported, example, graphs.manifest.dtype, origin.folder, graphs.provider)
    logger.info(f"{graphs.provider} gives the stored actions for the stored observation.")
    pipeline, embodiment = Pipeline(model, model.statistics), origin.request.robot.embodiment
    return PolicyRunner(policy, model, pipeline, seed, embodiment, overrides=given, checkpoint=origin.name)

"""Traces a whole policy, and writes its graphs with their manifest."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core import paths
from paddle_embodied.core.errors import require
from paddle_embodied.core.files import write_json
from paddle_embodied.core.model import Model, Offers
from paddle_embodied.nn.convolutions import Convolution
from paddle_embodied.nn.flow_policy import FlowPolicy
from paddle_embodied.nn.layers import Embedding, Linear
from paddle_embodied.onnx_export.files import write_graphs
from paddle_embodied.onnx_export.graph import Graph, Stage
from paddle_embodied.onnx_export.tracing import stand_in_batch, stand_in_weights, trace_step, tracing
from paddle_embodied.onnx_export.values import Value
from paddle_embodied.serving.onnx.policy import MANIFEST, STEP_X, TIMES, Manifest, chunking_of

MAX_STEPS = 32  # of --steps, besides the number that the policy is exported with


def write_policy(
    folder: Path, model: Model, policy: Any, read: Callable[[str], Any], batches: Sequence[Any], dtype: str
) -> None:
    """`policy` is built lazily, and is of no use afterwards. `batches` must differ in all the ways that requests do."""
    sampler = model.sampler_class(model.config) if model.sampler_class else None
    is_flow = isinstance(policy, FlowPolicy) and type(policy).predict is FlowPolicy.predict
    offers = Offers.of(policy)
    require(
        offers.chunking == chunking_of(model) if is_flow else not (offers.chunking or offers.guidance),
        "An export takes its real-time chunking from `FlowPolicy.predict` and model.rtc, and this policy has its own.",
    )
    configured = getattr(model.config, model.steps_setting, None)
    steps: Any = policy.inference_steps if is_flow else configured
    counts = [*range(1, MAX_STEPS + 1), steps] if steps == configured else [steps]
    times = {}
    if steps and (is_flow or sampler):
        times = {str(n): list(sampler.times(n) if sampler else _flow_times(policy, n)) for n in counts}
    step = "velocity" if is_flow else "denoise" if any(times.values()) else None
    visited = sorted({t for own in times.values() for t in (own[:-1] if is_flow else own)})

    graph, tables = Graph(len(batches)), dict[str, Any]()
    policy.eval()
    with tracing(graph):
        stand_in_weights(policy, read, _halved(policy) if dtype == "float16" else ())
        batch, leaves = stand_in_batch(batches)
        if step:
            x, context = Value(graph.input(STEP_X, [own.noise for own in batches], Stage.STEP)), policy.observe(batch)
            result, tables = trace_step(lambda t: getattr(policy, step)(x, t, context), visited)
        elif sampler:
            result = policy.observe(batch).node
        else:
            actions, memory = policy.predict(batch, None)
            require(memory is None, "A graph remembers nothing between calls. Give the family a `sampler_class`.")
            result = actions.node
    inputs = write_graphs(folder, graph, result, step)
    if step:
        np.savez(folder / TIMES, times=visited, **{name: table for name, table in tables.items() if name in inputs})
    manifest = Manifest(dtype, step, steps if step else None, times if step else {}, leaves)
    write_json(folder / MANIFEST, dataclasses.asdict(manifest))


def _flow_times(policy: FlowPolicy, steps: int) -> Sequence[float]:
    policy.inference_steps = steps
    return [float(t) for t in policy.times()]


def _halved(policy: Any) -> set[str]:
    """The weights that --dtype bfloat16 would narrow."""
    layers = [name for name, layer in policy.named_sublayers() if isinstance(layer, Linear | Embedding | Convolution)]
    return {f"{name}.weight" for name in layers if not any(paths.is_under(name, path) for path in policy.plan.float32)}

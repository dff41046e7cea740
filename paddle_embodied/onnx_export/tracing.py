"""Runs a policy on stand-ins, and says at which line it does something that a graph cannot."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_embodied import ops
from paddle_embodied.core.errors import UserError, brief, one_line, require
from paddle_embodied.core.trees import map_leaves, named_leaves
from paddle_embodied.onnx_export.forms import FORMS
from paddle_embodied.onnx_export.graph import Graph, Node, Stage
from paddle_embodied.onnx_export.paddle_forms import in_place_of_paddles
from paddle_embodied.onnx_export.values import TRACED, NoForm, Value, as_value
from paddle_embodied.ops import internals
from paddle_embodied.ops.exporting import using_forms
from paddle_embodied.serving.onnx.inputs import kind_of, tables_of
from paddle_embodied.serving.onnx.policy import STEP_TIME

WEIGHT = "weights."
_COMPARED_TIMES = 8  # at which the whole step is traced, to see that it is the same graph
_LIBRARIES = [Path(module.__file__ or "").parent for module in (paddle, np, ops)] + [Path(__file__).parent]


@contextlib.contextmanager
def tracing(graph: Graph) -> Iterator[None]:
    token = TRACED.set(graph)
    try:
        with paddle.no_grad(), ops.plain_forms(), using_forms(FORMS), in_place_of_paddles():
            yield
    except UserError:
        raise
    except Exception as error:  # a stand-in can fail in any way in code that does not expect it
        raise _refusal(error) from None
    finally:
        TRACED.reset(token)


def _refusal(error: Exception) -> UserError:
    frames = traceback.extract_tb(error.__traceback__)
    paths = [Path(frame.filename) for frame in frames]
    is_library = [any(map(path.is_relative_to, _LIBRARIES)) or "onnx" in path.parts[-2:] for path in paths]
    place = max(index for index, inside in enumerate(is_library) if not inside)
    called = [frame.name for frame in frames[place + 1 :] if frame.name not in ("call", "__call__")]
    what = str(error) if isinstance(error, NoForm) else f"this use of {(called or ['a tensor'])[0]} ({one_line(error)})"
    return UserError(
        f"There is no ONNX form for {what}, at {paths[place]}:{frames[place].lineno}:\n  {frames[place].line}\n"
        "Write it with the operations that docs/onnx.md lists, or move it into `observation_batch`."
    )


def stand_in_weights(policy: Any, read: Callable[[str], Any], halved: Collection[str]) -> None:
    """Those in `halved` are stored in float16."""
    names = {id(parameter): name for name, parameter in policy.named_parameters()}

    def stand_in(tensor: Any) -> Value:
        if id(tensor) not in names:  # a buffer
            return as_value(tensor.numpy())
        name = names[id(tensor)]
        stored = np.float16 if name in halved else np.float32
        weight = TRACED.get().weight(WEIGHT + name, tensor.shape, stored, functools.partial(read, name))
        return Value(weight).astype("float32")

    for layer in policy.sublayers(include_self=True):
        internals.replace_tensors(layer, stand_in)


class _Varying:
    """A value on the host, such as a count or a text, that differs from batch to batch. It cannot be used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, *_: Any) -> Any:
        raise NoForm(f"the batch's `{self._name}`, which is no array and differs from batch to batch")

    __bool__ = __eq__ = __index__ = __iter__ = __getitem__ = __str__ = __getattr__


def stand_in_batch(batches: Sequence[Any]) -> tuple[Any, dict[str, str | None]]:
    """With a stand-in for each array and table. Also gives `Manifest.leaves`."""
    graph, named = TRACED.get(), [named_leaves(batch) for batch in batches]
    uneven = {name for own in named for name in own.keys() ^ named[0].keys()}
    require(not uneven, f"One graph cannot take this policy's batches, of which only some have {brief(uneven)}.")
    stand_ins: list[Any] = []
    kinds: dict[str, str | None] = {}
    for name, first in named[0].items():
        leaves = [own[name] for own in named]
        kinds[name] = kind_of(first) if len(set(map(kind_of, leaves))) == 1 else None
        if kinds[name] is None:
            stand_ins.append(_Varying(name))
        elif isinstance(first, np.ndarray):
            stand_ins.append(Value(graph.input(name, leaves)))
        elif tables := tables_of(first):
            parts = zip(tables._fields, zip(*map(tables_of, leaves), strict=True), strict=True)
            stand_ins.append(type(tables)(*(Value(graph.input(f"{name}.{part}", arrays)) for part, arrays in parts)))
        else:
            stand_ins.append(first)
    remaining = iter(stand_ins)
    return map_leaves(lambda _: next(remaining), batches[0]), kinds


class _Enough(BaseException):
    """Ends a trace that has made all the constants that were wanted of it."""


def trace_step(step: Callable[[float], Value], times: Sequence[float]) -> tuple[Node, dict[str, np.ndarray]]:
    """The result of one step at any time, and by input a table with a row for each time.

    The time is a number on the host. Whichever constants the step makes of it become inputs.
    """
    graph = TRACED.get()

    def traced(t: float, on_constant: Callable[[int, np.ndarray], Node | None]) -> Node | None:
        places = iter(range(2**62))
        graph.on_constant = lambda array: on_constant(next(places), array)
        try:
            return step(t).node
        except _Enough:
            return None
        finally:
            graph.on_constant = lambda array: None

    def constants(t: float, last: int | None = None) -> list[np.ndarray]:
        found: list[np.ndarray] = []

        def note(place: int, array: np.ndarray) -> None:
            found.append(array)
            if place == last:
                raise _Enough

        traced(t, note)
        return found

    compared = [times[index] for index in np.unique(np.linspace(0, len(times) - 1, _COMPARED_TIMES).astype(int))]
    by_place = enumerate(zip(*map(constants, compared), strict=False))
    varying = [place for place, (first, *others) in by_place if not all(np.array_equal(first, x) for x in others)]

    def as_input(place: int, array: np.ndarray) -> Node | None:
        if place not in varying:
            return None
        return graph.input(f"{STEP_TIME}{varying.index(place)}", [array] * graph.examples, Stage.STEP)

    result, *others = {traced(t, as_input) for t in compared}
    require(not others, "One graph cannot hold this policy's denoising step, whose operations depend on the time.")
    assert result is not None
    rows = [constants(t, varying[-1]) for t in times] if varying else []
    return result, {f"{STEP_TIME}{i}": np.stack([row[place] for row in rows]) for i, place in enumerate(varying)}

"""A traced pass, ready to run: every buffer has a place, and every argument is an address or a number."""

import array
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.cpu.blocks.placeholders import Buffer, Placeholder
from paddle_embodied.ops.cpu.blocks.trace import Trace

_LINE = 16  # floats in a cache line, at which each buffer starts


def floats_for(buffer: Buffer) -> int:
    return -(-buffer.elements // _LINE) * _LINE


def allocate(floats: int) -> np.ndarray:
    """Not by Paddle. Before glibc 2.38 its aligned blocks do not fit their own holes, and these large ones add up."""
    room = np.empty(floats + _LINE, np.float32)
    return room[-room.ctypes.data // 4 % _LINE :][:floats]


class _Taken(NamedTuple):
    start: int
    end: int
    last_use: int


def lay_out(
    uses: Sequence[Sequence[Buffer]], temporaries: Collection[Buffer], tenants: Mapping[Buffer, int]
) -> dict[Buffer, int]:
    """The float at which each temporary starts. `uses` has the buffers of each kernel.

    `tenants` are there from the start, at negative places, in another tensor that ends at 0. Their room is reused.
    """
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    taken = [_Taken(start, start + floats_for(item), last_use.get(item, -1)) for item, start in tenants.items()]
    taken.append(_Taken(0, 0, len(uses)))  # so that nothing lies across the two tensors
    lowest, starts = min(tenants.values(), default=0), dict[Buffer, int]()
    for index, buffers in enumerate(uses):
        taken = [span for span in taken if span.last_use >= index]
        for buffer in buffers:
            if buffer in temporaries and buffer not in starts:
                starts[buffer] = start = _first_gap(taken, lowest, floats_for(buffer))
                taken.append(_Taken(start, start + floats_for(buffer), last_use[buffer]))
    return starts


def _first_gap(taken: Sequence[_Taken], start: int, floats: int) -> int:
    for span in sorted(taken):
        if start + floats <= span.start:
            break
        start = span.end
    return start


Place = tuple[int, int]  # which of the tensors that `run` is given, and how many bytes into it
_SCRATCH, _NOTHING = -2, -1  # the places that `run` adds itself
_CALL = np.dtype(
    [("kernel", "i8"), ("may_refuse", "i8"), ("tensors", "i8", 24), ("offsets", "i8", 24), ("doubles", "f8", 8)]
)


class KernelList:
    def __init__(self, trace: Trace, places: Mapping[Buffer, Place], spent: int = _NOTHING) -> None:
        """A buffer that `places` lacks is temporary. Those share a scratch tensor, and what is done with in `spent`."""
        tenants = {buffer: offset // 4 for buffer, (tensor, offset) in places.items() if tensor == spent}
        size = max((start + floats_for(buffer) for buffer, start in tenants.items()), default=0)
        tenants = {buffer: start - size for buffer, start in tenants.items()}
        starts = lay_out(trace.uses(), trace.made - places.keys(), tenants)
        self._scratch_floats = max([1, *(start + floats_for(buffer) for buffer, start in starts.items())])
        places = dict(places)
        for buffer, start in starts.items():
            places[buffer] = (_SCRATCH, 4 * start) if start >= 0 else (spent, 4 * (size + start))
        self._constants: list[Any] = []  # kept alive, since the arguments have their addresses
        self.calls, self.names = np.zeros(len(trace.calls), _CALL), [call.name for call in trace.calls]
        self._refusals, self._address = [call.refusal for call in trace.calls], self.calls.ctypes.data
        for row, (name, arguments, refusal) in zip(self.calls, trace.calls, strict=True):
            doubles = [item for item in arguments if isinstance(item, float)]
            integers = [
                places[item.buffer] if isinstance(item, Placeholder) else (_NOTHING, self._constant(item))
                for item in arguments
                if not isinstance(item, float)
            ]
            row["kernel"], row["may_refuse"] = native.address_of_kernel(name), bool(refusal)
            row["tensors"][: len(integers)], row["offsets"][: len(integers)] = zip(*integers, strict=True)
            row["doubles"][: len(doubles)] = doubles

    def _constant(self, argument: Any) -> int:
        if not isinstance(argument, Tensor | np.ndarray):
            return 0 if argument is None else argument
        return native.address_of(argument, self._constants)

    def run(self, tensors: Sequence[Tensor | np.ndarray | None]) -> None:
        alive: list[Any] = []
        with_own = (allocate(self._scratch_floats), None, *tensors)
        starts = array.array("q", [0 if item is None else native.address_of(item, alive) for item in with_own])
        first = starts.buffer_info()[0] - _SCRATCH * starts.itemsize
        done = native.kernel("run_kernels", 3, ())(self._address, len(self.names), first)
        if done < len(self.names):
            raise ValueError(self._refusals[done])

"""Between NumPy arrays and tensors, bfloat16 included."""

import contextlib
import contextvars
import functools
import mmap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.core.trees import map_leaves
from paddle_embodied.ops import devices, internals
from paddle_embodied.ops.exporting import exportable

_LEAST_MAPPED = 1 << 24  # bytes. Smaller holes are soon filled again
_CONSTANTS = 256  # that stay on the device
# An accelerator's int32 vector may have an array of this name, so that the host can read it without waiting.
HOST_VALUES = "host_values"
_kept: contextvars.ContextVar[list[Tensor] | None] = contextvars.ContextVar("kept", default=None)


def to_array(tensor: Tensor) -> np.ndarray:
    """This rank's values. A float32 CPU tensor shares its memory with the result."""
    tensor = internals.local(tensor).detach().contiguous()
    if not tensor.place.is_cpu_place():
        # `numpy()` of a window would fetch all the memory behind it, and on CUDA would not wait for the right stream.
        tensor = tensor.cpu()
    if tensor.dtype == paddle.float32 and 0 not in tensor.shape:
        return np.from_dlpack(tensor)
    return tensor.numpy().view(ml_dtypes.bfloat16) if tensor.dtype == paddle.bfloat16 else tensor.numpy()


def to_floats(values: Sequence[Tensor | float]) -> list[float]:
    """This rank's scalars. Those on an accelerator come in one copy, so the host waits only once."""
    own = [internals.local(value).detach() if isinstance(value, Tensor) else value for value in values]
    remote = {i: value for i, value in enumerate(own) if isinstance(value, Tensor) and not value.place.is_cpu_place()}
    if remote:
        joined = paddle.concat([value.astype("float32").reshape([1]) for value in remote.values()])
        for place, value in zip(remote, to_array(joined).tolist(), strict=True):
            own[place] = value
    return [float(value) for value in own]


def passing_buffer(count: int, dtype: str) -> Tensor:
    """A CPU's buffer that goes back to the system when freed. In the heap, small tensors would settle in its hole."""
    if dtype != "float32" or 4 * count < _LEAST_MAPPED:
        return paddle.empty([count], dtype)
    pages = mmap.mmap(-1, 4 * count, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return paddle.from_dlpack(np.frombuffer(pages, np.float32))


def is_recording() -> bool:
    """Whether a CUDA graph is being recorded."""
    return _kept.get() is not None


@exportable
def to_tensor(array: np.ndarray, is_batch: bool = False) -> Tensor:
    """On this rank's device. The host does not wait for a copy to a GPU, unless it is of a large weight."""
    if is_recording():  # the graph would read host memory that is freed after its first replay
        raise RuntimeError("a pass sends an array to the device, which a CUDA graph cannot record")
    if array.dtype == ml_dtypes.bfloat16:
        array = np.ascontiguousarray(array).view(np.uint16)  # which Paddle reads as bfloat16
    elif array.dtype == np.uint16:
        array = array.astype(np.int32)
    device = devices.current()
    tensor = device.upload(array, is_batch)
    if device.is_accelerator and array.dtype == np.int32 and array.ndim == 1:
        setattr(tensor, HOST_VALUES, array)
    return tensor


@exportable
def constant(array: np.ndarray) -> Tensor:
    """For an index or a table that a pass makes again and again: it is sent to the device once. Never change it."""
    return _shared(_uploaded(array.tobytes(), array.dtype, array.shape, paddle.get_device()))


def filled(shape: tuple[int, ...], value: float, dtype: Any = paddle.float32) -> Tensor:
    """As `constant`, for a small table of one value."""
    return _shared(_filled(shape, value, dtype, paddle.get_device()))


def _shared(tensor: Tensor) -> Tensor:
    if (kept := _kept.get()) is not None:
        kept.append(tensor)
    return tensor.detach()


@functools.lru_cache(_CONSTANTS)
def _uploaded(values: bytes, dtype: np.dtype, shape: tuple[int, ...], device: str) -> Tensor:
    return to_tensor(np.frombuffer(values, dtype).reshape(shape).copy())


@functools.lru_cache(_CONSTANTS)
def _filled(shape: tuple[int, ...], value: float, dtype: Any, device: str) -> Tensor:
    return to_tensor(np.full(shape, value, np.float32)).astype(dtype)


@contextlib.contextmanager
def keeping_constants() -> Iterator[list[Tensor]]:
    """Lists those used in the block. A CUDA graph reads their memory, and must keep it alive."""
    token = _kept.set(kept := list[Tensor]())
    try:
        yield kept
    finally:
        _kept.reset(token)


def to_tensors(tree: Any) -> Any:
    """The nest with each numeric array as a tensor."""

    def convert(value: Any) -> Any:
        is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "fiub"
        return to_tensor(value, is_batch=True) if is_numeric else value

    return map_leaves(convert, tree)


def upload_ahead(batches: Iterable[Any]) -> Iterator[Any]:
    """As tensors, each sent to the device before the one ahead of it is used."""
    ready: list[Any] = []
    for batch in batches:
        ready.append(to_tensors(batch))
        if len(ready) > 1:
            yield ready.pop(0)
    yield from ready

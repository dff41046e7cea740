"""openpi's wire format: msgpack, with arrays as maps under byte-string keys."""

from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from paddle_embodied.core.errors import UserError

MAX_ITEMS = 65_536  # in one list or map
MAX_CONTAINERS = 4096  # lists and maps in one message


def _encode(value: Any) -> dict[bytes, Any]:
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OVc":
        return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    raise UserError(f"A {type(value).__name__} cannot be sent. Use numbers, text, lists, maps and numeric arrays.")


def plain_dtype(name: Any) -> np.dtype:
    if not isinstance(name, str) or len(name) > 16 or np.dtype(name).kind not in "biufUS":
        raise ValueError("an array must hold numbers or text")
    return np.dtype(name)


def _decode(value: dict) -> Any:
    if b"__npgeneric__" in value:
        return value[b"data"]
    if b"__ndarray__" not in value:
        return value
    array = np.frombuffer(value[b"data"], plain_dtype(value[b"dtype"])).reshape(value[b"shape"])
    return array.item() if array.dtype.kind in "US" and array.size == 1 else array


def pack(message: Any) -> bytes:
    return msgpack.packb(message, default=_encode)


def unpack(raw: bytes, decode: Callable[[dict], Any] = _decode) -> Any:
    """`decode` turns a map that stands for an array into one."""
    budget = MAX_CONTAINERS

    def counted(container: Any) -> Any:
        nonlocal budget
        budget -= 1 + len(container) // 64  # or a few megabytes could unfold into gigabytes of objects
        if budget < 0:
            raise ValueError("it holds too many lists and maps; send arrays")
        return container

    limits = {"max_array_len": MAX_ITEMS, "max_map_len": MAX_ITEMS}
    try:
        return msgpack.unpackb(raw, object_hook=lambda value: decode(counted(value)), list_hook=counted, **limits)
    except (ValueError, TypeError, KeyError, SyntaxError, OverflowError, msgpack.UnpackException) as error:
        raise UserError(
            f"The message is not valid msgpack with arrays: {str(error)[:200] or type(error).__name__}."
        ) from None

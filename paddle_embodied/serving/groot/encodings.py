"""Isaac-GR00T's two ways to put an array in msgpack. Both are read here, as its libraries would unpickle objects."""

import io
import tokenize
from collections.abc import Iterable
from typing import Any, Literal

import msgpack
import numpy as np

from paddle_embodied.serving import wire

Encoding = Literal["npy", "msgpack_numpy"]
_HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


def _from_npy(content: bytes) -> np.ndarray:
    """`np.load` would first allocate whatever size the header claims."""
    file = io.BytesIO(content)
    try:
        shape, is_fortran, dtype = _HEADER_READERS[np.lib.format.read_magic(file)](file)
    except (tokenize.TokenError, RecursionError, IndexError):
        raise ValueError("the header of an array is damaged") from None
    values = np.frombuffer(content, wire.plain_dtype(dtype.str), offset=file.tell())
    return values.reshape(shape, order="F" if is_fortran else "C")


def unpack(raw: bytes) -> tuple[Any, Encoding]:
    """The message, and the encoding to answer in."""
    encoding: Encoding = "npy"

    def decode(value: dict) -> Any:
        nonlocal encoding
        if "__ndarray_class__" in value:
            return _from_npy(value["as_npy"])
        if b"nd" not in value:
            return value
        encoding = "msgpack_numpy"
        values = np.frombuffer(value[b"data"], wire.plain_dtype(value[b"type"]))
        return values.reshape(value[b"shape"]) if value[b"nd"] else values.item()

    return wire.unpack(raw, decode), encoding


def pack(message: Any, encoding: Encoding = "npy") -> bytes:
    def encode(array: np.ndarray) -> dict:
        if encoding == "msgpack_numpy":
            return {
                b"nd": True,
                b"type": array.dtype.str,
                b"kind": b"",
                b"shape": array.shape,
                b"data": array.tobytes(),
            }
        file = io.BytesIO()
        np.save(file, array, allow_pickle=False)
        return {"__ndarray_class__": True, "as_npy": file.getvalue()}

    return msgpack.packb(message, default=encode)


def modality_config(keys: list[str], offsets: Iterable[int]) -> dict[str, Any]:
    """It has the markers of both encodings, as the request for it holds no array that would show the client's."""
    config = {"modality_keys": keys, "delta_indices": list(offsets)}
    return {"__ModalityConfig_class__": True, "__ModalityConfig__": True, "as_json": config}

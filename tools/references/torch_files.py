"""Stores small files as `torch.save` writes them, for the tests of the reader."""

import argparse
import io

import numpy as np
import torch
from common import store

from unittests.named_values import normal

DTYPES = ("float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")


def saved(value: object, **options: object) -> np.ndarray:
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return np.frombuffer(buffer.getvalue(), np.uint8)


def main() -> None:
    base = torch.from_numpy(normal("base", 4, 6))
    layer = torch.nn.Linear(6, 4)
    layer.load_state_dict({"weight": base, "bias": base[:, 0]})
    views = {"turned": base.T, "window": base[1:3, 2::2], "repeated": base[0].expand(3, 6), "scalar": base[2, 3]}
    views |= {"empty": base[:0], "parameter": torch.nn.Parameter(base * 2)}
    typed = {name: (base.abs() * 20).to(getattr(torch, name)) for name in DTYPES}
    notes = {"step": 2**40, "rate": 0.1, "dtype": torch.bfloat16, "size": base.shape, "device": base.device, "no": None}
    nested = {"model": {"layer": layer.state_dict(), "views": views}, "typed": typed, "list": [base], **notes}
    expected = {f"model.layer.{name}": item for name, item in layer.state_dict().items()} | {"list.0": base}
    expected |= {f"model.views.{name}": item for name, item in views.items()}
    expected |= {f"typed.{name}": item for name, item in typed.items()}
    files = {
        "nested": saved(nested),
        "protocol4": saved(nested, pickle_protocol=4),
        "plain": saved(layer.state_dict()),
        "wrapped": saved({"state_dict": layer.state_dict(), "optimizer": {0: base}}),
        "old": saved(layer.state_dict(), _use_new_zipfile_serialization=False),
        "module": saved(layer),
        "arguments": saved({"weight": base, "arguments": argparse.Namespace(rate=0.1)}),
    }
    store("torch_files", files | {f"expected/{name}": item.double() for name, item in expected.items()})


if __name__ == "__main__":
    main()

"""Opens a graph on the provider that `--device` names, and on no other."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

from paddle_embodied.core.errors import UserError, brief, one_line, require

_SUFFIX = "ExecutionProvider"
_REMOTE = "Azure"  # it is in every build, and computes nothing itself
_OTHER_NAMES = {"gpu": "cuda"}
# These would otherwise round a float32 graph's products to fewer bits.
_OPTIONS: dict[str, dict[str, Any]] = {"CUDA": {"use_tf32": 0}, "OpenVINO": {"device_type": "CPU", "precision": "FP32"}}
_ERRORS_ONLY = 3


def import_runtime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its builds report to their maker unless told before import
    try:
        import onnxruntime
    except ModuleNotFoundError:
        raise UserError("This needs ONNX Runtime. In the checkout, run: pip install -e '.[onnx]'") from None
    return onnxruntime


def choose_provider(device: str) -> tuple[str, dict[str, Any]]:
    """`auto` is CUDA where the runtime has it, and otherwise the CPU."""
    found = [name.removesuffix(_SUFFIX) for name in import_runtime().get_available_providers()]
    names = {name.lower(): name for name in found if name != _REMOTE}
    kind, _, which = device.strip().lower().partition(":")
    kind = ("cuda" if "cuda" in names else "cpu") if kind == "auto" else _OTHER_NAMES.get(kind, kind)
    require(
        kind in names and not (kind == "cpu" and which),
        f"--device {device} is not among the providers of this ONNX Runtime: {brief(names)}. Choose one of those, or "
        "install the runtime's build for your device, as docs/onnx.md says.",
    )
    chosen = {"device_type": which.upper()} if kind == "openvino" else {"device_id": which}
    return names[kind] + _SUFFIX, _OPTIONS.get(names[kind], {}) | (chosen if which else {})


def open_session(path: Path, device: str) -> Any:
    runtime, (provider, options) = import_runtime(), choose_provider(device)
    settings = runtime.SessionOptions()
    settings.log_severity_level = _ERRORS_ONLY
    settings.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # the other graph needs the cores next
    try:
        session = runtime.InferenceSession(path, settings, [(provider, options)], enable_fallback=False)
    except Exception as error:  # its errors have no base of their own
        raise UserError(f"{provider} cannot open {path}: {one_line(error)} Check that the folder is whole.") from None
    require(
        session.get_providers()[0] == provider,
        f"{provider} did not start; its message is above. Install the libraries that it needs, or give --device cpu.",
    )
    return session

"""Fine-tune, serve and evaluate robot foundation models on PaddlePaddle."""

import importlib
import sys
from typing import Any

from paddle_embodied.core import exposure

__version__ = "0.2.0"

# Resolved on first use, so that the command line and the client start without Paddle.
_HOMES = {
    "UserError": "core.errors",
    "export": "api",
    "load_config": "api",
    "load_policy": "api",
    "open_dataset": "api",
    "precompute": "api",
    "register_benchmark": "core.registry",
    "register_model": "core.registry",
    "register_reader": "core.registry",
    "register_trainer": "core.registry",
    "register_update_rule": "distributed.sharding.update_rules",
    "train": "api",
}
__all__ = sorted(_HOMES)
if exposure.is_launched():
    exposure.prepare_rank()
if "paddle.distributed" in sys.modules:  # so that Paddle's own `enable_auto_dp()` is ours from here on
    importlib.import_module(f"{__name__}.distributed")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

"""Auto-DP: data parallelism in which ranks never talk about the batch.

Import it in place of `paddle.distributed`. Names that are not defined here are Paddle's.
"""

import functools
import importlib
from typing import Any

import paddle.distributed

from paddle_embodied.core import exposure
from paddle_embodied.ops import internals

# Resolved on first use, so that the trainer loads nothing of `scripts`.
_NAMES = {
    "scripts.interception": "on_local_tensors",
    "sharding.saving": "full_state_dict load_state_dict save_state_dict",
    "scripts.scalars": "barrier global_count global_mean local",
    "scripts.spellings": "enable_auto_dp disable_auto_dp fully_shard shard_dataloader shard_layer shard_optimizer "
    "shard_scaler whole_weights",
    "sharding.optimizer": "ShardedOptimizer",
    "sharding.rule_optimizer": "Muon RuleOptimizer",
    "sharding.stages": "ShardingStage0 ShardingStage1 ShardingStage2 ShardingStage3",
    "sharding.update_rules": "UpdateRule register_update_rule",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name in ("comm", "sharding", "scripts"):  # Paddle has a `sharding` too
        return importlib.import_module(f"{__name__}.{name}")
    return getattr(
        importlib.import_module(f"{__name__}.{_MODULES[name]}") if name in _MODULES else paddle.distributed, name
    )


if exposure.is_launched():
    # Also now, since a script may have started the ranks before it imported this.
    _confine_store = functools.partial(exposure.confine_listener, *exposure.master_address())
    _confine_store()
    internals.after_opening_store(_confine_store)
# Paddle's own `enable_auto_dp()` would sum the ranks' gradients.
internals.redirect_paddle_auto_dp(lambda: importlib.import_module(f"{__name__}.scripts.spellings").ensure_enabled())

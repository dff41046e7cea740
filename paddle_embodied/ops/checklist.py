"""Lists every operation's self-check, for `doctor` and for the start of a training run."""

from paddle_embodied.ops.activation import GATED_ACTIVATION_CHECK
from paddle_embodied.ops.attention import CPU_ATTENTION_CHECK, FLASH_CHECKS
from paddle_embodied.ops.feed_forward import FEED_FORWARD_CHECK, GELU_PRODUCT_CHECK
from paddle_embodied.ops.gpu.norm import SHIFTED_NORM_CHECK
from paddle_embodied.ops.linear import LINEAR_CHECK
from paddle_embodied.ops.norm import GATED_RESIDUAL_CHECK, LAYER_NORM_CHECK, RMS_NORM_CHECK
from paddle_embodied.ops.optimizer import ADAMW_CHECK
from paddle_embodied.ops.projections import PROJECTIONS_CHECK
from paddle_embodied.ops.rotary import ROTARY_CHECK
from paddle_embodied.ops.self_check import passes

_ON_BOTH = (LINEAR_CHECK, RMS_NORM_CHECK, LAYER_NORM_CHECK, GATED_ACTIVATION_CHECK, ROTARY_CHECK, ADAMW_CHECK)
CPU_CHECKS = (PROJECTIONS_CHECK, FEED_FORWARD_CHECK, CPU_ATTENTION_CHECK, GATED_RESIDUAL_CHECK, *_ON_BOTH)
FUSED_CHECKS = (*_ON_BOTH, GELU_PRODUCT_CHECK, SHIFTED_NORM_CHECK, *FLASH_CHECKS)


def check_fused_operations(backward: bool = True) -> list[str]:
    """Checks every fused operation now. Returns the failed.

    Otherwise each is checked on its first use. Inside a recomputed block that goes wrong, because the block would
    count the check's tensors as its own.
    """
    failed = [check for check in FUSED_CHECKS if not passes(check, backward)]
    for check in failed:
        passes(check, False)  # frozen layers and validations may still use it
    return [check.name for check in failed]

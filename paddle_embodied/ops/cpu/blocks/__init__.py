"""A transformer block as one operation on a CPU, so that Python and autograd are paid once for the whole block.

The block's own code is run once on placeholders, which lists the kernels of its forward and backward passes. Every
block of the same kind, on inputs of the same shapes, then runs those lists. docs/architecture.md has the rules.
"""

from paddle_embodied.ops.cpu.blocks.descriptions import unchanging_layers
from paddle_embodied.ops.cpu.blocks.running import separate_operations, whole_block, whole_stack
from paddle_embodied.ops.cpu.blocks.signatures import KEPT_RESULTS, Untraceable

__all__ = ["KEPT_RESULTS", "Untraceable", "separate_operations", "unchanging_layers", "whole_block", "whole_stack"]

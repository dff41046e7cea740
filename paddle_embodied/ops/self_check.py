"""Compares a fast operation with its plain form, forward and backward, on small random inputs.

Each operation defines its own `SelfCheck`. An accelerator's fused operation runs only after its check has passed.
"""

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.core.errors import one_line
from paddle_embodied.ops import devices, precision
from paddle_embodied.ops.cpu import native

HALF_TYPES = precision.HALF_TYPES  # the checks run in the first
TOKENS, WIDTH = 320, 512  # the shape of a check's two inputs
DIFFERS = "off by"  # how the fault of an operation that runs, but is wrong, begins
_FULL_TOLERANCE, _HALF_TOLERANCE = 1e-3, 4e-2


def is_on_accelerator(x: Tensor) -> bool:
    return not x.place.is_cpu_place()


@dataclass
class _RunningCheck:
    check: "SelfCheck"
    was_reached: bool = False


_running: contextvars.ContextVar[_RunningCheck | None] = contextvars.ContextVar("running_check", default=None)


@dataclass(frozen=True, eq=False)
class SelfCheck:
    name: str
    exercise: Callable[[Tensor, Tensor], list[Tensor]]  # calls the operation on two [TOKENS, WIDTH] tensors
    float32_only: bool = False
    has_backward: bool = True  # if not, the operation must ask only where no gradient is needed

    def allows(self, x: Tensor) -> bool:
        """Whether the fused operation may take `x`. The first call runs the check."""
        if not is_on_accelerator(x) or native.is_plain() or 0 in x.shape:
            return False
        running = _running.get()
        if running is None:
            return passes(self, paddle.is_grad_enabled())
        if running.check is not self:
            return False
        running.was_reached = True
        return True

    @contextlib.contextmanager
    def alone(self) -> Iterator[_RunningCheck]:
        """Inside this block this fused operation runs unchecked, and no other runs at all."""
        running = _RunningCheck(self)
        token = _running.set(running)
        try:
            yield running
        finally:
            _running.reset(token)

    def fault(self, dtype: Any = paddle.float32, backward: bool = True) -> str:
        """How the fast form differs from the plain one, or an empty string if they agree."""
        backward = backward and self.has_backward
        try:
            with native.plain_forms():
                wanted = self._outputs_and_gradients(paddle.float32, backward)
            with native.plain_forms(False):
                found = self._outputs_and_gradients(dtype, backward)
            error = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, wanted, strict=True)])
        except Exception as failure:  # a missing kernel raises one of several kinds
            return f"{type(failure).__name__}: {one_line(failure)}"
        tolerance = _FULL_TOLERANCE if dtype == paddle.float32 else _HALF_TOLERANCE
        return "" if error < tolerance else f"{DIFFERS} {error:.1e}"

    def fault_of_fused(self, backward: bool = True) -> str:
        device = devices.current()
        in_float32 = self.float32_only or (device.is_accelerator and not device.has_bfloat16())
        with self.alone() as running:
            fault = self.fault(paddle.float32 if in_float32 else HALF_TYPES[0], backward)
        if not fault and not running.was_reached:
            return "its check never called it"
        return fault

    def _outputs_and_gradients(self, dtype: Any, backward: bool) -> list[np.ndarray]:
        arrays = np.random.default_rng(0).standard_normal((2, TOKENS, WIDTH), np.float32)
        inputs = [paddle.to_tensor(array) for array in arrays]
        for x in inputs:
            x.stop_gradient = not backward
        with paddle.enable_grad(), precision.in_float32():
            outputs = [output.astype("float32") for output in self.exercise(*(x.astype(dtype) for x in inputs))]
            if not outputs[0].stop_gradient:
                loss = paddle.add_n([output.sin().sum() for output in outputs])
                outputs += paddle.grad(loss, inputs)
        return [output.numpy() for output in outputs]


verdicts: dict[tuple[SelfCheck, bool], bool] = {}


def passes(check: SelfCheck, backward: bool) -> bool:
    """Runs a fused operation's check once, and warns if it fails. Some GPUs have only the forward pass of one."""
    if (check, backward) not in verdicts:
        fault = check.fault_of_fused(backward)
        verdicts[check, backward] = not fault
        if fault:
            where = "in training" if backward else "without gradients"
            message = f"The fused {check.name} failed its check {where} ({fault}), so plain Paddle runs."
            logging.getLogger(__name__).warning(message)
        else:
            verdicts.setdefault((check, False), True)
    return verdicts[check, backward]

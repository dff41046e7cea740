"""Measures a model's activations without computing or allocating it.

One made-up sample goes through the real forward pass, with the kernels skipped. Their results are allocated but never
written, so the operating system gives them no real memory. All the weights share one such buffer. Where several blocks
are alike, only the first runs.
"""

import functools
import math
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied.core import paths
from paddle_embodied.core.encoders import Encode, Pending
from paddle_embodied.core.model import Model
from paddle_embodied.core.processors import Batch, EpisodeProcessor
from paddle_embodied.core.sample import Draw, Robot, Sample
from paddle_embodied.core.trees import leaves
from paddle_embodied.ops import internals, precision
from paddle_embodied.ops.activation import ACTIVATIONS
from paddle_embodied.ops.arrays import to_tensors
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.graphs import shapes_of
from paddle_embodied.robots.statistics import Summary
from paddle_embodied.transforms.pipeline import Pipeline

# Autocast narrows the inputs and the results of these.
_BFLOAT16_KERNELS = {"linear_forward", "attention_forward", "activation", "norm_forward", "residual_forward"}
_BFLOAT16_KERNELS |= {"depthwise", "channel_attention_forward"}
_SILU = list(ACTIVATIONS).index("silu")
_INSTRUCTION = "pick up the black bowl next to the plate and place it on the stove"
_STEPS_LEFT = range(100_000, 100_128)  # far from the end of an episode. A clip's length may depend on them


def longest_batch(model: Model) -> Batch:
    """One sample of the costliest robot and window."""
    family = model.episodes
    choices = (
        (robot, window)
        for robot in family.robots.values()
        for left in _STEPS_LEFT
        for window in family.windows(robot, left)
    )
    robot, window = max(choices, key=lambda choice: family.cost(*choice))
    rng = np.random.default_rng(0)
    sample = Sample(
        images={
            camera: np.zeros((len(window.frames), *_frame_size(family, robot, camera), 3), np.uint8)
            for camera in robot.cameras
        },
        state=rng.random((len(window.states), robot.state_dim), np.float32) if robot.state_dim else None,
        actions=rng.random((len(window.actions), robot.action_dim), np.float32),
        instruction=_INSTRUCTION,
        embodiment=robot.embodiment,
        frame_valid=np.ones(len(window.frames), bool),
        action_valid=np.ones(len(window.actions), bool),
        extras={"window": window},
        state_valid=np.ones(len(window.states), bool),
        present_row=window.present_row,
    )
    statistics = {name: _statistics(family, other, len(window.actions)) for name, other in family.robots.items()}

    def features(pending: Pending) -> np.ndarray:
        return np.zeros(model.encoders[pending.encoder].feature_shape(pending.inputs), np.float32)

    transformed = Pipeline(model, statistics).apply(sample, None)[0]
    return family.collate([Encode(features).apply(transformed, None)], [Draw(0, 0)])


def _frame_size(family: EpisodeProcessor, robot: Robot, camera: str) -> tuple[int, ...]:
    return tuple((family.resize(robot, camera) or robot.cameras[camera])[:2])


def _statistics(family: EpisodeProcessor, robot: Robot, steps: int) -> dict[str, Summary]:
    """Of the columns that are left after the action transforms."""
    rng = np.random.default_rng(0)
    sample = Sample(state=rng.random((1, robot.state_dim)), actions=rng.random((steps, robot.action_dim)))
    for step in family.action_transforms(robot):
        sample = step.apply(sample, None)
    shapes = {
        "state": sample.present_state.shape,
        "action": sample.targets[0].shape,
        "action_by_step": sample.targets.shape,
    }
    return {name: Summary.of(np.stack([np.zeros(shape), np.ones(shape)])) for name, shape in shapes.items()}


class Activations(NamedTuple):
    """Bytes for one sample."""

    kept: int  # from the forward pass for the backward pass
    largest_block: int  # what one block needs while it runs


class _Receipt:
    """Stands for a saved tensor. Paddle drops it at once if no gradient will pass that way, as in a frozen layer."""

    def __init__(self, address: int) -> None:
        self.address = address


class _SavedTensors:
    """What some part of the model saves for its backward pass."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}  # by address. They are kept alive so that no address is reused
        self.narrow: dict[int, Tensor] = {}  # that would be bfloat16
        self.extra = 0  # bytes that an accelerator saves and our CPU kernels do not
        self.receipts: weakref.WeakSet[_Receipt] = weakref.WeakSet()

    def size(self, still_held: bool = False) -> int:
        addresses = self.tensors.keys() & {item.address for item in self.receipts} if still_held else self.tensors
        return self.extra + sum(_bytes(self.tensors[key]) // (1 + (key in self.narrow)) for key in addresses)


class _ActivationCounter:
    def __init__(self, weights: Tensor, on_accelerator: bool, in_bfloat16: bool) -> None:
        self.on_accelerator, self.in_bfloat16 = on_accelerator, in_bfloat16
        self.weights = {weights.data_ptr(): weights}  # and copies of their rows, which do not grow with the batch
        self.saved = _SavedTensors()
        self.blocks: dict[Any, tuple[Any, int]] = {}
        self.in_blocks = self.largest_block = self.frozen_peak = 0

    def save(self, tensor: Tensor) -> _Receipt:
        receipt = _Receipt(tensor.data_ptr() if internals.has_memory(tensor) else 0)
        if receipt.address and receipt.address not in self.weights:
            self.saved.tensors[receipt.address] = tensor.detach()
            self.saved.receipts.add(receipt)
        return receipt

    def note_kernel(self, name: str, *arguments: Any) -> None:
        """Works out, from a call of one of our CPU kernels, what an accelerator would save in its place."""
        tensors = [item for item in arguments if isinstance(item, Tensor)]
        if name == "pick_rows" and tensors[0].data_ptr() in self.weights:
            self.weights[tensors[1].data_ptr()] = tensors[1].detach()
        if not self.on_accelerator or not tensors:
            return
        if self.in_bfloat16 and name in _BFLOAT16_KERNELS:
            self.saved.narrow |= {item.data_ptr(): item.detach() for item in tensors}
        x = tensors[0]
        if x.stop_gradient:
            return
        is_narrow = x.data_ptr() in self.saved.narrow
        has_unfused_gate = name == "activation" and arguments[1] is not None and arguments[-1] != _SILU
        if has_unfused_gate or (name == "norm_forward" and arguments[3] is not None):  # a product saves its factor
            self.saved.extra += _bytes(x) // (1 + is_narrow)
        elif name == "dropout":  # a mask of one byte for each value
            self.saved.extra += _bytes(x) // 4

    def run_in_float32(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, self.in_bfloat16 = self.in_bfloat16, False
        outputs = forward(*args, **kwargs)
        self.in_bfloat16 = before
        return outputs

    def run_block(
        self, layer: nn.Layer, forward: Callable[..., Any], is_recomputed: bool, *args: Any, **kwargs: Any
    ) -> Any:
        inputs = leaves((args, kwargs), Tensor)
        settings = [value for part in layer.sublayers(True) for value in vars(part).values() if isinstance(value, int)]
        trains = [tensor.stop_gradient for tensor in (*inputs, *layer.parameters())]
        key = type(layer), self.in_bfloat16, shapes_of([args, kwargs, layer.parameters(), settings, trains])
        if key not in self.blocks:
            outside, self.saved = self.saved, _SavedTensors()
            self.blocks[key] = forward(*args, **kwargs), self.saved.size(still_held=True)
            if self.blocks[key][1]:
                self.largest_block = max(self.largest_block, self.saved.size())
            else:  # no gradient passes it, so it runs only beside what was kept before it
                self.frozen_peak = max(self.frozen_peak, self.in_blocks + outside.size(True) + self.saved.size())
            self.saved = outside
        outputs, size = self.blocks[key]
        self.in_blocks += _bytes(inputs[0]) if is_recomputed and size else size
        return outputs


def _bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.element_size()


def measure_activations(
    policy: nn.Layer, batch: Batch, recomputed: Collection[str], on_accelerator: bool = False, dtype: str = "float32"
) -> Activations:
    """`policy` must have been built without weights. This replaces its parameters, so it cannot be used afterwards."""
    weights = paddle.empty([max(math.prod(parameter.shape) for parameter in policy.parameters())], "float32")
    for parameter in policy.parameters():
        internals.become(parameter, internals.window(weights, 0, math.prod(parameter.shape)).reshape(parameter.shape))
    counter = _ActivationCounter(weights, on_accelerator, on_accelerator and dtype == "bfloat16")
    for name, layer in policy.named_sublayers():
        if name in recomputed or any(paths.is_named(name, pattern) for pattern in policy.plan.recompute):
            layer.forward = functools.partial(counter.run_block, layer, layer.forward, name in recomputed)
    for layer in precision.float32_layers(policy, policy.plan.float32):
        layer.forward = functools.partial(counter.run_in_float32, layer.forward)
    with (
        native.skipping_kernels(counter.note_kernel),
        paddle.autograd.saved_tensors_hooks(counter.save, lambda _: None),
    ):
        sums = policy(to_tensors(batch))  # which hold what is saved
        kept = counter.in_blocks + counter.saved.size(still_held=on_accelerator)
    del sums
    if on_accelerator:  # this batch, the one that is sent ahead, and their pixels as floats
        sent = sum(array.nbytes * 2 + array.size * 4 * (array.itemsize < 4) for array in leaves(batch, np.ndarray))
        kept, counter.frozen_peak = kept + sent, counter.frozen_peak + sent
    return Activations(kept, max(counter.largest_block, counter.frozen_peak - kept))

"""Puts the Replicate label on this rank's own tensors, and takes it off while they are computed with.

A labelled tensor is a Replicate dtensor. The label goes on and off in place, and is never a node of the autograd
graph. So every kernel, forward and backward, sees dense tensors, and none that dtensors lack can be met.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import paddle.distributed as dist
from paddle import Tensor

from paddle_embodied.core.trees import leaves
from paddle_embodied.ops import internals
from paddle_embodied.ops.arrays import to_tensors


@dataclass(frozen=True)
class Label:
    mesh: Any
    dense: Tensor  # the same memory, without the label

    def __deepcopy__(self, memo: dict) -> None:
        return None  # a copy of a parameter is a plain one


Tensor.replicate_label = None


def put_on(tensor: Tensor, mesh: Any) -> Tensor:
    """The label is false, since the values are this rank's. But it tells Paddle that nothing needs to be sent."""
    if mesh is not None and tensor.is_dense():
        dense = internals.same_contents(tensor)
        internals.hold(tensor, internals.from_local(dense, mesh, [dist.Replicate()] * mesh.ndim))
        tensor.replicate_label = Label(mesh, dense)
    return tensor


def take_off(tensor: Tensor) -> Any:
    """Returns the mesh that the tensor was on, or None."""
    label = tensor.replicate_label
    if label is None:
        return None
    internals.hold(tensor, without_label(tensor))
    tensor.replicate_label = None
    return label.mesh


def without_label(tensor: Tensor) -> Tensor:
    """The dense tensor behind the label. It is the one that the autograd graph keeps."""
    return tensor.replicate_label.dense if tensor.replicate_label and tensor.is_dist() else tensor


@contextlib.contextmanager
def dense(tensors: Iterable[Tensor]) -> Iterator[None]:
    """In this block the tensors have no label."""
    meshes = [(tensor, take_off(tensor)) for tensor in tensors if tensor.replicate_label]
    try:
        yield
    finally:
        for tensor, mesh in meshes:
            put_on(tensor, mesh)


def add_gradient(parameter: Tensor, addend: Tensor) -> None:
    """A parameter's gradient is kept dense. It gets the label when a script reads it."""
    with dense([parameter]):
        internals.add_gradient(parameter, addend)


def replicate_batch(batch: Any, mesh: Any) -> Any:
    """Arrays become tensors, and tensors Replicate dtensors. With no mesh, or one of a single rank, they stay dense."""
    batch = to_tensors(batch)
    if mesh is not None and len(mesh.process_ids) > 1:
        for tensor in leaves(batch, Tensor):
            put_on(tensor, mesh)
    return batch

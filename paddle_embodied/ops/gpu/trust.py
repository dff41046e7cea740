"""Decides whether a fused path may run. All are tried once, and one that fails is replaced by its plain form."""

import contextvars
import functools
import logging

import paddle
from paddle import Tensor

from paddle_embodied.ops import native

# Flash attention takes nothing wider. The first is what the trials use.
HALF_TYPES = (paddle.bfloat16, paddle.float16)

# During a trial: the one path that may run, and then an entry for each time that it did.
on_trial: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("on_trial", default=None)


def is_on_gpu(x: Tensor) -> bool:
    return x.place.is_gpu_place()


def allows(path: str, x: Tensor) -> bool:
    if not is_on_gpu(x) or native.is_plain() or 0 in x.shape:
        return False
    trial = on_trial.get()
    if trial is None:
        return path not in failures(x)
    if path == trial[0]:
        trial.append(path)
    return path == trial[0]


def failures(like: Tensor) -> dict[str, str]:
    """Why each failed path failed, on tensors that are dense or on the same mesh as `like`.

    Call it before any recomputed pass, which would otherwise count the trials' tensors as its own.
    """
    mesh = like.process_mesh if like.is_dist() else None
    return _failures(None if mesh is None else (tuple(mesh.shape), tuple(mesh.process_ids), tuple(mesh.dim_names)))


@functools.cache
def _failures(mesh: tuple | None) -> dict[str, str]:
    from paddle_embodied.ops.trials import try_gpu_paths

    found = {path: fault for path, fault in try_gpu_paths(mesh).items() if fault}
    for path, fault in found.items():
        logging.getLogger(__name__).warning(f"The GPU's {path} failed its check ({fault}): using slower plain Paddle.")
    return found

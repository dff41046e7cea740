"""Paddle's GPU operations on a CPU. Each asserts what Paddle's documents and kernels demand of its arguments."""

import collections
import contextlib
import inspect
import itertools
from unittest.mock import patch

import numpy as np
import paddle
from paddle import Tensor
from paddle.incubate.nn import functional as incubating
from paddle.nn import functional

from paddle_embodied.core.trees import leaves
from paddle_embodied.ops import devices, graphs, internals, self_check
from paddle_embodied.ops.gpu import attention


def _attend(q, k, v, seen, scale):
    assert q.dtype == k.dtype == v.dtype and q.dtype in self_check.HALF_TYPES
    assert k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert q.shape[2] == k.shape[2] <= 256 and q.shape[2] % 8 == 0
    assert seen.any(1).all()
    heads = [x.astype("float32").repeat_interleave(q.shape[1] // x.shape[1], 1).transpose([1, 0, 2]) for x in (q, k, v)]
    scores = paddle.matmul(heads[0], heads[1], transpose_y=True) * scale
    weights = functional.softmax(scores + paddle.to_tensor(np.where(seen, 0, -np.inf), "float32"))
    return paddle.matmul(weights, heads[2]).transpose([1, 0, 2]).astype(q.dtype)


def flash_attn_unpadded(query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, causal):
    assert query.ndim == 3 and cu_seqlens_q.dtype == cu_seqlens_k.dtype == paddle.int32
    assert type(max_seqlen_q) is type(max_seqlen_k) is int and type(scale) is float and type(causal) is bool
    rows, columns = cu_seqlens_q.numpy(), cu_seqlens_k.numpy()
    assert (rows[0], columns[0], rows[-1], columns[-1]) == (0, 0, query.shape[0], key.shape[0])
    assert (np.diff(rows).max(), np.diff(columns).max()) == (max_seqlen_q, max_seqlen_k)
    seen = np.zeros((rows[-1], columns[-1]), bool)
    for (top, bottom), (left, right) in zip(itertools.pairwise(rows), itertools.pairwise(columns), strict=True):
        assert bottom > top and right > left and (not causal or bottom - top == right - left)
        seen[top:bottom, left:right] = np.tri(bottom - top) if causal else True
    return _attend(query, key, value, seen, scale), None


def flashmask_attention(query, key, value, startend_row_indices):
    assert query.ndim == 4 and startend_row_indices.dtype == paddle.int32
    assert startend_row_indices.shape == [key.shape[0], 1, key.shape[1], 2]
    hidden_from, hidden_before = startend_row_indices.numpy()[0, 0].T
    assert hidden_before.min() >= 0 and hidden_from.max() <= query.shape[1]
    rows = np.arange(query.shape[1])[:, None]
    return _attend(query[0], key[0], value[0], (rows >= hidden_before) & (rows < hidden_from), query.shape[3] ** -0.5)[
        None
    ]


def rms_norm(input, normalized_shape, weight, eps):
    assert weight.shape == normalized_shape == input.shape[-1:] and weight.dtype == input.dtype
    inverse = paddle.rsqrt(input.square().mean(-1, keepdim=True) + eps)
    return input * inverse * weight, inverse[..., 0]


def fused_rms_norm(x, norm_weight, norm_bias, epsilon, begin_norm_axis):
    assert begin_norm_axis == x.ndim - 1 and norm_bias.shape == norm_weight.shape and norm_bias.dtype == x.dtype
    return rms_norm(x, x.shape[-1:], norm_weight, epsilon)[0] + norm_bias, None


def gelu_product(x, weight, bias):
    return functional.gelu(functional.linear(x, weight, bias), approximate=True)


def fused_rotary_position_embedding(q, sin, cos, use_neox_rotary_style):
    assert sin.shape == cos.shape == [1, q.shape[1], 1, q.shape[3]] and sin.dtype == cos.dtype == q.dtype
    channels, half = np.arange(q.shape[3]), q.shape[3] // 2
    partner = channels ^ 1 if use_neox_rotary_style else (channels + half) % (2 * half)
    signs = paddle.to_tensor(np.sign(channels - partner), "float32")
    return q * cos + paddle.gather(q, paddle.to_tensor(partner), axis=3) * signs * sin, None, None


@contextlib.contextmanager
def pretend_gpu(half=paddle.float32, **broken):
    """Yields a count of each operation's calls. `broken` replaces stand-ins by name. A CPU lacks half products."""
    calls = collections.Counter()
    owners = {attention.kernels: [flash_attn_unpadded], functional: [flashmask_attention, rms_norm]}
    owners |= {incubating: [fused_rotary_position_embedding, fused_rms_norm], internals: [gelu_product]}

    def counted(name, real, stand_in):
        def call(*args, **kwargs):
            calls[name] += 1
            named = inspect.signature(real).bind(*args, **kwargs).arguments
            return stand_in(**named)

        return call

    with contextlib.ExitStack() as stack:
        for owner, stand_ins in owners.items():
            for item in stand_ins:
                name = item.__name__
                stack.enter_context(
                    patch.object(owner, name, counted(name, getattr(owner, name), broken.get(name, item)))
                )
        adamw = internals.fused_adamw  # the real one, since this kernel exists on a CPU too
        stack.enter_context(patch.object(internals, "fused_adamw", counted("adamw", adamw, adamw)))
        stack.enter_context(patch.multiple(self_check, is_on_accelerator=lambda _: True, HALF_TYPES=(half,)))
        self_check.verdicts.clear()
        stack.callback(self_check.verdicts.clear)
        yield calls


class LateBackend:
    """NCCL's asynchronous calls, over Gloo. A result is not-a-number until its task has been waited for."""

    def __init__(self, group):
        self.gloo, self.group = group.backend, group

    def broadcast(self, *arguments):
        return self.gloo.broadcast(*arguments)

    def _task(self, target, addend, sync_op, part=lambda total: total):
        assert not sync_op and target.ndim == 1 and not target.is_dist()
        total = addend.astype("float32").clone()
        self.gloo.all_reduce(total, internals.SUM, True).wait()
        internals.copy_into(target, paddle.full(target.shape, np.nan).astype(target.dtype))
        methods = {"wait": lambda _: internals.copy_into(target, part(total).astype(target.dtype))}
        return type("Task", (), methods | {"is_completed": lambda _: True})()

    def all_reduce(self, tensor, operation, sync_op):
        return self._task(tensor, tensor, sync_op)

    def reduce_scatter_tensor(self, out, whole, operation, sync_op):
        assert out.dtype == whole.dtype and out.shape[0] * self.group.size == whole.shape[0]
        return self._task(out, whole, sync_op, lambda total: self.group.part(total, self.group.index))

    def all_gather_into_tensor(self, out, own, sync_op):
        addend = paddle.zeros(out.shape, own.dtype)
        internals.copy_into(self.group.part(addend, self.group.index), own)
        return self._task(out, addend, sync_op)


@contextlib.contextmanager
def no_host_copies():
    """What makes the host wait for the GPU. A CUDA graph cannot record these either."""

    def refuse(*_, **__):
        raise AssertionError("a copy between the host and the device")

    with contextlib.ExitStack() as stack:
        for name in ("numpy", "item", "tolist", "__float__", "__int__", "__bool__"):
            stack.enter_context(patch.object(Tensor, name, refuse))
        stack.enter_context(patch.object(paddle, "to_tensor", refuse))
        yield


def pretend_graphs(monkeypatch):
    """Stands in for recording. Like a graph, a replay reads the recorded inputs and writes the recorded outputs."""
    counted = []

    def record(work):
        def replay():
            counted.append(work)
            for target, source in zip(leaves(outputs, Tensor), leaves(work(), Tensor), strict=True):
                internals.copy_into(target, source)

        # On a GPU, add_n uploads its inputs' addresses from memory that is gone by the first replay.
        with no_host_copies(), patch.object(paddle, "add_n", side_effect=AssertionError("add_n cannot be recorded")):
            outputs = work()
        return outputs, replay

    monkeypatch.setattr(graphs, "record", record)
    monkeypatch.setattr(devices.Cpu, "has_graphs", True)
    return counted

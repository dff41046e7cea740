"""Attention over ranges by variable-length flash attention, or by FlashMask where that would copy keys."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn.functional import flash_attention as kernels

from paddle_embodied.core.ranges import Ranges, Span, offsets
from paddle_embodied.ops import devices, self_check
from paddle_embodied.ops.arrays import constant, to_tensor
from paddle_embodied.ops.rearranging import repeated_rows
from paddle_embodied.ops.self_check import SelfCheck

_REMEMBERED = 64  # a pass has a few sets of ranges, and every layer asks again


class Sequences(NamedTuple):
    """Run i of the queries sees run i of the keys."""

    query_edges: np.ndarray
    key_edges: np.ndarray
    causal: bool
    key_rows: np.ndarray | None  # which keys to lay end to end first, if they are not already
    longest: list[int]  # run of queries, and of keys


@functools.lru_cache(_REMEMBERED)
def sequences(spans: tuple[Span, ...], queries: int, keys: int) -> Sequences | None:
    """Keys that several runs of queries see are repeated for each."""
    segments, runs, _ = Ranges(spans).tables
    ordered = sorted(segments.tolist())
    query_edges = offsets(end - start for start, end, _, _ in ordered)
    if query_edges[-1] != queries:
        return None
    seen = [np.concatenate([np.arange(*run[:2]) for run in runs[first:last]]) for _, _, first, last in ordered]
    causal = any(span.causal and span.q_end - span.q_start > 1 for span in spans)
    # Versions of flash attention disagree on where the diagonal of an oblong block lies.
    are_squares = all(span.causal and span.q_end - span.q_start == span.k_end - span.k_start for span in spans)
    if causal and not (are_squares and sum(span.q_end - span.q_start for span in spans) == queries):
        return None
    rows = np.concatenate(seen)
    edges = [np.array(item, np.int32) for item in (query_edges, offsets(map(len, seen)))]
    longest = [int(np.diff(item).max()) for item in edges]
    return Sequences(edges[0], edges[1], causal, None if np.array_equal(rows, np.arange(keys)) else rows, longest)


@functools.lru_cache(_REMEMBERED)
def mask_columns(spans: tuple[Span, ...], queries: int, keys: int) -> np.ndarray | None:
    """[1, 1, keys, 2]: where the one run of queries that sees each key ends, and where it starts."""
    first, last, count = np.full(keys, queries), np.zeros(keys, int), np.zeros(keys, int)
    sees_any = np.zeros(queries, bool)
    for span in spans:
        columns, diagonal = np.arange(span.k_start, span.k_end), span.q_end - span.k_end
        starts = np.maximum(span.q_start, columns + diagonal) if span.causal else np.full(len(columns), span.q_start)
        first[columns], last[columns] = np.minimum(first[columns], starts), np.maximum(last[columns], span.q_end)
        count[columns] += span.q_end - starts
        sees_any[starts[0] : span.q_end] = True
    first = np.minimum(first, last)
    if (count != last - first).any() or not sees_any.all():
        return None
    return np.stack([last, first], axis=-1).astype(np.int32)[None, None]


@functools.lru_cache(_REMEMBERED)
def reordered_mask(spans: tuple[Span, ...], queries: int, keys: int) -> tuple[np.ndarray, ...] | None:
    """`mask_columns` for the queries in the order that the spans list them in; that order; and the way back."""
    runs = list(dict.fromkeys(span[:2] for span in spans))
    order = np.concatenate([np.arange(*run) for run in runs])
    if not np.array_equal(np.sort(order), np.arange(queries)):
        return None
    places = dict(zip(runs, itertools.pairwise(offsets(end - start for start, end in runs)), strict=True))
    columns = mask_columns(
        tuple(Span(*places[span[:2]], span.k_start, span.k_end, span.causal) for span in spans), queries, keys
    )
    return None if columns is None else (columns, order, np.argsort(order))


@dataclasses.dataclass(eq=False)
class MaskedRanges(Ranges):
    """Ranges whose mask is an input, so that one recorded graph serves others of the same size."""

    columns: Tensor

    @classmethod
    def of(cls, ranges: Ranges) -> Ranges:
        """`ranges` as they are if FlashMask cannot express them. They must reach the last query and the last key."""
        columns = mask_columns(ranges.spans, ranges.queries, ranges.keys)
        if columns is None:
            return ranges
        masked = cls(to_tensor(columns))
        Ranges.__init__(masked, ranges.spans)
        return masked


WIDEST_HEAD, NARROW_HEAD = 256, 128
_HEAD_MULTIPLE = 8


class FlashChecks(NamedTuple):
    """Some GPUs lack the backward pass for heads above `NARROW_HEAD`, so such heads have checks of their own."""

    unpadded: SelfCheck
    wide_unpadded: SelfCheck
    masked: SelfCheck
    wide_masked: SelfCheck


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, ranges: Ranges, scale: float, key_bias: Tensor | None, checks: FlashChecks
) -> Tensor | None:
    """As `ops.attention`, or None where neither kernel applies."""
    size = q.shape[2]
    padded = -(-(size + 2 * (key_bias is not None)) // _HEAD_MULTIPLE) * _HEAD_MULTIPLE
    if v.dtype not in self_check.HALF_TYPES or padded > WIDEST_HEAD or not ranges.spans:
        return None
    masked_check = checks.wide_masked if padded > NARROW_HEAD else checks.masked
    unpadded_check = checks.wide_unpadded if padded > NARROW_HEAD else checks.unpadded
    layout = (ranges.spans, q.shape[0], k.shape[0])
    runs, columns = sequences(*layout), mask_columns(*layout)
    is_input, order = isinstance(ranges, MaskedRanges), list[np.ndarray]()
    copies_keys = runs is None or runs.key_rows is not None
    if copies_keys and columns is None and (reordered := reordered_mask(*layout)):
        columns, *order = reordered
    if (is_input or copies_keys) and columns is not None and masked_check.allows(q):
        q = q if scale == padded**-0.5 else q * (scale * padded**0.5)  # its version 2 takes no scale
        q, k, v = _widened(paddle.gather(q, constant(order[0])) if order else q, k, v, key_bias, padded**-0.5, padded)
        mixed = _masked(q, k, v, ranges.columns if isinstance(ranges, MaskedRanges) else constant(columns))
        mixed = paddle.gather(mixed, constant(order[1])) if order else mixed
    elif runs is not None and not is_input and unpadded_check.allows(q):
        q, k, v = _widened(q, k, v, key_bias, scale, padded)
        mixed = _in_sequences(q, k, v, runs, scale)
    else:
        return None
    return mixed if padded == size else mixed[:, :, :size]


def _masked(q: Tensor, k: Tensor, v: Tensor, columns: Tensor) -> Tensor:
    q, k, v = (x.unsqueeze(0) for x in (q, k, v))
    return devices.current().flashmask_attention(q, k, v, columns).squeeze(0)


def _unpadded(q: Tensor, k: Tensor, v: Tensor, *layout: Any, causal: bool) -> Tensor:
    return kernels.flash_attn_unpadded(q, k, v, *layout, causal=causal)[0]


def _in_sequences(q: Tensor, k: Tensor, v: Tensor, runs: Sequences, scale: float) -> Tensor:
    if runs.key_rows is not None:
        k, v = (repeated_rows(x, constant(runs.key_rows)) for x in (k, v))
    edges = constant(runs.query_edges), constant(runs.key_edges)
    return _unpadded(q, k, v, *edges, *runs.longest, scale, causal=runs.causal)


def _widened(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, padded: int) -> list[Tensor]:
    """Heads of `padded` channels. The kernels take no bias, so it rides in two channels: rounded, and the remainder."""
    if not (extra := padded - v.shape[2]):
        return [q, k, v]
    tails = [paddle.full([*x.shape[:2], extra], value, v.dtype) for x, value in ((q, 1.0), (k, 0.0), (v, 0.0))]
    if bias is not None:
        exact = bias.astype("float32") / scale
        remainder = exact - exact.astype(v.dtype).astype("float32")
        channels = paddle.stack([exact, remainder, *[paddle.zeros_like(exact)] * (extra - 2)], axis=-1)
        tails[1] = channels.unsqueeze(1).tile([1, k.shape[1], 1]).astype(v.dtype)
    return [paddle.concat([x, tail], axis=-1) for x, tail in zip((q, k, v), tails, strict=True)]

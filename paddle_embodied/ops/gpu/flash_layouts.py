"""Ranges as flash attention and FlashMask take them. Each function gives None for ranges that its kernel cannot say."""

import functools
from typing import NamedTuple

import numpy as np

from paddle_embodied.core.ranges import Ranges, Span, offsets

_REMEMBERED = 64  # a pass has a few sets of ranges, and every layer asks again


class Sequences(NamedTuple):
    """Run i of the queries sees run i of the keys."""

    query_edges: np.ndarray
    key_edges: np.ndarray
    causal: bool
    key_rows: np.ndarray | None  # which keys to lay end to end first, if they are not already

    @property
    def longest(self) -> list[int]:
        return [int(np.diff(edges).max()) for edges in (self.query_edges, self.key_edges)]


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
    edges = (np.array(item, np.int32) for item in (query_edges, offsets(map(len, seen))))
    return Sequences(next(edges), next(edges), causal, None if np.array_equal(rows, np.arange(keys)) else rows)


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

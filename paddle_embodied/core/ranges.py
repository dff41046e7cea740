"""Which keys each token attends to, and whose weights it uses, when many samples' tokens are laid end to end."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

_NO_DIAGONAL = 1 << 30


class Span(NamedTuple):
    """Queries [q_start, q_end) see keys [k_start, k_end). If causal, the last query lines up with the last key."""

    q_start: int
    q_end: int
    k_start: int
    k_end: int
    causal: bool = False


class Tables(NamedTuple):
    """The spans as the kernels walk them, in int32."""

    segments: np.ndarray  # q_start, q_end, first and last row of `keys`; disjoint runs of queries, by group
    keys: np.ndarray  # k_start, k_end, reach: query i sees key j only if j <= i + reach
    groups: np.ndarray  # first and last row of `segments`, k_start, k_end; groups share no key


def offsets(lengths: Iterable[int]) -> list[int]:
    """Where each run starts when they are laid end to end, then the total."""
    return [0, *itertools.accumulate(lengths)]


class Ranges:
    """A set of spans. A query may be in several, with keys that do not overlap; one in none gives zeros."""

    def __init__(self, spans: Iterable[tuple]) -> None:
        parsed = (Span(*span) for span in spans)
        self.spans = tuple(span for span in parsed if span.q_end > span.q_start and span.k_end > span.k_start)
        if any(min(span.q_start, span.k_start) < 0 for span in self.spans):
            raise ValueError("A span starts below 0.")
        self.queries = max((span.q_end for span in self.spans), default=0)
        self.keys = max((span.k_end for span in self.spans), default=0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranges) and self.spans == other.spans

    def __hash__(self) -> int:
        return hash(self.spans)

    @classmethod
    def blocks(cls, lengths: Sequence[int], key_lengths: Sequence[int] | None = None, causal: bool = False) -> Self:
        """Run i of the queries sees run i of the keys."""
        q, k = offsets(lengths), offsets(lengths if key_lengths is None else key_lengths)
        return cls((q[i], q[i + 1], k[i], k[i + 1], causal) for i in range(len(lengths)))

    def mask(self, queries: int, keys: int) -> np.ndarray:
        """The dense equivalent, for tests and baselines."""
        mask = np.zeros((queries, keys), bool)
        for span in self.spans:
            rows, columns = np.ogrid[span.q_start : span.q_end, span.k_start : span.k_end]
            mask[span.q_start : span.q_end, span.k_start : span.k_end] |= columns <= rows + _reach(span)
        return mask

    @functools.cached_property
    def tables(self) -> Tables:
        segments: list[list[int]] = []
        keys: list[list[int]] = []
        groups: list[list[int]] = []
        for start, end, seen in sorted(self._segments(), key=lambda segment: segment[2][0][0]):
            if not groups or seen[0][0] >= groups[-1][3]:
                groups.append([len(segments), 0, seen[0][0], 0])
            segments.append([start, end, len(keys), len(keys) + len(seen)])
            keys += seen
            groups[-1][1], groups[-1][3] = len(segments), max(groups[-1][3], seen[-1][1])
        return Tables(*(np.array(rows, np.int32).reshape(-1, n) for rows, n in ((segments, 4), (keys, 3), (groups, 4))))

    def _segments(self) -> list[tuple[int, int, list[list[int]]]]:
        edges = sorted({edge for span in self.spans for edge in span[:2]})
        position = {edge: index for index, edge in enumerate(edges)}
        seen: list[list[list[int]]] = [[] for _ in edges[1:]]
        for span in sorted(self.spans, key=lambda span: span.k_start):
            for runs in seen[position[span.q_start] : position[span.q_end]]:
                if runs and span.k_start < runs[-1][1]:
                    raise ValueError(f"{span} gives a query the same key twice.")
                if runs and runs[-1][1:] == [span.k_start, _reach(span)]:
                    runs[-1][1] = span.k_end
                else:
                    runs.append([span.k_start, span.k_end, _reach(span)])
        return [(edges[i], edges[i + 1], runs) for i, runs in enumerate(seen) if runs]


def _reach(span: Span) -> int:
    return span.k_end - span.q_end if span.causal else _NO_DIAGONAL


class Slots:
    """Sample i has `lengths[i]` tokens (or `lengths`, if that is one number) and uses slot `ids[i]`.

    Like `Ranges`, it is made in `collate` and stays on the host.
    """

    def __init__(self, ids: Sequence[int] | np.ndarray, lengths: Sequence[int] | np.ndarray | int = 1) -> None:
        of_token = np.repeat(np.asarray(ids, np.int64), lengths)
        if not len(of_token) or of_token.min() < 0:
            raise ValueError("Slots need at least one token, and no id below 0.")
        self.tokens = len(of_token)
        self.used, counts = np.unique(of_token, return_counts=True)
        self.counts: list[int] = counts.tolist()
        # Brings the tokens of each slot together. None if they already are.
        self.order = None if (np.diff(of_token) >= 0).all() else np.argsort(of_token, kind="stable")

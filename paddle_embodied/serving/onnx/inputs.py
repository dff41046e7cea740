"""An observation batch as the inputs of a graph. `Ranges` and `Slots` become tables that pad their groups alike."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paddle_embodied.core.ranges import Ranges, Slots
from paddle_embodied.transforms.images import from_compact

SIGNED = ".signed"  # ends the name of an input that takes pixels as float32, whatever type the batch has them in
_HIDDEN = np.float32(-1e4)  # added to a score. A provider may compute in float16, which ends at 65,504


class AttentionTables(NamedTuple):
    """A group is a run of queries with the keys that they see. Its cost grows with no other group's length."""

    queries: Any  # [groups, most queries]: rows
    keys: Any  # [groups, most keys]
    mask: Any  # [groups, 1, most queries or 1, most keys]
    back: Any  # each query's place in the flattened `queries`, or -1 if it sees nothing


class SlotTables(NamedTuple):
    used: Any  # [slots in use]
    tokens: Any  # [slots in use, most tokens]: rows
    back: Any  # each token's place in the flattened `tokens`


def _padded(runs: Sequence[np.ndarray], filler: int = 0) -> np.ndarray:
    table = np.full((len(runs), max(map(len, runs))), filler, np.int64)
    for row, run in zip(table, runs, strict=True):
        row[: len(run)] = run
    return table


def _places(table: np.ndarray, is_real: np.ndarray, count: int) -> np.ndarray:
    back = np.full(count, -1, np.int64)
    back[table[is_real]] = np.flatnonzero(is_real)
    return back


@functools.lru_cache(32)
def attention_tables(ranges: Ranges) -> AttentionTables:
    segments, runs, _ = ranges.tables
    seen = [runs[first:last].tolist() for _, _, first, last in segments]
    queries = _padded([np.arange(start, end) for start, end, *_ in segments], -1)
    keys = _padded([np.concatenate([np.arange(start, end) for start, end, _ in own]) for own in seen])
    first_viewers = [np.concatenate([np.arange(start, end) - reach for start, end, reach in own]) for own in seen]
    is_causal = any(span.causal for span in ranges.spans)
    viewers = queries if is_causal else queries[:, :1]
    sees = viewers[:, :, None] >= _padded(first_viewers, ranges.queries)[:, None]
    back = _places(queries, (queries >= 0) & sees.any(2), ranges.queries)
    return AttentionTables(np.maximum(queries, 0), keys, np.where(sees, np.float32(0), _HIDDEN)[:, None], back)


def slot_tables(slots: Slots) -> SlotTables:
    order = np.arange(slots.tokens) if slots.order is None else slots.order
    tokens = _padded(np.split(order, np.cumsum(slots.counts)[:-1]), -1)
    return SlotTables(slots.used, np.maximum(tokens, 0), _places(tokens, tokens >= 0, slots.tokens))


def tables_of(leaf: Any) -> AttentionTables | SlotTables | None:
    if isinstance(leaf, Ranges) and leaf.spans:
        return attention_tables(leaf)
    return slot_tables(leaf) if isinstance(leaf, Slots) else None


def read_input(leaves: Mapping[str, Any], name: str) -> np.ndarray:
    """`leaves` are the batch's, by their paths."""
    if name in leaves:
        return np.ascontiguousarray(leaves[name])
    path, _, part = name.rpartition(".")
    if name.endswith(SIGNED):
        return np.ascontiguousarray(from_compact(leaves[path]))
    return getattr(tables_of(leaves[path]), part)


def kind_of(leaf: Any) -> str:
    """What a graph takes for granted of a leaf. It has the values of all but arrays and tables built in."""
    return type(leaf).__name__ if isinstance(leaf, np.ndarray | Ranges | Slots) else repr(leaf)

"""Scales, shifts and gates in plain Paddle. Each is [width], or [rows, width] with `groups` to give a token's row."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.ops.arrays import HOST_VALUES, constant
from paddle_embodied.ops.rearranging import repeated_rows, sum_by_row


def for_tokens(table: Tensor, groups: Tensor | None, x: Tensor) -> Tensor:
    return table if groups is None else paddle.gather(table, groups).reshape([-1, *x.shape[1:]])


def has_one_row(table: Tensor | None) -> bool:
    return table is None or table.ndim == 1 or table.shape[0] == 1


def in_runs(x: Tensor, groups: Tensor | None, *tables: Tensor | None) -> list[Any]:
    """x and the tables, in shapes that broadcast to give each token its row. Tokens in a run share one copy of it."""
    first = next(table for table in tables if table is not None)
    if groups is None or has_one_row(first):
        return [x, *tables]
    length, rows = _runs(groups, first.shape[0])
    by_run = [table if table is None or rows is None else repeated_rows(table, rows) for table in tables]
    return [x.reshape([-1, length, x.shape[-1]]), *(None if table is None else table.unsqueeze(1) for table in by_run)]


def _runs(groups: Tensor, table_rows: int) -> tuple[int, Tensor | None]:
    """The length of equal runs of tokens that read one row each, and those rows, or None if they are all in order."""
    values = vars(groups).get(HOST_VALUES)
    if values is None:
        return 1, groups
    made = vars(groups).setdefault("runs", {})
    if table_rows not in made:
        length = int(np.gcd.reduce([len(values), *np.flatnonzero(np.diff(values)) + 1]))
        rows = values[::length]
        made[table_rows] = length, None if np.array_equal(rows, np.arange(table_rows)) else constant(rows)
    return made[table_rows]


def modulated(y: Tensor, scale: Tensor | None, shift: Tensor | None, groups: Tensor | None, plus_one: bool) -> Tensor:
    if scale is not None:
        scaled = y * for_tokens(scale, groups, y)
        y = y + scaled if plus_one else scaled  # `1 + scale` would outlive a stage 3 gather
    return y if shift is None else y + for_tokens(shift, groups, y)


def table_gradient(by_token: Tensor, groups: Tensor | None, shape: list[int], dtype: Any) -> Tensor:
    """Sums, in float32, the gradients of all the tokens that read each row of a table."""
    rows = by_token.reshape([-1, shape[-1]])
    total = rows.sum(0) if groups is None else sum_by_row(rows, groups, shape[0])
    return total.reshape(shape).astype(dtype)

"""What a tensor holds of a batch that we have split. Each operation's results get one of these as `batch_part`.

A tensor with none does not depend on the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_embodied.distributed.scripts.shares import Share

Tensor.batch_part = None


class Factor(NamedTuple):
    """A number that scaled some rows, in a function that has read how many rows this rank has."""

    line: str
    is_multiple: bool  # of that many, or its inverse is


@dataclass(frozen=True, eq=False)
class Part:
    share: Share

    def __deepcopy__(self, memo: dict) -> "Part":
        return self


@dataclass(frozen=True, eq=False)
class Rows(Part):
    """Each element depends on one sample. Along `axis`, `count` samples take turns, with `run` places each."""

    axis: int
    count: int
    run: int = 1
    factor: Factor | None = None


@dataclass(frozen=True, eq=False)
class Own(Part):
    """This rank's own values with no axis for its samples: noise, or all that there is of a single sample."""


@dataclass(frozen=True, eq=False)
class Unknown(Part):
    """No loss may depend on it."""

    reason: str


@dataclass(frozen=True, eq=False)
class Total(Part):
    """A few numbers that one process would have computed from all ranks' rows."""

    line: str
    is_sum: bool  # it grows with the batch
    depth: int  # operations since the rows
    scaled_at: str | None  # a line where that sum met a number. That is harmless only once it is divided by another


@dataclass(frozen=True, eq=False)
class Reduction(Total):
    own: Tensor
    count: Any  # what a mean divided by. None for a sum


class Operand:
    """Stands for a `Total` among an operation's arguments."""

    def __init__(self, tensor: Tensor) -> None:
        self.total, self.stop_gradient = tensor.batch_part, tensor.stop_gradient


@dataclass(frozen=True, eq=False)
class Derived(Total):
    """Result number `index` of an operation on totals, which can be run again on those of the whole batch."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[tuple, dict]
    index: int

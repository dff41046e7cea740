"""A policy gives sums of loss terms, and its batch gives their counts. A loss is the sums over the global counts."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from paddle_embodied.ops.arrays import to_floats

SAMPLES = "*"  # among the counts, the number of samples. It divides each term that has no count of its own
LOGGED = "log/"  # a term whose name starts so is averaged and logged like any other, and is no part of the loss


def added(
    reports: Iterable[Mapping[str, Any]], read: Callable[[list[Any]], list[float]] = to_floats
) -> dict[str, float]:
    """Each key's total. `read` turns all the values, which may be tensors, into numbers at once."""
    pairs = [pair for report in reports for pair in report.items()]
    totals: dict[str, float] = collections.defaultdict(float)
    for (key, _), number in zip(pairs, read([value for _, value in pairs]), strict=True):
        totals[key] += number
    return dict(sorted(totals.items()))


def term_weights(counts: Mapping[str, float], ranks: int) -> dict[str, float]:
    """The optimizer averages over the ranks, so the weights make up for that."""
    return {term: ranks / count if count else 0.0 for term, count in counts.items()}


def weighted_loss(sums: Mapping[str, Any], weights: Mapping[str, Any]) -> Any:
    """Leaves out the terms with a weight of 0, so that they give no parameter a gradient."""
    pairs = [
        (value, weights.get(term, weights[SAMPLES])) for term, value in sums.items() if not term.startswith(LOGGED)
    ]
    return sum(value * weight for value, weight in pairs if not isinstance(weight, float) or weight)


def mean_losses(sums: Mapping[str, float], counts: Mapping[str, float]) -> dict[str, float]:
    divisors = {term: counts.get(term, counts[SAMPLES]) for term in sums}
    terms = {term: total / divisors[term] for term, total in sums.items() if divisors[term]}
    figures = {term.removeprefix(LOGGED): terms.pop(term) for term in list(terms) if term.startswith(LOGGED)}
    return figures | {"loss": sum(terms.values())} | {f"{term}_loss": value for term, value in terms.items()}

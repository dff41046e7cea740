"""Figures of several policies on the same episodes, and whether their differences are more than noise."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from paddle_embodied.evaluation.report import wilson

_LEVEL = 0.95
NOISE = "within the noise"


def _interval(values: np.ndarray) -> tuple[float, float]:
    """Of their mean."""
    if len(values) < 2:
        return -np.inf, np.inf
    margin = stats.t.ppf((1 + _LEVEL) / 2, len(values) - 1) * stats.sem(values)
    return values.mean() - margin, values.mean() + margin


def error_cells(errors: Sequence[float], first: Sequence[float] | None) -> dict[str, str]:
    """From each episode's mean error. A paired t-test compares it with the first policy's."""
    own = np.array(errors, np.float64)
    low, high = _interval(own)
    cells = {"error": f"{own.mean():.4g} ({max(low, 0):.3g} to {high:.3g})", "against the first": ""}
    if first is not None:
        low, high = _interval(change := own - first)
        verdict = "better" if high < 0 else "worse" if low > 0 else NOISE
        cells["against the first"] = f"{change.mean():+.3g} ({low:+.3g} to {high:+.3g}): {verdict}"
    return cells


def success_cells(successes: Sequence[bool], first: Sequence[bool] | None) -> dict[str, str]:
    """McNemar's exact test looks only at the episodes that one wins and the other loses."""
    own = np.array(successes, int)
    low, high = wilson(int(own.sum()), len(own))
    cells = {
        "success": f"{own.sum()} of {len(own)}, {own.mean():.1%} ({low:.0%} to {high:.0%})",
        "against the first": "",
    }
    if first is not None:
        change = own - np.array(first, int)
        wins, losses = int((change > 0).sum()), int((change < 0).sum())
        is_clear = wins + losses and stats.binomtest(wins, wins + losses).pvalue < 1 - _LEVEL
        verdict = NOISE if not is_clear else "better" if wins > losses else "worse"
        cells["against the first"] = f"{100 * change.mean():+.1f} points, winning {wins} and losing {losses}: {verdict}"
    return cells

"""Keeps scaled values bounded for a dimension that rests nearly always and then moves, such as a gripper.

Its quantiles and deviation measure only the noise at rest, so scaling by them would turn a move into a target in the
hundreds. The statistics are widened before they are saved, so that serving and every export scale as training did.
"""

import dataclasses

import numpy as np

from paddle_embodied.robots.statistics import EQUAL_QUANTILES, Summary

_MOST = 10  # an action is widened if a scaled value would pass this
_TAIL_BECOMES = 8  # the largest scaled value afterwards, where the bulk of the values is a signal too
_RESTING = 50  # past this many quantile spreads, the bulk is only noise, and the largest value becomes 1


def _reach(summary: Summary, centre: np.ndarray) -> np.ndarray:
    return np.maximum(summary.max - centre, centre - summary.min)


def widened(summary: Summary, kind: str) -> Summary:
    """A state is no target of the loss, so a long tail does it no harm, and only a resting one is widened."""
    centre, spread = (summary.q01 + summary.q99) / 2, (summary.q99 - summary.q01) / 2
    reach, reach_from_mean = _reach(summary, centre), _reach(summary, summary.mean)
    is_resting = reach > _RESTING * spread
    may_change = ~summary.flat & (is_resting | (kind != "state"))
    smallest_used = EQUAL_QUANTILES * (summary.max - summary.min) / 2
    has_narrow_quantiles = may_change & (smallest_used <= spread) & (_MOST * spread < reach)
    has_narrow_std = may_change & (smallest_used <= summary.std) & (_MOST * summary.std < reach_from_mean)
    wider = np.where(is_resting, reach, reach / _TAIL_BECOMES)
    return dataclasses.replace(
        summary,
        q01=np.where(has_narrow_quantiles, centre - wider, summary.q01),
        q99=np.where(has_narrow_quantiles, centre + wider, summary.q99),
        std=np.where(has_narrow_std, reach_from_mean / _TAIL_BECOMES, summary.std),
    )


def rare_dimensions(summary: Summary, kind: str) -> list[int]:
    """Those that `widened` changes."""
    wider = widened(summary, kind)
    return np.flatnonzero((wider.q99 != summary.q99) | (wider.std != summary.std)).tolist()

"""Summarises an evaluation as summary.csv and report.html."""

import collections
import math
from collections.abc import Sequence

from paddle_embodied.core.errors import require
from paddle_embodied.core.pages import write_csv, write_page
from paddle_embodied.evaluation.results import Results, Row

_Z = 1.959964  # 95%


def wilson(successes: int, trials: int) -> tuple[float, float]:
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    margin = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def _summary(task: str, rows: Sequence[Row]) -> Row:
    successes = sum(row["success"] for row in rows)
    low, high = wilson(successes, len(rows))
    rates = {"success_rate": successes / len(rows), "wilson_low": low, "wilson_high": high}
    counts = {"task": task, "episodes": len(rows), "successes": successes}
    return (
        counts
        | {key: round(value, 4) for key, value in rates.items()}
        | {"errors": sum("error" in row for row in rows)}
    )


def _takeovers(rows: Sequence[Row]) -> list[str]:
    if not any("expert_steps" in row for row in rows):
        return []
    share = sum(row.get("expert_steps", 0) for row in rows) / max(1, sum(row["steps"] for row in rows))
    return [f"That is not the policy's own rate: the expert played {share:.0%} of the steps."]


def _chains(rows: Sequence[Row]) -> list[str]:
    """CALVIN's figures."""
    if not any("completed" in row for row in rows):
        return []
    lengths = [row.get("completed", 0) for row in rows]
    shares = ", ".join(f"{n}: {sum(length >= n for length in lengths) / len(rows):.1%}" for n in range(1, 6))
    return [f"Mean chain length {sum(lengths) / len(rows):.2f}. Instructions in a row: {shares}."]


def _score(rows: Sequence[Row]) -> list[str]:
    """Of a benchmark that gives credit for coming close."""
    if not any("score" in row for row in rows):
        return []
    return [f"Mean score: {sum(row.get('score', 0) for row in rows) / len(rows):.3f}"]


def _jumps(rows: Sequence[Row]) -> list[str]:
    """How smoothly one chunk takes over from another."""
    means = []
    for key in ("seam_jumps", "inner_jumps"):
        count, total = (sum(row[key][place] for row in rows if key in row) for place in (0, 1))
        if not total:
            return []
        means.append(total / count)
    at_seams, inside = means
    return [f"Mean jump between actions: {at_seams:.3g} at seams, {at_seams / inside:.2f} times that inside a chunk"]


def write_report(results: Results) -> list[str]:
    """Returns the headline. Episodes that crashed or stuck count as failures."""
    rows = sorted(results.read(), key=lambda row: (row["task"], row["episode"]))
    require(rows, f"No episode finished, so {results.folder} has no report.")
    by_task = collections.defaultdict(list)
    for row in rows:
        by_task[row["task"]].append(row)
    total = _summary("all", rows)
    table = [*(_summary(task, own) for task, own in by_task.items()), total]
    write_csv(results.folder / "summary.csv", table)
    headline = [
        f"Success rate: {total['success_rate']:.1%} ({total['successes']} of {total['episodes']} episodes, "
        f"95% interval {total['wilson_low']:.0%} to {total['wilson_high']:.0%})",
        *_takeovers(rows),
        *_chains(rows),
        *_score(rows),
        *_jumps(rows),
    ]
    errors = [f"{row['task']}, episode {row['episode']}: {row['error']}" for row in rows if "error" in row]
    if errors:
        headline.append(f"{len(errors)} episodes crashed or stuck. The same command tries them again.")
    filmed = sorted((row for row in rows if row["video"]), key=lambda row: row["success"])
    videos = [
        (row["video"], f"{row['task']}, episode {row['episode']}: {row['failure'] or 'success'}") for row in filmed
    ]
    sections: list[Row] = [{"lines": [*headline, *results.notes], "table": table}]
    if videos:
        sections.append({"heading": "Replays", "media": videos})
    if errors:
        sections.append({"heading": "Errors", "lines": errors})
    write_page(results.folder / "report.html", f"Evaluation in {results.protocol.benchmark}", sections)
    return headline

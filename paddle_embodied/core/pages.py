"""Self-contained HTML pages and CSV files, in which users' text stays text."""

import csv
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from paddle_embodied.core.files import replacing

_PLOT_POINTS = 400


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    def cell(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    with replacing(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)


def plot(title: str, *curves: np.ndarray) -> dict[str, Any]:
    """One small chart for a page: the first curve solid, the second dashed, on a shared scale."""
    low, high = min(float(curve.min()) for curve in curves), max(float(curve.max()) for curve in curves)

    def points(curve: np.ndarray) -> str:
        kept = curve[:: -(-len(curve) // _PLOT_POINTS)]
        heights = 95 - 90 * (kept - low) / (high - low) if high > low else np.full(len(kept), 50)
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(np.linspace(0, 300, len(kept)), heights, strict=True))

    return {"title": f"{title} ({low:.3g} to {high:.3g})", "lines": [points(curve) for curve in curves]}


@functools.cache
def _template() -> jinja2.Template:
    return jinja2.Environment(autoescape=True).from_string(Path(__file__).with_name("page.html").read_text("utf-8"))


def write_page(path: Path, title: str, sections: Iterable[Mapping[str, Any]]) -> None:
    """A section may have a `heading`, `lines` of text, a `table` of rows, `plots`, and (file, caption) `media`."""
    with replacing(path) as temporary:
        temporary.write_text(_template().render(title=title, sections=sections), encoding="utf-8", errors="replace")

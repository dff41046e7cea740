"""Self-contained HTML pages and CSV files, in which users' text stays text."""

import base64
import csv
import functools
import io
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from paddle_embodied.core.files import replacing

_PLOT_STYLE: dict[str, Any] = {
    "font.size": 8,
    "lines.linewidth": 1,
    "legend.frameon": False,
    "legend.borderpad": 0.1,
    "svg.fonttype": "none",
    "svg.hashsalt": "the same chart gives the same file",
    "text.parse_math": False,
}
_LINE_STYLES: tuple[dict[str, Any], ...] = ({"color": "#1c2330"}, {"color": "#d9480f", "linestyle": "--"})


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    def cell(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    with replacing(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)


def plot(title: str, *curves: np.ndarray, labels: Sequence[str] = (), marks: Sequence[int] = ()) -> dict[str, str]:
    """One small chart of values by step. The first curve is solid and the second dashed. `marks` get upright lines."""

    def draw(axes: Any) -> None:
        for curve, line_style in zip(curves, itertools.cycle(_LINE_STYLES)):
            axes.plot(curve, marker="." if len(curve) == 1 else "", **line_style)
        axes.vlines(marks, 0, 1, transform=axes.get_xaxis_transform(), colors="#d8dde6", linewidth=0.6, zorder=0)

    return _chart(title, draw, labels)


def plot_runs(title: str, runs: Sequence[Sequence[tuple[int, float]]]) -> dict[str, str]:
    """Each run's steps and values, numbered from 1. A long curve is averaged down to 200 points."""

    def draw(axes: Any) -> None:
        for points in runs:
            parts = np.array_split(np.array(points, float), min(200, len(points))) if points else []
            steps, values = np.reshape([part.mean(0) for part in parts], (-1, 2)).T
            axes.plot(steps, values, marker="." if len(steps) < 20 else "")

    return _chart(title, draw, [str(number + 1) for number in range(len(runs))])


def _chart(title: str, draw: Callable[[Any], None], labels: Sequence[str]) -> dict[str, str]:
    """The title is the page's caption, so Matplotlib never reads a user's text as a formula or lacks its glyphs."""
    from matplotlib import style, ticker  # slow to import, and a client's install does not have it
    from matplotlib.figure import Figure

    svg = io.BytesIO()
    with style.context(["default", _PLOT_STYLE]):  # whatever the user's matplotlibrc says
        figure = Figure(figsize=(3.4, 1.7))
        axes = figure.add_axes((0.18, 0.24, 0.79, 0.66), xlabel="step")
        draw(axes)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        axes.yaxis.set_major_locator(ticker.MaxNLocator(4))
        if labels:
            axes.legend(labels, loc="lower right", bbox_to_anchor=(1, 1), ncols=len(labels), borderaxespad=0)
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return {"title": title, "svg": base64.b64encode(svg.getvalue()).decode()}


@functools.cache
def _template() -> jinja2.Template:
    return jinja2.Environment(autoescape=True).from_string(Path(__file__).with_name("page.html").read_text("utf-8"))


def write_page(path: Path, title: str, sections: Iterable[Mapping[str, Any]]) -> None:
    """A section may have a `heading`, `lines` of text, a `table` of rows, `plots`, and (file, caption) `media`."""
    with replacing(path) as temporary:
        temporary.write_text(_template().render(title=title, sections=sections), encoding="utf-8", errors="replace")

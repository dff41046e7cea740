"""A run's metrics.jsonl, which has a row for each logged step."""

import json
import math
from pathlib import Path
from typing import Any


def read_metrics(run: Path, up_to: float = math.inf) -> list[dict[str, Any]]:
    path = run / "metrics.jsonl"
    lines = path.read_text(errors="replace").splitlines(keepends=True) if path.exists() else []
    return [row for row in map(_row, lines) if row and row["step"] <= up_to]


def _row(line: str) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
        return row if line.endswith("\n") and row["step"] >= 0 else None
    except (ValueError, KeyError, TypeError):  # cut short by a kill
        return None

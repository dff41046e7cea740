"""Describe and check a dataset, or a mixture. The status is 1 if it could not be trained on."""

import argparse
import json
from pathlib import Path
from typing import Any

from paddle_embodied.cli import console, settings
from paddle_embodied.core.errors import UserError, brief


def add_arguments(parser: argparse.ArgumentParser) -> None:
    settings.add_dataset_arguments(parser)
    parser.add_argument("--by-episode", action="store_true", help="Add a line for each episode.")
    parser.add_argument("--json", action="store_true", help="Print everything as JSON.")
    parser.add_argument("--preview", type=Path, metavar="DIR", help="Write contact sheets and action plots there.")
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model-name", metavar="NAME", help="Check and preview the data as this model sees it.")
    model.add_argument("-c", "--config-file", type=Path, metavar="FILE", help="The same, with a file's settings.")


def run(arguments: argparse.Namespace) -> int:
    from paddle_embodied.api.inspecting import inspect

    settings.apply_imports(arguments)
    model = arguments.config_file or arguments.model_name
    paths, dotlist = settings.paths_and_settings(arguments.words)
    try:
        report = inspect(paths, arguments.dataset_format, dotlist, model, arguments.preview)
    except UserError as error:
        if arguments.json:
            print(json.dumps({"path": " ".join(paths), "problems": [str(error)]}))
        raise
    datasets = report.get("datasets", [report])
    is_fit = not any(item["problems"] for item in (report, *datasets))
    if arguments.json:
        print(json.dumps(report, indent=1))
        return int(not is_fit)
    for item in datasets:
        table = console.table_lines(item["by_episode"]) if arguments.by_episode else []
        print(*map(console.printable, [*_lines(item), *table, *[""] * (len(datasets) > 1)]), sep="\n")
    if len(datasets) > 1:
        print(*map(console.printable, [f"The mixture of these {len(datasets)}", *_findings(report)]), sep="\n")
    print("It can be trained on." if is_fit else "It cannot be trained on as it is.")
    if arguments.preview:
        print(f"Preview: {arguments.preview / 'report.html'}")
    return int(not is_fit)


def _findings(report: dict[str, Any]) -> list[str]:
    return [*(f"Warning: {text}" for text in report["warnings"]), *(f"Problem: {text}" for text in report["problems"])]


def _plain(number: float) -> str:
    """Four significant digits, with no exponent."""
    import numpy as np

    if abs(number) >= 1000:
        return f"{number:,.0f}"
    return np.format_float_positional(round(number, 6) + 0.0, precision=4, fractional=False, trim="-")


def _rate(report: dict[str, Any]) -> str:
    from paddle_embodied.data.description import described_rate

    rate = described_rate(report["fps"])
    return f"{rate}, measured {_plain(report['measured_fps'])}" if report["measured_fps"] else rate


def _dimension_lines(report: dict[str, Any], kind: str) -> list[str]:
    ranges, keys = report["ranges"].get(kind), brief(report[f"{kind}_keys"], 20)
    if ranges is None:
        return [f"{kind.title():<14}{keys}"]
    count = len(ranges["names"])
    lines = [f"{kind.title():<14}{count} dimension{'s' * (count > 1)} from {keys}"]
    width = max(map(len, ranges["names"]))
    for dim, (name, low, high) in enumerate(zip(ranges["names"], ranges["min"], ranges["max"], strict=True)):
        span = f"{_plain(low):>10} always" if dim in ranges["flat"] else f"{_plain(low):>10} to {_plain(high)}"
        lines.append(f"  {dim:>3}  {name:<{width}}  {span}")
    return lines


def _lines(report: dict[str, Any]) -> list[str]:
    shortest, longest = report["episode_frames"]
    cameras = (f"{name} {size[1]}x{size[0]}" if size else name for name, size in report["cameras"].items())
    lines = [
        f"{report['path']}: {report['embodiment']}, {_rate(report)}",
        f"Episodes      {report['episodes']:,} of {shortest} to {longest} frames; {report['frames']:,} in all",
        f"Cameras       {brief(cameras, 20)}",
        f"Columns       {brief(report['columns'], 40)}",
        f"Instructions  {len(report['instructions'])}: {brief(map(repr, report['instructions']), 3)}",
        *_dimension_lines(report, "state"),
        *_dimension_lines(report, "action"),
        *_findings(report),
    ]
    if 0 < len(report["broken_episodes"]) < report["episodes"]:
        excluded = sorted({*report["broken_episodes"], *report["excluded_episodes"]})
        lines.append(f"To leave those out: data.exclude_episodes=[{','.join(map(str, excluded))}]")
    return lines

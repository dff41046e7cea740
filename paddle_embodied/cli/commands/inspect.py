"""Describe and check a dataset. The status is 1 if it could not be trained on."""

import argparse
import json
from pathlib import Path
from typing import Any

from paddle_embodied.cli import settings
from paddle_embodied.core.errors import UserError, brief


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="A folder, file or hub name.")
    parser.add_argument("dotlist", nargs="*", metavar="data.key=value", help="Such as data.action_keys=a,b.")
    parser.add_argument("--dataset-format", default="auto", metavar="NAME")
    parser.add_argument("--json", action="store_true", help="Print everything as JSON.")
    parser.add_argument("--preview", type=Path, metavar="DIR", help="Write contact sheets and action plots there.")
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model-name", metavar="NAME", help="Check and preview the data as this model sees it.")
    model.add_argument("-c", "--config-file", type=Path, metavar="FILE", help="The same, with a file's settings.")
    settings.add_import_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    from paddle_embodied.api.inspecting import inspect

    settings.apply_imports(arguments)
    model = arguments.config_file or arguments.model_name
    try:
        report = inspect(arguments.dataset, arguments.dataset_format, arguments.dotlist, model, arguments.preview)
    except UserError as error:
        if arguments.json:
            print(json.dumps({"path": arguments.dataset, "problems": [str(error)]}))
        raise
    print(json.dumps(report, indent=1) if arguments.json else "\n".join(map(_printable, _lines(report))))
    if arguments.preview and not arguments.json:
        print(f"Preview: {arguments.preview / 'report.html'}")
    return int(bool(report["problems"]))


def _printable(line: str) -> str:
    """A dataset's text must not steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)


def _lines(report: dict[str, Any]) -> list[str]:
    shortest, longest = report["episode_frames"]
    cameras = (f"{name} {size[1]}x{size[0]}" if size else name for name, size in report["cameras"].items())
    lines = [
        f"{report['path']}: {report['embodiment']}, {report['fps']:g} frames a second",
        f"Episodes      {report['episodes']:,} of {shortest} to {longest} frames; {report['frames']:,} in all",
        f"Cameras       {brief(cameras, 20)}",
        f"Columns       {brief(report['columns'], 40)}",
        f"Instructions  {len(report['instructions'])}: {brief(map(repr, report['instructions']), 3)}",
    ]
    for kind, ranges in report["ranges"].items():
        lines.append(f"{kind.title():<14}{len(ranges['min'])} dimensions from {brief(report[f'{kind}_keys'], 20)}")
        cells = [
            f"{dim:>3}: {low:>9.3g} to {high:<9.3g}"
            for dim, (low, high) in enumerate(zip(ranges["min"], ranges["max"], strict=True))
        ]
        lines += ["  " + " ".join(cells[start : start + 4]).rstrip() for start in range(0, len(cells), 4)]
    lines += [f"Warning: {text}" for text in report["warnings"]] + [f"Problem: {text}" for text in report["problems"]]
    if broken := report["broken_episodes"]:
        lines.append(f"To leave those out: data.exclude_episodes=[{','.join(map(str, broken))}]")
    return [*lines, "It cannot be trained on as it is." if report["problems"] else "It can be trained on."]

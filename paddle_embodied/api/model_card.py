"""An export's README.md, for whoever gets the policy. It names datasets and models, and never a path."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from paddle_embodied import __version__
from paddle_embodied.api.origin import config_of, run_folder_of
from paddle_embodied.checkpoint.native import FILE, ONNX
from paddle_embodied.checkpoint.reading import MANIFEST
from paddle_embodied.core.episode_records import EpisodeRecord
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.files import read_json, read_text
from paddle_embodied.core.hub import HubName, is_hub_name, open_folder
from paddle_embodied.core.layouts import Origin
from paddle_embodied.core.metrics import read_metrics
from paddle_embodied.core.model import Model
from paddle_embodied.evaluation.report import wilson
from paddle_embodied.evaluation.results import evaluations_in

CARD = "README.md"
_SCORES = {
    "val_action_error": "Mean absolute error on held-out episodes",
    "val_hold_still_error": "The same for holding still",
    "val_loss": "Loss on held-out data",
}
# All but plain punctuation; an underscore that is not inside a word; and what would start a link.
_MARKUP = re.compile(r"[^\w .,:;=%/()+-]|(?<![^\W_])_|_(?![^\W_])|(?<=:)/|(?<=www)\.")
_OTHER_LOADERS = {"lerobot": "LeRobot", "openpi": "openpi", "groot": "Isaac-GR00T", "transformers": "transformers"}


def public_name(location: str) -> str:
    """A hub name stays, and a path keeps its last part."""
    return location if is_hub_name(location) else PurePosixPath(location).name


def _text(value: Any) -> str:
    """Users' words must not become Markdown or HTML."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", str(value))


def _table(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *([_text(value) for value in row.values()] for row in rows)]
    return ["", *(f"| {' | '.join(cells)} |" for cells in lines)]


def write_card(folder: Path, origin: Origin, model: Model, layout: str, has_served_weights: bool) -> None:
    """`has_served_weights` is False if the run's scores are of other weights or settings than the export's."""
    base = config_of(origin).training.pretrained_checkpoint if origin.sections else origin.name
    lines = ["---", "library_name: paddle_embodied", *["pipeline_tag: robotics"] * bool(model.robots)]
    if base and is_hub_name(base) and (name := HubName.parse(base)):
        lines.append(f"base_model: {name.repo}")
    lines += ["---", "", f"# A {_text(model.config.model_type)} model", "", f"From paddle_embodied {__version__}."]
    lines += ["", "## Base and licence", "", *_ancestors(base)]
    if model.robots:
        lines += ["", "## Robots", *_table(list(_robots(model)))]
    if records := [*origin.trained_on, *origin.own_episodes]:
        lines += ["", "## Data", *_table(list(map(_dataset, records)))]
    scores = list(_scores(origin)) if has_served_weights else []
    lines += ["", "## Scores", *(_table(scores) if scores else ["", "None was recorded for these weights."])]
    command = "serve FOLDER" if model.robots else "generate FOLDER --help"
    lines += ["", "## Running it", "", "```sh", f"paddle-embodied {command}", "```"]
    if layout in _OTHER_LOADERS:
        lines += ["", f"The folder is in the layout of {_OTHER_LOADERS[layout]}, whose loader takes it too."]
    elif layout == ONNX:
        lines += ["", "It holds ONNX graphs, and needs no Paddle: install with `PADDLE_EMBODIED_INSTALL=onnx`."]
    (folder / CARD).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _dataset(record: EpisodeRecord) -> dict[str, str]:
    episodes = f"{len(record.episodes):,} episodes" if record.episodes else "Not stated"
    return {"Dataset": public_name(record.dataset), "Trained on": f"{record.rows:,} rows" if record.rows else episodes}


def _robots(model: Model) -> Iterator[dict[str, Any]]:
    for name, robot in model.robots.items():
        yield {
            "Robot": name,
            "Cameras": ", ".join(f"{camera} ({w}x{h})" for camera, (h, w) in robot.active_cameras.items()) or "None",
            "State": ", ".join(robot.state_names) or f"{robot.state_dim} dimensions",
            "Action": ", ".join(robot.action_names) or f"{robot.action_dim} dimensions",
            "Steps a second": f"{robot.fps:g}" if robot.fps else "Not stated",
        }


def _ancestors(base: str | None, depth: int = 20) -> Iterator[str]:
    """A run that started from one of ours has that one's base too."""
    if not base or not depth:
        yield "- It started from random weights, apart from any pretrained encoder that its settings name."
        return
    try:
        folder, _ = open_folder(base, "base")
        files = [name for name in (FILE, "run.json") if folder.has(name)]
        if files:
            yield f"- It goes on from {_text(public_name(base))}."
            yield from _ancestors(folder.read_json(files[0])["training"]["pretrained_checkpoint"], depth - 1)
            return
        licence = _licence(read_text(folder.path(CARD))) if folder.has(CARD) else None
        terms = f"whose licence is {_text(licence)}" if licence else "whose files state no licence"
    except UserError:
        terms = "whose licence could not be looked up"
    yield f"- Its base is {_text(public_name(base))}, {terms}. Check the base's terms before you share it."


def _licence(card: str) -> str | None:
    header = re.match(r"---\n(.*?)\n---", card, re.DOTALL)
    stated = dict(re.findall(r"^(license|license_name): *['\"]?([^'\"\n]+)", header[1] if header else "", re.MULTILINE))
    return stated.get("license_name") or stated.get("license")


def _scores(origin: Origin) -> Iterator[dict[str, str]]:
    run = run_folder_of(origin)
    if run and os.path.exists(manifest := Path(origin.name, MANIFEST)):
        step = read_json(manifest)["step"]
        for row in (row for row in read_metrics(run) if row["step"] == step):
            yield from ({"Measure": text, "Score": f"{row[key]:.4g}"} for key, text in _SCORES.items() if row.get(key))
    for item in evaluations_in(run, origin.name):
        successes, count = sum(row["success"] for row in item.rows), len(item.rows)
        low, high = wilson(successes, count)
        yield {
            "Measure": f"Success in {item.describe_protocol()}{item.describe_serving()}",
            "Score": f"{successes} of {count} (95% interval {low:.0%} to {high:.0%})",
        }

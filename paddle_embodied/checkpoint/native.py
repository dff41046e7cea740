"""Our own layout: all that serving needs besides the weights. Checkpoints and exports both carry it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from paddle_embodied.checkpoint import migration, reading
from paddle_embodied.checkpoint.reading import Checkpoint
from paddle_embodied.checkpoint.weights import MergedAdapters, Weights, weights_in
from paddle_embodied.core.config import RunConfig, TrainingConfig
from paddle_embodied.core.episode_records import EpisodeRecord
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import check_version, read_json, write_json
from paddle_embodied.core.hub import Folder, HubFolder, LocalFolder
from paddle_embodied.core.layouts import Layout, Origin, Request
from paddle_embodied.core.model import Model
from paddle_embodied.core.sample import Robot
from paddle_embodied.core.settings import build
from paddle_embodied.robots.statistics import summaries_from_json, summaries_to_json

FORMAT_VERSION = 3
RUN_FILE = "run.json"  # in a run's folder: the settings of its latest start
ONNX = "onnx"  # the layout of an export that has graphs in place of weights
FILE, STATISTICS_FILE, EPISODES_FILE = "run_config.json", "statistics.json", "trained_episodes.json"


class NativeLayout(Layout):
    """Of a run it takes the newest sound checkpoint, and of a checkpoint the moving average, if `averaged`."""

    name = "native"

    def __init__(self, find_family: Callable[[str], type[Model]], averaged: bool = True) -> None:
        self.find_family, self.averaged = find_family, averaged

    def recognises(self, folder: Folder) -> bool:
        return folder.has(FILE) or folder.has(RUN_FILE) or bool(folder.glob(f"checkpoints/step_*/{reading.MANIFEST}"))

    def read(self, folder: Folder, request: Request) -> Origin:
        require(not request.robot.statistics, f"{folder} has its statistics. Leave robot.statistics out.")
        path = _download(folder)
        checkpoints = [path] if (path / reading.MANIFEST).exists() else reading.list_checkpoints(path)
        path = reading.newest_sound(checkpoints) if checkpoints else path
        require(
            (path / FILE).exists(),
            f"{folder} holds no checkpoint or export of paddle_embodied. Give a run's --output-dir once it has saved, "
            "or one of its checkpoints/step_N.",
        )
        origin = self.describe(path)
        training = build(TrainingConfig, origin.sections["training"], "training")

        def open_weights() -> Weights:
            require(not origin.is_onnx, f"{folder} is an ONNX export, which only acts. Give the run that it came from.")
            stored = Checkpoint(path, self.averaged) if checkpoints else weights_in(LocalFolder(path))
            return MergedAdapters(stored, training.lora_alpha / training.lora_r)

        return origin.replace(open_weights=open_weights)

    def describe(self, path: Path) -> Origin:
        """One checkpoint or export, without its weights."""
        try:
            values = read_json(path / FILE)
            version, family = values.get("format_version"), self.find_family(values["model"]["model_type"])
            check_version(version, FORMAT_VERSION, path / FILE)
            values["statistics"] = read_json(path / STATISTICS_FILE)
            values["episodes"] = read_json(path / EPISODES_FILE) if version > 1 else None
            values = migration.upgraded(values, family)
            episodes = {
                key: [build(EpisodeRecord, item, key) for item in values["episodes"][key]] for key in ("earlier", "own")
            }
            return Origin(
                values["model"],
                robots=[build(Robot, robot, "robot") for robot in values["robots"]],
                statistics={name: summaries_from_json(own) for name, own in values["statistics"].items()},
                trained_on=episodes["earlier"],
                robot_settings=values["robot_settings"],
                trained_slots=values["trained_slots"],
                folder=path,
                sections={section: values[section] for section in ("data", "training")},
                own_episodes=episodes["own"],
                has_our_names=values["layout"] == self.name,
                is_onnx=values["layout"] == ONNX,
                name=str(path),
                family=family,
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path / FILE}, or a JSON file beside it, is damaged ({error!r}).") from None


def _download(folder: Folder) -> Path:
    """Of a run on the hub, only its newest checkpoint is fetched."""
    if not isinstance(folder, HubFolder):
        return folder.fetch([])
    steps = reading.in_step_order(Path(name).parent for name in folder.glob(f"checkpoints/step_*/{reading.MANIFEST}"))
    starts = (f"{steps[-1].as_posix()}/", f"checkpoints/{reading.FROZEN}") if steps else ""
    return folder.fetch(name for name in folder.files if name.startswith(starts))


def write_description(folder: Path, config: RunConfig, model: Model, history: Origin, layout: str = "native") -> None:
    """`history` gives the episodes and slots that were trained. `layout` is "upstream" if the tensors' names are."""
    if model.reads_text:
        model.tokenizer.save(folder / "tokenizer")
    statistics = {
        name: {kind: item.with_scales() for kind, item in own.items()} for name, own in model.statistics.items()
    }
    write_json(folder / STATISTICS_FILE, {name: summaries_to_json(own) for name, own in statistics.items()})
    records = {"earlier": history.trained_on, "own": history.own_episodes}
    write_json(folder / EPISODES_FILE, {key: list(map(vars, listed)) for key, listed in records.items()})
    robots = {
        "robots": [dataclasses.asdict(robot) for robot in model.robots.values()],
        "robot_settings": {name: own.settings for name, own in model.embodiments.items()},
        "trained_slots": history.slots_in_use,
    }
    write_json(folder / FILE, {"format_version": FORMAT_VERSION, "layout": layout, **robots, **config.to_dict()})

"""Checks a dataset, and previews it as a model would see it."""

import contextlib
import dataclasses
import logging
import logging.handlers
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from paddle_embodied.api.choices import load_config
from paddle_embodied.api.trials import try_data
from paddle_embodied.core.config import ReaderConfig, RunConfig
from paddle_embodied.core.config_files import parse_dotlist
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.model import Model
from paddle_embodied.core.sample import Robot, Sample
from paddle_embodied.core.settings import build
from paddle_embodied.data.inspection import inspect_dataset, write_preview
from paddle_embodied.data.opening import open_dataset
from paddle_embodied.data.scan import DatasetScan
from paddle_embodied.transforms.images import Resize
from paddle_embodied.transforms.pipeline import Pipeline


def inspect(
    path: str, format: str, dotlist: Sequence[str], model: str | Path | None, preview: Path | None
) -> dict[str, Any]:
    config, overrides = load_config(model, *dotlist) if model else None, parse_dotlist(dotlist)
    require(config or set(overrides) <= {"data"}, "Without --model-name or -c, only data.* settings apply.")
    settings = config.data if config else build(ReaderConfig, overrides.get("data", {}), "data")
    scan = DatasetScan(open_dataset(path, format, settings))
    report, as_seen = inspect_dataset(scan), None
    if config and not report["problems"]:
        with _collected_warnings() as warnings:
            try:
                as_seen = _model_view(try_data(_on_dataset(config, path, format)).family, scan.robot)
            except UserError as error:
                report["problems"].append(str(error))
        told = [text.partition(". ")[0].removesuffix(".") for text in report["warnings"]]
        report["warnings"] += [text for text in warnings if not any(start in text for start in told)]
    if preview:
        require(
            not preview.resolve().is_relative_to(scan.dataset.path),
            "--preview is inside the dataset. Choose another folder.",
        )
        write_preview(scan, report, preview, as_seen)
    return report


def _on_dataset(config: RunConfig, path: str, format: str) -> RunConfig:
    training = dataclasses.replace(config.training, dataset_path=path, dataset_format=format)
    return dataclasses.replace(config, data=dataclasses.replace(config.data, mixture=()), training=training)


@contextlib.contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    """What a run would log goes into the report instead."""
    logger, collector = logging.getLogger("paddle_embodied"), logging.handlers.BufferingHandler(sys.maxsize)
    before, warnings = (logger.handlers, logger.propagate), list[str]()
    logger.handlers, logger.propagate = [collector], False
    try:
        yield warnings
    finally:
        logger.handlers, logger.propagate = before
        warnings += [record.getMessage() for record in collector.buffer if record.levelno >= logging.WARNING]


def _model_view(model: Model, robot: Robot) -> Callable[[Sample], Sample]:
    """The family's resizing for a sample of images, and else its action transforms and scaling."""
    pipeline, own = Pipeline(model, model.statistics), model.robots[robot.embodiment]
    resize = Resize({camera: size for camera in robot.cameras if (size := model.episodes.resize(own, camera))})
    return lambda sample: (
        resize.apply(sample, None) if sample.images else pipeline.scaled(sample.replace(embodiment=robot.embodiment))
    )

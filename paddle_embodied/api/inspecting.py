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
from paddle_embodied.api.datasets import given_data
from paddle_embodied.api.trials import try_data
from paddle_embodied.core.config_files import parse_dotlist
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.model import Model
from paddle_embodied.core.sample import Robot, Sample
from paddle_embodied.data import agreement
from paddle_embodied.data.inspection import inspect_dataset, write_preview
from paddle_embodied.data.mixture import episode_entries, robots_of, scan_datasets
from paddle_embodied.data.opening import open_dataset
from paddle_embodied.data.scan import DatasetScan
from paddle_embodied.transforms.images import Resize
from paddle_embodied.transforms.pipeline import Pipeline


def inspect(
    paths: Sequence[str], format: str, dotlist: Sequence[str], model: str | Path | None, preview: Path | None
) -> dict[str, Any]:
    """One dataset's report. Several come as `datasets`, beside the `problems` and `warnings` of mixing them."""
    require(model or set(parse_dotlist(dotlist)) <= {"data"}, "Without --model-name or -c, only data.* settings apply.")
    data, training = given_data(paths, format, dotlist, model)
    opened = [open_dataset(entry.path, entry.format, entry.inheriting(data)) for entry in episode_entries(data)]
    scans = list(map(DatasetScan, opened or [open_dataset(str(training.dataset_path), training.dataset_format, data)]))
    reports, family = list(map(inspect_dataset, scans)), None
    whole: dict[str, Any] = reports[0] if len(reports) == 1 else {"datasets": reports, "warnings": [], "problems": []}
    if (model or len(reports) > 1) and not any(report["problems"] for report in reports):
        with _collected_warnings() as warnings:
            try:
                if model:
                    config = dataclasses.replace(load_config(model, *dotlist), data=data, training=training)
                    family = try_data(config).family
                else:
                    parts = scan_datasets(data, training)
                    robots_of(parts)  # which refuses other widths
                    warnings += agreement.differences([part.scan for part in parts])
            except UserError as error:
                whole["problems"].append(str(error))
        told = [text.partition(". ")[0].removesuffix(".") for report in reports for text in report["warnings"]]
        whole["warnings"] += [text for text in warnings if not any(start in text for start in told)]
    if preview:
        require(
            not any(preview.resolve().is_relative_to(scan.dataset.path) for scan in scans),
            "--preview is inside the dataset. Choose another folder.",
        )
        views = [family and _model_view(family, scan.robot) for scan in scans]
        write_preview(preview, whole, list(zip(scans, reports, views, strict=True)))
    return whole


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

"""Checks a dataset, and previews it as a model would see it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from paddle_embodied.api.choices import load_config
from paddle_embodied.api.configs import family_class
from paddle_embodied.core.config import ReaderConfig, RunConfig
from paddle_embodied.core.config_files import parse_dotlist
from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Sample
from paddle_embodied.core.settings import build
from paddle_embodied.data.frame_cache import FrameCache
from paddle_embodied.data.inspection import inspect_dataset, write_preview
from paddle_embodied.data.opening import open_dataset
from paddle_embodied.data.scan import DatasetScan
from paddle_embodied.data.summaries import compute_statistics
from paddle_embodied.data.windows import Part, Windows
from paddle_embodied.transforms.images import Resize
from paddle_embodied.transforms.vectors import Normalize


def inspect(
    path: str, format: str, dotlist: Sequence[str], model: str | Path | None, preview: Path | None
) -> dict[str, Any]:
    config, overrides = load_config(model, *dotlist) if model else None, parse_dotlist(dotlist)
    require(config or set(overrides) <= {"data"}, "Without --model-name or -c, only data.* settings apply.")
    settings = config.data if config else build(ReaderConfig, overrides.get("data", {}), "data")
    scan = DatasetScan(open_dataset(path, format, settings))
    report = inspect_dataset(scan)
    as_seen = _model_view(scan, config) if config and not report["problems"] else None
    if preview:
        require(
            not preview.resolve().is_relative_to(scan.dataset.path),
            "--preview is inside the dataset. Choose another folder.",
        )
        write_preview(scan, report, preview, as_seen)
    return report


def _model_view(scan: DatasetScan, config: RunConfig) -> Callable[[Sample], Sample]:
    """The family's resizing, action transforms and scaling. Text is left out, so no tokenizer is fetched."""
    robot = scan.robot
    family = family_class(config.model.model_type)(config.model, [robot], "builtin").episodes
    statistics = compute_statistics(Windows([Part(scan, scan.episode_ids)], family, FrameCache(0)))
    sizes = {camera: size for camera in robot.cameras if (size := family.resize(robot, camera))}
    scaling = [step for step in family.transforms(robot, statistics) if isinstance(step, Normalize)]

    def as_seen(sample: Sample) -> Sample:
        for step in [Resize(sizes)] if sample.images else [*family.action_transforms(robot), *scaling]:
            sample = step.apply(sample, None)
        return sample

    return as_seen

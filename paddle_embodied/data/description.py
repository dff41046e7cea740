"""Says what a run will give its model, and what in the data it will not use."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from paddle_embodied.core.config import DataConfig
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.sample import Robot
from paddle_embodied.data import agreement
from paddle_embodied.data.frame_cache import FrameCache
from paddle_embodied.data.marks import check_settings, report_marks
from paddle_embodied.data.sampler import STRETCH
from paddle_embodied.data.scan import DatasetScan
from paddle_embodied.data.windows import Part, Windows

logger = logging.getLogger(__name__)

_TEXT_SETTINGS = ("instruction", "instruction_key", "advantage_key")
_CHEAP_KEYFRAME_INTERVAL = 8  # up to this, decoding one frame costs little more than decoding in order
_LEAST_CHOSEN_WINDOW = 8 * STRETCH  # a smaller one would fill a batch from too few episodes
_USABLE_SHARE = 0.7  # of the cache. The rest is for eviction in batches, and for clips that reach past their stretch


def report_warnings(parts: Sequence[Part], reads_text: bool) -> None:
    """Before the model is built, since they may explain why it refuses the data. Each is given once."""
    datasets_by_warning: dict[str, list[str]] = {}
    for part in parts:
        for key in _TEXT_SETTINGS:
            is_set = getattr(part.scan.dataset.config, key) is not None
            require(reads_text or not is_set, f"This model reads no text, so data.{key} does nothing. Leave it out.")
        for warning in part.scan.warnings:
            if reads_text or not any(f"data.{key}" in warning for key in _TEXT_SETTINGS):
                datasets_by_warning.setdefault(warning, []).append(part.scan.dataset.name)
    for warning, names in datasets_by_warning.items():
        logger.warning(f"{brief(names, 4)}: {warning}")
    for warning in agreement.differences([part.scan for part in parts]):
        logger.warning(warning)


def report_inputs(windows: Windows, config: DataConfig) -> None:
    """Datasets that give the model the same inputs share their lines."""
    alike: dict[str, list[DatasetScan]] = {}
    for part in windows.parts:
        robot = windows.family.robots[part.scan.robot.embodiment]
        alike.setdefault(_inputs(part.scan, robot), []).append(part.scan)
    for inputs, scans in alike.items():
        episodes = sum(len(scan.episode_ids) for scan in scans)
        names = brief((scan.dataset.name for scan in scans), 4)
        logger.info(f"{names}: {episodes:,} episode{'s' * (episodes > 1)} of {inputs}")
    for part, counts in zip(windows.parts, windows.episode_sizes, strict=True):
        if short := [episode for episode, count in zip(part.episodes, counts, strict=True) if not count]:
            logger.warning(
                f"{part.scan.dataset.name}: Episodes {brief(short)} are not used, since a sample of this model needs "
                f"{windows.family.min_steps(part.scan.robot)} frames. A shorter clip or horizon would use them."
            )
    for part in windows.parts:
        check_settings(part.scan.dataset.config, part.scan.dataset.name)
        if part.marks:
            report_marks(part.scan.dataset, part.marks)
    for warning in _cache_warnings(windows, config):
        logger.warning(warning)


def _inputs(scan: DatasetScan, as_modelled: Robot) -> str:
    dataset, robot = scan.dataset, scan.robot
    sizes = {name: robot.cameras[name] for name in as_modelled.cameras if name in robot.cameras}
    cameras = (f"{name} {width}x{height}" for name, (height, width) in sizes.items())
    return (
        f"'{robot.embodiment}' at {described_rate(robot.fps)}\n"
        f"  cameras  {brief(cameras, 20)}\n"
        f"  state    {_columns(dataset.state_keys, robot.state_dim)}\n"
        f"  action   {_columns(dataset.action_keys, robot.action_dim)}"
    )


def described_rate(fps: float | None) -> str:
    return f"{fps:g} frames a second" if fps else "an unknown rate (data.fps states it)"


def _columns(keys: Sequence[str], width: int) -> str:
    return f"{brief(keys, 20)} ({width} dimension{'s' * (width != 1)})" if keys else "none"


class _CacheFit(NamedTuple):
    needed: int  # bytes, for all the frames
    window: int  # the largest shuffle window whose frames it holds
    interval: int  # between keyframes

    def is_slow(self, cache: FrameCache) -> bool:
        return 0 < cache.limit < self.needed and self.interval > _CHEAP_KEYFRAME_INTERVAL


def _cache_fit(windows: Windows) -> _CacheFit:
    cache, needed, frames = windows.cache, 0, 0
    for part in windows.parts:
        robot = windows.family.robots[part.scan.robot.embodiment]
        sizes = part.scan.robot.cameras.items()
        count = sum(part.scan.dataset.lengths[episode] for episode in part.episodes)
        needed += count * sum(cache.bytes_a_frame(size, windows.family.resize(robot, name)) for name, size in sizes)
        frames += count
    fitting = int(_USABLE_SHARE * cache.limit * frames / max(1, needed)) - 2 * STRETCH * len(windows.parts)
    return _CacheFit(needed, fitting, max(part.scan.keyframe_interval for part in windows.parts))


def chosen_shuffle_window(windows: Windows) -> int | None:
    """For a new run whose frames would mostly be decoded again for each sample."""
    fit = _cache_fit(windows)
    if not fit.is_slow(windows.cache) or fit.window < _LEAST_CHOSEN_WINDOW:
        return None
    window = fit.window // 100 * 100
    logger.info(
        f"The resized frames outgrow the cache, so this run shuffles {window:,} samples at a time. A larger "
        "data.frame_cache_gb mixes more, and data.shuffle_window=0 shuffles all of them, slowly."
    )
    return window


def _cache_warnings(windows: Windows, config: DataConfig) -> list[str]:
    needed, fitting, interval = fit = _cache_fit(windows)
    is_too_wide = needed > windows.cache.limit and (config.shuffle_window or 0) > fitting
    if not (is_too_wide if config.shuffle_window else fit.is_slow(windows.cache)):
        return []
    mend = "Raise data.frame_cache_gb"
    if fitting >= 2 * STRETCH:
        mend += f", or set data.shuffle_window={fitting // 100 * 100}"
    if not config.jpeg_quality:
        mend += ", or store smaller frames with data.jpeg_quality=90"
    reason = f"a window of {config.shuffle_window}" if config.shuffle_window else f"a keyframe every {interval} frames"
    return [
        f"The resized frames take about {needed / 1e9:.3g} GB, and the cache holds {config.frame_cache_gb:.3g} GB. "
        f"With {reason}, loading will be slow. {mend}."
    ]

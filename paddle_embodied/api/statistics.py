"""Gives each robot of a run its statistics: the data's, or the checkpoint's once they are checked against the data."""

import logging
from collections.abc import Sequence

import numpy as np

from paddle_embodied.api.inheriting import means_the_same
from paddle_embodied.core.config import RunConfig, TrainingConfig
from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.layouts import Origin
from paddle_embodied.core.model import Model
from paddle_embodied.data.frame_cache import FrameCache
from paddle_embodied.data.summaries import summarise, widen
from paddle_embodied.data.windows import Part, Windows
from paddle_embodied.robots import ranges
from paddle_embodied.robots.embodiment import Embodiment
from paddle_embodied.robots.matching import Match
from paddle_embodied.robots.scaling import Scale
from paddle_embodied.robots.statistics import Summaries
from paddle_embodied.transforms.vectors import Normalize

logger = logging.getLogger(__name__)


def _measured(model: Model, name: str, parts: Sequence[Part]) -> Summaries:
    return summarise(Windows(parts, model.episodes, FrameCache(0)), model.robots[name])


def _target_scale(model: Model, name: str, summaries: Summaries) -> Scale | None:
    """None if the model clips its targets, or has a way of its own to scale them."""
    steps = model.episodes.transforms(model.robots[name], {name: summaries})
    free = (step.actions for step in steps if isinstance(step, Normalize) and np.isinf(step.target_limit).all())
    return next((scale for scale in free if scale.centre.ndim == 1), None)


def statistics_of_new_run(
    item: Match, parts: Sequence[Part], model: Model, config: RunConfig, origin: Origin, is_scaling_chosen: bool
) -> Summaries:
    """`parts` are the robot's training episodes."""
    name = item.embodiment.name
    data = _measured(model, name, parts)
    chosen = computed = widen(data, name)
    model.check_data(item.embodiment.robot, computed)
    if kept := _kept(item, computed, model, config, origin):
        chosen = {**computed, **_fitted(name, kept, data, computed, model, config)}
    scale = _target_scale(model, name, chosen)
    sizes = ranges.scaled_size(data["action"], scale) if scale else np.zeros(1)
    most = max(config.training.loss_spike_threshold, TrainingConfig.loss_spike_threshold)
    if np.mean(sizes**2) > most:  # about the loss of an untrained network
        large = np.flatnonzero(sizes**2 > most)
        reach = np.abs(data["action"].bounds)[:, large].max()
        mend = "Set model.scaling=mean_std" + (" and --statistics data" if kept else "")
        message = (
            f"Action dimensions {brief(large)} of '{name}' reach {reach:.4g}, and are not scaled. The loss would be so "
            f"large that steps are skipped. {mend}."
        )
        require(is_scaling_chosen or kept, message)
        logger.warning(message)
    return chosen


def _kept(item: Match, computed: Summaries, model: Model, config: RunConfig, origin: Origin) -> Summaries | None:
    """The origin's, if it knows the robot and they still mean the same."""
    asked, name, known = config.training.statistics, item.embodiment.name, item.known
    if asked == "data" or (asked is None and not origin.keeps_statistics) or not (known and known.statistics):
        return None
    steps = [len(own["action_by_step"].mean) for own in (known.statistics, computed) if "action_by_step" in own]
    if not means_the_same(known, model, config, origin):
        obstacle = "your model settings change what its actions mean"
    elif len(steps) == 2 and steps[0] < steps[1]:
        obstacle = "its horizon is longer than the checkpoint's"
    else:
        logger.info(f"'{name}' keeps the checkpoint's statistics. --statistics data would recompute them.")
        return known.statistics
    require(not asked, f"--statistics checkpoint cannot be honoured for '{name}': {obstacle}. Leave it out.")
    logger.warning(f"'{name}' gets its statistics from the data: {obstacle}.")
    return None


def _fitted(
    name: str, kept: Summaries, data: Summaries, computed: Summaries, model: Model, config: RunConfig
) -> Summaries:
    scale = _target_scale(model, name, {**computed, **kept})
    is_scaled = getattr(model.config, "scaling", None) != "identity"
    if config.training.statistics == "checkpoint":
        if scale and (blown := ranges.blown_up(data["action"], scale)).any():
            columns = ranges.described({"action": blown}, data, kept)
            raise UserError(
                f"The checkpoint's scales would make the loss huge for '{name}', in {columns}. Leave --statistics "
                "checkpoint out, to recompute those."
            )
    elif is_scaled and (unfit := ranges.unfit_columns(data, kept, scale)):
        logger.warning(
            f"The checkpoint's scales do not fit '{name}' in {ranges.described(unfit, data, kept)}. Those are "
            "recomputed from the data."
        )
        kept = ranges.with_columns(kept, unfit, computed)
    mend = "If the units or the workspace differ, use --statistics data."
    _warn_of_other_ranges(f"'{name}'", data, kept, mend)
    return kept


def _warn_of_other_ranges(what: str, data: Summaries, kept: Summaries, mend: str) -> None:
    for how, find in {"goes outside": ranges.outside_columns, "fills little of": ranges.shrunken_columns}.items():
        if columns := find(data, kept):
            logger.warning(f"{what} {how} the checkpoint's range in {ranges.described(columns, data, kept)}. {mend}")


def check_added_episodes(own: Embodiment, added: Part, model: Model) -> None:
    """A resumed run keeps its statistics, so episodes that are new to it must fit them."""
    scale, dataset, kept = _target_scale(model, own.name, own.statistics), added.scan.dataset, own.statistics
    enough = model.episodes.min_steps(own.robot)
    episodes = [episode for episode in added.episodes if dataset.lengths[episode] >= enough]
    if not episodes:
        return
    faults = {}
    for episode in episodes:  # one among many would vanish in their common quantiles
        data = summarise(Windows([Part(added.scan, [episode])], model.episodes, FrameCache(0)), own.robot, cached=False)
        model.check_data(own.robot, data)
        outside = ranges.outside_columns(data, kept)
        unfit = {k: mask & outside.get(k, False) for k, mask in ranges.unfit_columns(data, kept, scale).items()}
        if text := ranges.described(unfit, data, kept):
            faults[episode] = text
    if faults and getattr(model.config, "scaling", None) != "identity":
        excluded = ",".join(map(str, sorted({*dataset.config.exclude_episodes, *faults})))
        raise UserError(
            f"Episodes {brief(faults)} of {dataset.name} are new to this run, and its scales do not fit them in "
            f"{next(iter(faults.values()))}. Start a new run from it with --pretrained-checkpoint, which recomputes "
            f"those, or set data.exclude_episodes=[{excluded}]"
        )
    together = _measured(model, own.name, [added._replace(episodes=episodes)])
    mend = "If the units differ, leave those episodes out with data.exclude_episodes."
    _warn_of_other_ranges(f"What was added to {dataset.name}", together, kept, mend)

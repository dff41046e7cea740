"""What a resumed run keeps of its data settings although its command does not spell them out."""

import dataclasses
import logging
from collections.abc import Sequence

from paddle_embodied.api.origin import config_of
from paddle_embodied.core.config import DataConfig, MixedDataset, RunConfig
from paddle_embodied.core.episode_records import EpisodeRecord
from paddle_embodied.core.layouts import Origin

# Left unset, these would be decided afresh, and the run may have had them otherwise.
_KEPT_WHEN_UNSET = ("instruction_key", "match_datasets")


def with_kept_data_settings(asked: RunConfig, saved: RunConfig, warn: bool = False) -> RunConfig:
    defaults = DataConfig()
    unset = [key for key in _KEPT_WHEN_UNSET if getattr(asked.data, key) == getattr(defaults, key)]
    if asked.choices and asked.choices.shipped_augmentation == asked.data.augmentation:
        unset.append("augmentation")
    data = dataclasses.replace(asked.data, **{key: getattr(saved.data, key) for key in unset})
    if len(data.mixture) == len(saved.data.mixture):
        entries = zip(data.mixture, saved.data.mixture, strict=True)
        data = dataclasses.replace(data, mixture=tuple(_kept_entry(*pair, data, warn) for pair in entries))
    path = _kept_revision(asked.training.dataset_path, saved.training.dataset_path)
    return dataclasses.replace(asked, data=data, training=dataclasses.replace(asked.training, dataset_path=path))


def _kept_revision(asked: str | None, saved: str | None) -> str | None:
    return saved if asked and saved == f"{asked}@main" else asked


def _kept_entry(asked: MixedDataset, saved: MixedDataset, section: DataConfig, warn: bool) -> MixedDataset:
    """An entry that was saved with no keys of its own inherited even those that it set to their default."""
    asked = dataclasses.replace(asked, path=_kept_revision(asked.path, saved.path) or "")
    if dataclasses.replace(asked, own_keys=saved.own_keys) != saved:
        return asked
    before, now = vars(saved.inheriting(section)), vars(asked.inheriting(section))
    inherited = [f"{key}={before[key]}" for key in asked.own_keys if before[key] != now[key]]
    if inherited and warn:
        logging.getLogger(__name__).warning(
            f"{asked.path} goes on with {', '.join(inherited)}, which this run inherited from the `data:` section. "
            "A new run would use the entry's own values."
        )
    return saved


def changed_run_settings(config: RunConfig, origin: Origin) -> dict[str, list[str]]:
    """The keys of `data:` and of `training:` that differ from the checkpoint's."""
    saved = config_of(origin)
    before, now = saved.to_dict(), with_kept_data_settings(config, saved).to_dict()
    return {
        section: [key for key, value in before[section].items() if key != "resume" and now[section][key] != value]
        for section in ("data", "training")
    }


def earlier_episodes(config: RunConfig, origin: Origin) -> Sequence[EpisodeRecord]:
    """What the weights were trained on before this run. A resumed run's own episodes count if it picks new ones."""
    if origin.resumed:
        changed = changed_run_settings(config, origin)
        picks_anew = {"episodes", "exclude_episodes", "validation_ids", "mixture"} & set(changed["data"])
        if not picks_anew and not {"dataset_path", "validation_episodes"} & set(changed["training"]):
            return origin.trained_on
    return [*origin.trained_on, *origin.own_episodes]

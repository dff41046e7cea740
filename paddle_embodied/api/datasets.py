"""Opens datasets, and turns a run's data settings into its family and samples."""

import dataclasses
import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.api.choices import given_model_settings, load_config
from paddle_embodied.api.configs import family_class
from paddle_embodied.api.inheriting import settle_config, settle_robots, with_known_widths
from paddle_embodied.api.origin import config_of, tokenizer_source
from paddle_embodied.api.statistics import check_added_episodes, statistics_of_new_run
from paddle_embodied.core.config import DataConfig, MixedDataset, ReaderConfig, RunConfig, TrainingConfig
from paddle_embodied.core.config_files import parse_dotlist
from paddle_embodied.core.episode_records import EpisodeRecord
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.layouts import Origin
from paddle_embodied.core.model import Model
from paddle_embodied.core.processors import (
    CONVERSATIONS,
    EPISODES,
    ConversationProcessor,
    CoTrainingProcessor,
    EpisodeProcessor,
    Processor,
    Sources,
)
from paddle_embodied.core.sample import Robot, SampleSource, is_wrist_camera
from paddle_embodied.core.settings import build
from paddle_embodied.data import opening
from paddle_embodied.data.chains import Chain, chained, episodes_in
from paddle_embodied.data.dataset import Dataset
from paddle_embodied.data.description import chosen_shuffle_window, report_inputs, report_warnings
from paddle_embodied.data.frame_cache import FrameCache
from paddle_embodied.data.held_out import Split, split_parts
from paddle_embodied.data.limits import check_limits
from paddle_embodied.data.marks import read_marks
from paddle_embodied.data.mixture import conversation_entries, robots_of, scan_datasets
from paddle_embodied.data.offsets import check_offsets
from paddle_embodied.data.records import added_episodes
from paddle_embodied.data.sampler import Sampler
from paddle_embodied.data.windows import Part, Windows
from paddle_embodied.packing.rows import FileRows, hold_out_rows, without_held_out_rows
from paddle_embodied.robots.conventions import Conventions, shown_by_data
from paddle_embodied.robots.matching import Match
from paddle_embodied.robots.statistics import Statistics
from paddle_embodied.transforms.pipeline import Pipeline

logger = logging.getLogger(__name__)


def open_dataset(path: str | os.PathLike[str], format: str = "auto", **settings: Any) -> Dataset:
    """A folder, file or hub name. `settings` are those of the `data:` section, such as `action_keys` and `cameras`."""
    dataset = opening.open_dataset(path, format, build(ReaderConfig, settings, "data"))
    for warning in dataset.warnings:
        logger.warning(f"{dataset.name}: {warning}")
    return dataset


def given_data(
    paths: Sequence[str], format: str, dotlist: Sequence[str], source: str | Path | None
) -> tuple[DataConfig, TrainingConfig]:
    """For a command that takes datasets. `paths` replace those of the config, if `source` names one."""
    if source:
        config = load_config(source, *dotlist)
        data, training = config.data, config.training
    else:
        data, training = build(DataConfig, parse_dotlist(dotlist, ("data",)).get("data", {}), "data"), TrainingConfig()
    if paths:
        mixture = tuple(MixedDataset(path=path, format=format) for path in paths) if len(paths) > 1 else ()
        data = dataclasses.replace(data, mixture=mixture)
        training = dataclasses.replace(training, dataset_path=None if mixture else paths[0], dataset_format=format)
    require(training.dataset_path or data.mixture, "Name a dataset, or give -c with a file that names some.")
    require(
        len(paths) < 2 or (data.episodes is None and not data.exclude_episodes),
        "Episode numbers belong to one dataset. Give them in its entry of data.mixture.",
    )
    return data, training


def check_outside_datasets(folder: Path, setting: str, data: DataConfig, training: TrainingConfig) -> None:
    for name in filter(None, (training.dataset_path, *(entry.path for entry in data.mixture))):
        dataset = Path(name).expanduser().resolve()
        require(not folder.is_relative_to(dataset), f"{setting} is inside the dataset {dataset}. Choose another.")


def absolute(name: str) -> str:
    """A hub name stays as it is."""
    path = Path(name).expanduser()
    return str(path.resolve()) if name and path.exists() else name


def with_absolute_datasets(config: RunConfig) -> RunConfig:
    """So that a checkpoint finds its data, and its base, from any folder."""
    path = config.training.dataset_path
    mixture = tuple(dataclasses.replace(entry, path=absolute(entry.path)) for entry in config.data.mixture)
    start = config.training.pretrained_checkpoint
    if start and os.path.exists(start):  # not resolved: in the hub's cache, that would lose a file's name
        start = os.path.abspath(start)
    training = dataclasses.replace(config.training, dataset_path=path and absolute(path), pretrained_checkpoint=start)
    others = {key: getattr(config.data, key, None) for key in ("feature_cache", "validation_path")}
    paths: dict[str, Any] = {key: absolute(name) for key, name in others.items() if name}
    data = dataclasses.replace(config.data, mixture=mixture, **paths)
    return dataclasses.replace(config, data=data, training=training)


@dataclass(frozen=True)
class RunData:
    """A run's model and samples. They are opened together, since each depends on the other."""

    config: RunConfig  # with the model settings that come from the origin
    family: Model
    processor: Processor
    train: SampleSource
    held_out: SampleSource | None
    sizes: Sequence[int]  # of the training source's datasets
    weights: Sequence[float] | None = None
    records: Sequence[EpisodeRecord] = ()  # of what it trains on

    @property
    def statistics(self) -> Statistics:
        return self.family.statistics

    def sampler(self, batch_size: int, offset: int = 0) -> Sampler:
        """The order of the training samples. `offset` is as `Sampler` has it."""
        training, window = self.config.training, self.config.data.shuffle_window or None
        episodes = episodes_in(self.train)
        require(
            window is None or (training.sampler_shuffle and episodes),
            "data.shuffle_window is for shuffled robot episodes. Leave it out.",
        )
        lengths, sample_weights = (episodes.episode_sizes, episodes.sample_weights()) if episodes else ([], [])
        lengths = [*lengths, *([size] for size in self.sizes[len(lengths) :])]  # a file of rows is as one episode
        options = training.sampler_shuffle, training.batch_drop_last, offset, window, lengths, sample_weights
        return Sampler(self.sizes, batch_size, training.seed, self.weights, *options)


def open_run_data(
    config: RunConfig, tokenizer: Any = None, origin: Origin | None = None, is_first: bool = True
) -> RunData:
    """Checks the data and reports what is odd in it. One process, `is_first`, tidies the frame cache."""
    origin = origin or Origin()
    if EPISODES in family_class(config.model.model_type).sample_kinds:
        return _open_episodes(config, tokenizer, origin, is_first)
    config, model, _ = plan_model(config, [], origin, tokenizer)
    processor = model.processor(CONVERSATIONS)
    assert isinstance(processor, ConversationProcessor)
    [(train, held_out)] = without_held_out_rows([processor.open_sources(config)])
    return RunData(config, model, processor, train, held_out, [len(train)], None, _records_of_rows([train], origin))


def plan_model(
    asked: RunConfig, robots: Sequence[Robot], origin: Origin, tokenizer: Any
) -> tuple[RunConfig, Model, list[Match]]:
    """The settled config, and its model for these robots, which have no statistics from the data yet."""
    config = settle_config(asked, origin)
    matches = settle_robots(robots, config, given_model_settings(asked), origin)
    kind, embodiments = family_class(config.model.model_type), [item.embodiment for item in matches]
    config = with_known_widths(config, kind(config.model, embodiments), origin)
    model = kind(config.model, embodiments, tokenizer_source(config, origin) if tokenizer is None else tokenizer)
    if not origin.resumed:
        model.check_new_run()
    return dataclasses.replace(config, model=model.config), model, matches


def _measured(
    planned: Model,
    matches: Sequence[Match],
    parts: Sequence[Part],
    config: RunConfig,
    origin: Origin,
    given: Collection[str],
) -> Model:
    """The same model, whose robots have their statistics, and the conventions that follow from those.

    `given` are the model settings that the user chose.
    """
    is_kept = config.training.statistics != "checkpoint" or any(
        item.known and item.known.statistics for item in matches
    )
    require(
        is_kept, f"--statistics checkpoint cannot be honoured: {origin.name} has none for these robots. Leave it out."
    )
    embodiments = []
    for item in matches:
        own = item.embodiment
        own_parts = [part._replace(marks=None) for part in parts if part.scan.robot.embodiment == own.name]
        if origin.resumed:
            for part in own_parts:
                added = added_episodes(part.scan, part.episodes, origin.own_episodes)
                check_added_episodes(own, part._replace(episodes=added), planned)
        else:
            if pairs := [
                pair for step in planned.episodes.action_transforms(own.robot) for pair in step.offset_pairs()
            ]:
                check_offsets(own.robot, pairs, own_parts, own.config.relative_setting, item.guesses_offsets)
            statistics = statistics_of_new_run(item, own_parts, planned, config, origin, "scaling" in given)
            own = own.replace(statistics=statistics)
        for kind, summary in own.statistics.items():
            if kind in ("state", "action") and (flat := np.flatnonzero(summary.flat).tolist()):
                logger.warning(f"{own.name}: {kind} dimensions {brief(flat, 40)} never change.")
        flip = own_parts[0].scan.dataset.config.flip
        shown = config.data.conventions.over(shown_by_data(flip, own.statistics))
        embodiments.append(own.with_conventions(Conventions(), above=shown))
    return type(planned)(config.model, embodiments, planned.tokenizer_source)


def _warn_of_wrist_view(robot: Robot) -> None:
    cameras = list(robot.cameras)
    fixed = [name for name in cameras if not is_wrist_camera(name)]
    if fixed and cameras[0] not in fixed:
        better = ",".join([*fixed, *(name for name in cameras if name not in fixed)])
        logger.warning(
            f"{cameras[0]} looks like a wrist camera, and comes first, where pretrained models expect the main view. "
            f"To put {fixed[0]} there, set data.cameras=[{better}]"
        )


def _open_episodes(asked: RunConfig, tokenizer: Any, origin: Origin, is_first: bool) -> RunData:
    parts = scan_datasets(asked.data, asked.training, origin.robots, bool(origin.resumed))
    report_warnings(parts, family_class(asked.model.model_type).reads_text)
    config, planned, matches = plan_model(asked, robots_of(parts), origin, tokenizer)
    if all(part.scan.dataset.config.cameras is None for part in parts):
        for item in matches:
            if not item.known:
                _warn_of_wrist_view(item.embodiment.robot)
    split = _split(parts, planned.episodes, config.training, origin)
    train_parts, held_parts = split.train, split.held_out
    model = _measured(planned, matches, train_parts, config, origin, given_model_settings(asked))
    processor = model.episodes
    cache_settings = config.data.frame_cache_gb, config.data.jpeg_quality
    if config.data.shuffle_window is None and config.training.sampler_shuffle and not origin.resumed:
        window = chosen_shuffle_window(Windows(train_parts, processor, FrameCache(*cache_settings)))
        config = dataclasses.replace(config, data=dataclasses.replace(config.data, shuffle_window=window))
    cache = FrameCache(*cache_settings, evicts=bool(config.data.shuffle_window))
    if is_first:
        cache.make_room([part.scan.key for part in train_parts])
    train_parts, held_parts = ([_with_marks(part, processor) for part in parts] for parts in (train_parts, held_parts))
    train = Windows(train_parts, processor, cache)
    report_inputs(train, config.data)
    train.sample_weights()  # a dataset that has no frame left is refused now
    texts = without_held_out_rows(
        [_open_conversations(item, model, config) for item in conversation_entries(config.data)]
    )
    shares = [*(part.weight for part in train_parts), *(entry.weight for entry in conversation_entries(config.data))]
    weights = [share for share in shares if share is not None] or None
    # Validation samples are scattered over their episodes, so they must not push the training frames out.
    held_episodes = [Windows(held_parts, processor, FrameCache(*cache_settings))] if held_parts else []
    for source in held_episodes:
        source.sample_weights()
    every_episode = Windows([*train_parts, *held_parts], processor, FrameCache(0))
    check_limits(every_episode, Pipeline(model, model.statistics), bool(origin.resumed))
    held_out = chained([*held_episodes, *(held for _, held in texts if held)])
    whole = Chain([train, *(rows for rows, _ in texts)]) if texts else train
    sizes = [*train.part_sizes, *(len(rows) for rows, _ in texts)]
    records = [*split.records, *_records_of_rows([rows for rows, _ in texts], origin)]
    return RunData(config, model, processor, whole, held_out, sizes, weights, records)


def _split(parts: Sequence[Part], processor: EpisodeProcessor, training: TrainingConfig, origin: Origin) -> Split:
    if training.validation_episodes:
        parts = [_with_marks(part, processor) for part in parts]
    own = [record for record in origin.own_episodes if not record.rows]
    earlier, resumed = (origin.trained_on, own) if origin.resumed else ([*origin.trained_on, *own], [])
    split = split_parts(parts, processor, training.validation_episodes, earlier, resumed)
    if resumed and config_of(origin).training.keep_best and all(record.validation is not None for record in resumed):
        before, now = (
            {item for record in listed for item in record.validation or ()} for listed in (own, split.records)
        )
        require(
            before == now,
            f"{origin.name} chose its best checkpoints on other held-out episodes. Resume with those, or start a new "
            "run from it with --pretrained-checkpoint.",
        )
    return split


def _records_of_rows(sources: Sequence[SampleSource], origin: Origin) -> list[EpisodeRecord]:
    """A resumed run's files of conversations must still begin with the rows that it was trained on."""
    files = [source for source in sources if isinstance(source, FileRows)]
    resumed = [record for record in origin.own_episodes if record.rows] if origin.resumed else []
    for record in resumed if len(resumed) <= len(files) else ():
        require(
            any(record.fingerprints == rows.part(slice(record.rows)).record().fingerprints for rows in files),
            f"This run was trained on {record.rows:,} rows of {record.dataset}, and its data no longer has those. "
            "Restore them, or start a new run with --pretrained-checkpoint.",
        )
    return [rows.record() for rows in files]


def _with_marks(part: Part, processor: EpisodeProcessor) -> Part:
    horizon = processor.horizon(processor.robots[part.scan.robot.embodiment])
    return part._replace(marks=read_marks(part.scan, part.episodes, horizon))


def _open_conversations(entry: MixedDataset, model: Model, config: RunConfig) -> Sources:
    """As for `vlm`, --validation-episodes holds the last rows out."""
    require(entry.path, "Each entry of data.mixture needs a `path`.")
    require(
        not entry.own_keys,
        f"{entry.path} holds conversations, and {brief(entry.own_keys)} is for robot datasets. Leave it out.",
    )
    reader, training = model.processor(CONVERSATIONS), config.training
    assert isinstance(reader, CoTrainingProcessor)
    rows = reader.open_conversations(entry.path, training.num_workers)
    logger.info(f"{Path(entry.path).name}: {len(rows):,} rows of conversations")
    return hold_out_rows(rows, training.validation_episodes)

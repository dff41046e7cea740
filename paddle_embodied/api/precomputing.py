"""Fills the cache of frozen features: every window of every sample, shared out among the ranks."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from paddle_embodied.api.datasets import check_outside_datasets, open_run_data
from paddle_embodied.api.encoders import Encoders
from paddle_embodied.api.inheriting import starting_origin
from paddle_embodied.api.runs import joined_ranks
from paddle_embodied.core.config import RunConfig
from paddle_embodied.core.encoders import EncodedDataConfig, Pending
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.sample import Draw, Window
from paddle_embodied.core.trees import leaves
from paddle_embodied.data.feature_cache import FeatureCache
from paddle_embodied.data.loader import BatchMaker, LoadTimeout, Order, load_steps
from paddle_embodied.data.windows import Place, Windows
from paddle_embodied.transforms.pipeline import Pipeline

logger = logging.getLogger(__name__)

ROUND = 16  # samples that each rank takes in a row; neighbours share decoded frames. The ranks meet after each round
REPORT_SECONDS = 10


class Filled(NamedTuple):
    folder: Path
    samples: int  # that the cache now covers
    written: int  # features that had to be encoded, on all ranks
    stopped_by: int  # the signal that ended the work early, or 0


class _EveryWindow(Windows):
    """Here a draw's `place` picks one of the windows that the family may choose for the sample, and its `step` says
    whether the prompt has an advantage label."""

    def _choices(self, place: Place) -> list[Window]:
        return list(self.family.windows(place.scan.robot, place.length - place.step))

    def _window(self, place: Place, draw: Draw) -> Window:
        return self._choices(place)[draw.place]

    def _shows_label(self, place: Place, draw: Draw) -> bool:
        return bool(draw.step)

    def order(self, index: int) -> Order:
        place = self.place(index)
        labels = (0, 1) if place.scan.dataset.config.advantage_key else (0,)
        return [(index, Draw(0, label, choice)) for label in labels for choice in range(len(self._choices(place)))]


@dataclass(frozen=True)
class _Missing:
    """Runs in the loading workers, which pass on only what the cache lacks."""

    maker: BatchMaker
    cache: FeatureCache

    def __call__(self, order: Order) -> list[Pending]:
        samples = (sample for item in order for sample, _ in self.maker.transform([item]))
        return [item for sample in samples for item in leaves(sample.extras, Pending) if not self.cache.holds(item)]


def precompute(config: RunConfig, tokenizer: Any = None) -> Filled:
    """Call it on every rank. It covers any seed, batch size and number of steps, and the held-out episodes."""
    with joined_ranks(config) as ranks:
        return _fill(config, tokenizer, ranks)


def _fill(config: RunConfig, tokenizer: Any, ranks: Any) -> Filled:
    from paddle_embodied.ops import devices
    from paddle_embodied.training.stopping import StopRequest

    if not isinstance(config.data, EncodedDataConfig):
        raise UserError(f"{config.model.model_type} has no frozen encoders, so there is nothing to precompute.")
    folder, training = config.data.feature_cache or "", config.training
    require(folder, "Say where the features go with data.feature_cache=FOLDER, and give `train` the same.")
    check_outside_datasets(Path(folder).expanduser().resolve(), "data.feature_cache", config.data, config.training)
    data = open_run_data(config, tokenizer, starting_origin(config), is_first=ranks.rank == 0)
    sources = [item for item in (data.train, data.held_out) if isinstance(item, Windows)]
    require(sources, f"{config.model.model_type} does not learn from robot episodes, which `precompute` needs.")
    source = _EveryWindow([part for item in sources for part in item.parts], sources[0].family, sources[0].cache)
    encoders = Encoders(data.family, dtype=training.with_dtype(devices.current().prefers_bfloat16()).dtype)
    cache = encoders.cache(folder)
    missing = _Missing(BatchMaker(source, data.processor, Pipeline(data.family, data.statistics), False), cache)
    total, stride = len(source), ROUND * ranks.size
    rounds = [range(total)[start + ranks.rank * ROUND :][:ROUND] for start in range(0, total, stride)]
    orders: Iterator[list[Order]] = ([source.order(index)] for indices in rounds for index in indices)
    filled, written, reported = Filled(cache.root, 0, 0, 0), 0, time.monotonic()
    stop = StopRequest()
    timeout = LoadTimeout(training.rank_timeout, stop.signal, source.describe)
    loader = load_steps(missing, orders, training.num_workers, training.dataloader_multiprocessing_context, timeout)
    with contextlib.closing(loader), stop:
        for indices in rounds:
            for pending in (pending for _ in indices for pending in next(loader)[0]):
                if not cache.holds(pending):  # an earlier sample or another rank may have written it since
                    cache.store(pending, encoders.features(pending))
                    written += 1
            counts, signals = zip(
                *ranks.all_gather_object("a round of precompute", [written, stop.signal()]), strict=True
            )
            filled = Filled(cache.root, min(filled.samples + stride, total), sum(counts), max(signals))
            if filled.stopped_by:
                break
            if time.monotonic() - reported > REPORT_SECONDS:
                logger.info(f"{filled.samples:,} of {total:,} samples, {filled.written:,} new features")
                reported = time.monotonic()
    return filled

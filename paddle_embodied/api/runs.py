"""Starts a training run."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_embodied.api.datasets import check_outside_datasets, with_absolute_datasets
from paddle_embodied.api.memory import explaining_memory, training_advice
from paddle_embodied.core.config import RunConfig


@dataclass(frozen=True)
class Outcome:
    folder: Path
    step: int
    stopped_by: int  # the signal that ended the run early, or 0
    skipped: int = 0  # steps that made no update


@contextlib.contextmanager
def joined_ranks(config: RunConfig) -> Iterator[Any]:
    """Yields the world. Only rank 0 speaks, and a rank that fails tells the others why."""
    from paddle_embodied.distributed.comm.world import world
    from paddle_embodied.ops import devices

    device = devices.select(config.training.device)  # before the ranks' threads start, since they stay on it
    ranks = world()
    ranks.set_timeout(config.training.rank_timeout)
    if ranks.rank:
        logging.getLogger("paddle_embodied").setLevel(logging.ERROR)
    try:
        with explaining_memory(device.name, lambda: training_advice(config, ranks.size)):
            yield ranks
    except Exception as error:
        ranks.announce_failure(error)
        raise


def train(config: RunConfig, tokenizer: Any = None) -> Outcome:
    """Call it on every rank. `tokenizer`, such as one of PaddleNLP's, replaces `model.tokenizer`."""
    from paddle_embodied.api.assembly import assemble
    from paddle_embodied.ops.cpu.machine import tune_allocator
    from paddle_embodied.training.run_folder import claimed
    from paddle_embodied.training.transcript import transcript

    tune_allocator()
    config = with_absolute_datasets(config)
    folder = Path(config.training.output_dir).expanduser().resolve()
    with joined_ranks(config) as ranks:
        check_outside_datasets(folder, "--output-dir", config.data, config.training)
        with claimed(folder, config.training.resume, ranks), transcript(folder, is_kept=ranks.rank == 0):
            run = assemble(config, folder, tokenizer)
            stopped_by = run.train()
    return Outcome(folder, run.trainer.step, stopped_by, run.trainer.skipped)

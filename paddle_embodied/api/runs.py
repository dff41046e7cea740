"""Starts a training run."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_embodied.core.config import RunConfig


@dataclass(frozen=True)
class Outcome:
    folder: Path
    step: int
    stopped_by: int  # the signal that ended the run early, or 0


def train(config: RunConfig, tokenizer: Any = None) -> Outcome:
    """Call it on every rank. `tokenizer`, such as one of PaddleNLP's, replaces `model.tokenizer`."""
    from paddle_embodied.api.assembly import Run
    from paddle_embodied.distributed.world import world
    from paddle_embodied.ops.machine import tune_allocator
    from paddle_embodied.training.run_folder import claimed

    tune_allocator()
    ranks = world()
    ranks.set_timeout(config.training.rank_timeout)
    if ranks.rank:
        logging.getLogger("paddle_embodied").setLevel(logging.ERROR)  # rank 0 says the same
    folder = Path(config.training.output_dir).expanduser().resolve()
    try:
        Run.check_folder(config, folder)
        with claimed(folder, config.training.resume, ranks):
            run = Run(config, folder, tokenizer)
            stopped_by = run.train()
    except Exception as error:
        ranks.announce_failure(error)
        raise
    return Outcome(folder, run.trainer.step, stopped_by)

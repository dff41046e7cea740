"""Draws runs so that every two features meet, and trains them. Launched, it trains those of FOLDER/cases.json."""

import functools
import itertools
import json
import random
import shutil
import sys
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from paddle_embodied import UserError, load_config, train
from paddle_embodied.core.config_files import shipped_configs
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.sharding.bucket import Bucket
from unittests.launching import report_cases

STEPS = 3
OWN_FAMILY = "normed"
# Up to four of these blocks are whole at once in any case, so it takes more to show that none is kept.
DEEPER = {"dreamzero_tiny": ["model.dit.layers=7"], "lingbot_va_tiny": ["model.dit.layers=7"]}


class Case(NamedTuple):
    """The defaults are the plain ones."""

    family: str
    dtype: str = "float32"
    stage: int = 0
    ranks: int = 1
    lora: bool = False
    recompute: bool = False
    accumulation: int = 1
    optimizer: str = "AdamW"
    average: bool = False
    validation: bool = False
    resume: bool = False

    def __str__(self):
        changed = [(key, value) for key, value in self._asdict().items() if value != self._field_defaults.get(key)]
        return "-".join(
            key if value is True else value if isinstance(value, str) else f"{key}{value}" for key, value in changed
        )

    def pairs(self):
        return set(itertools.combinations(self._asdict().items(), 2))


VALUES = dict.fromkeys(Case._fields, (False, True)) | {
    "family": (*(name for name in shipped_configs() if name.endswith("_tiny")), OWN_FAMILY),
    "dtype": ("float32", "bfloat16"),
    "stage": (0, 1, 2, 3),
    "ranks": (1, 2),
    "accumulation": (1, 2),
    "optimizer": ("AdamW", "Adam", "SGD", "Momentum", "Muon"),
}


def all_pairs():
    settings = [[(key, value) for value in values] for key, values in VALUES.items()]
    return [pair for two in itertools.combinations(settings, 2) for pair in itertools.product(*two)]


def draw_cases(seed):
    """Each case takes the first pair that is still missing, and the best of some random values for the rest."""
    rng, missing, cases = random.Random(seed), all_pairs(), []
    missing.sort(key=lambda pair: (-len(VALUES[pair[0][0]]) * len(VALUES[pair[1][0]]), rng.random()))
    while missing:
        drawn = [{key: rng.choice(values) for key, values in VALUES.items()} | dict(missing[0]) for _ in range(20)]
        wanted = set(missing)
        cases.append(max((Case(**values) for values in drawn), key=lambda case: len(case.pairs() & wanted)))
        covered = cases[-1].pairs()
        missing = [pair for pair in missing if pair not in covered]
    return cases


def config_of(case, folder, **more):
    flags = {"dataset_format": "dummy", "train_iters": STEPS, "save_interval": STEPS - 1, "lr_warmup_iters": 0}
    flags |= {"global_batch_size": 10 if case.family == OWN_FAMILY else 4, "visualdl": False, "output_dir": folder}
    flags |= {"dtype": case.dtype, "sharding_stage": case.stage, "use_lora": case.lora, "recompute": case.recompute}
    flags |= {"gradient_accumulation_steps": case.accumulation, "optimizer": case.optimizer}
    # Adam would blow the rounding of a gradient of 0 up to a whole step, and SGD's steps must rise above rounding.
    flags |= {"lr_base": 0.03} if case.optimizer in ("SGD", "Momentum") else {"adam_eps": 1e-4}
    if case.optimizer == "Muon":  # each iteration can triple the rounding errors
        flags |= {"optimizer_options": {"iterations": 1}}
    if case.average:
        flags |= {"ema_decay": 0.5}
    if case.validation:
        flags |= {"validation_episodes": 1, "eval_samples": 2, "eval_action_samples": 1, "eval_interval": 2}
    source = Path(__file__).with_name("normed.yaml") if case.family == OWN_FAMILY else case.family
    return load_config(source, *DEEPER.get(case.family, ()), **flags | more)


def most_weights_whole(config):
    """Trains, and counts the gathered weights that were held at one time."""
    whole, sizes, install, release = set(), [0], Bucket.install, Bucket.release

    def installing(bucket, weights):
        whole.add(bucket)
        sizes.append(sum(item.size for item in whole))
        install(bucket, weights)

    def releasing(bucket):
        whole.discard(bucket)
        release(bucket)

    with patch.object(Bucket, "install", installing), patch.object(Bucket, "release", releasing):
        train(config)
    return max(sizes)


def run_case(case, folder):
    try:
        found = {"whole": most_weights_whole(config_of(case, folder / str(case)))}
    except UserError as error:
        return {"refusal": str(error)}
    if case.recompute and (case.stage == 3 or case.dtype == "bfloat16"):
        twin = case._replace(recompute=False, validation=False)
        config = config_of(twin, folder / f"{case}-twin", train_iters=1, save_interval=0)
        found["whole_without_recomputing"] = most_weights_whole(config)
    if case.resume:
        if world().rank == 0:
            shutil.rmtree(folder / f"{case}/checkpoints/step_{STEPS}")
        world().barrier("rewinding a run")
        train(load_config(output_dir=folder / str(case), resume=True))
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    cases = [Case(*values) for values in json.loads((folder / "cases.json").read_text())]
    report_cases({str(case): functools.partial(run_case, case, folder) for case in cases})

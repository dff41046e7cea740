"""Launched on several ranks: runs each of ordinary_scripts.py in five forms, and compares it with one process.

`script_table.py FOLDER [PATTERN]` keeps only the scripts whose names match.
"""

import functools
import gc
import logging
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import paddle

import paddle_embodied.distributed as dist
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.trees import map_leaves
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.sharding.stages import STAGES
from unittests.distributed import loss_forms, spellings
from unittests.distributed.ordinary_scripts import LOSS_WORDS, SCRIPTS
from unittests.launching import report_cases

ONE_LINE = "one line"
FORMS = [ONE_LINE, 0, 1, 2, 3]


class Form:
    """The lines in which a script differs: none in one process and in the one-line form."""

    def __init__(self, name, folder):
        self.stage, self.folder = name if isinstance(name, int) else None, folder
        self.is_one_process = name is None
        self.rank = 0 if self.is_one_process else dist.get_rank()
        self.mesh = world().mesh()

    def shard(self, model, optimizer):
        if self.stage is None:
            return optimizer
        dist.shard_layer(model, self.mesh)
        return dist.shard_optimizer(optimizer, STAGES[self.stage]("dp", self.mesh))

    def loader(self, data, batch_size=7, **options):
        loader = paddle.io.DataLoader(data, batch_size=batch_size, **options)
        return loader if self.stage is None else dist.shard_dataloader(loader, self.mesh, shard_dims="dp")

    def mean(self, values):
        """Every other stage leaves it to auto-DP."""
        return dist.global_mean(values.sum(), values.size) if self.stage in (0, 2) else values.mean()

    def from_rank_zero(self, values):
        return values if self.is_one_process else world().all_gather_object("a result", numbers(values).tolist())[0]


def numbers(result):
    found = []
    map_leaves(lambda leaf: leaf is None or found.append(np.float64(np.array(leaf)).ravel()), result)
    return np.concatenate([np.zeros(0), *found])


def run(script, name, folder):
    form = Form(name, folder)
    paddle.seed(form.rank)  # only rank 0 draws what one process does
    np.random.seed(form.rank)
    return numbers(script(form))


def cell(script, name, wanted, folder, loss):
    """The largest difference from one process, or the message that stopped the script."""
    dist.enable_auto_dp(timeout=120, loss=loss)
    try:
        found = run(script, name, folder)
        return float(np.abs(found - wanted).max()) if found.shape == wanted.shape else "another shape"
    except UserError as error:
        return str(error)
    finally:
        dist.disable_auto_dp()


def row(script, forms=FORMS, loss="auto"):
    folder = Path(world().all_gather_object("a folder", tempfile.mkdtemp(dir=sys.argv[1]))[0])
    gc.collect()
    gc.freeze()  # for speed. test_manual.py runs each spelling in a process that hides no object
    # Every rank plays the one process at the same time, so each needs files of its own.
    wanted = run(script, None, Path(tempfile.mkdtemp(dir=sys.argv[1])))
    assert np.isfinite(wanted).all() and wanted.any()
    cells = []
    for name in forms:
        gc.collect()  # of the last script's models, as if this one had a process of its own
        cells.append(cell(script, name, wanted, folder, loss))
    return cells


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    cases = {
        name: functools.partial(row, script, loss=LOSS_WORDS.get(name, "auto")) for name, script in SCRIPTS.items()
    }
    cases |= {f"{name} without loss=": functools.partial(row, SCRIPTS[name], [ONE_LINE]) for name in LOSS_WORDS}
    cases |= {name: functools.partial(row, script, [ONE_LINE, 3]) for name, script in loss_forms.ROWS.items()}
    if dist.get_world_size() == 2:
        cases |= {name: functools.partial(row, *listed) for name, listed in spellings.ROWS.items()}
    report_cases({name: case for name, case in cases.items() if re.search("".join(sys.argv[2:]), name)})

"""Each spelling and example of docs/scripts.md runs in a process of its own, through Paddle's launcher."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_embodied.distributed.scripts.spellings import disable_auto_dp
from unittests.devices.harness import run_on_device
from unittests.distributed.fresh_scripts import SCRIPTS, numbers
from unittests.launching import ROOT, finish, launcher, run_cases, start

FILE = Path(__file__).with_name("fresh_scripts.py")
BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/scripts.md").read_text(), re.DOTALL)
SAID = {
    "shard_optimizer_alone": "each batch of 7 samples is the global batch, and is split over 2 ranks",
    "a_script_that_splits_its_data_gets_the_average": "loads its own 4 samples, so the global batch is 8",
}
NAMES_IN_THE_MANUAL = """
import paddle
import paddle_embodied.distributed as dist

paddle.seed(0)
model = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 4))
optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
loader = paddle.io.DataLoader(paddle.io.TensorDataset(list(paddle.randn([2, 10, 3, 4]))), batch_size=5)
"""


def check(name, ranks, folder):
    (folder / "alone").mkdir()
    try:
        wanted = numbers(SCRIPTS[name](folder / "alone"))
    finally:
        disable_auto_dp()
    for found in ranks["result"]:
        np.testing.assert_allclose(found, wanted, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_spelling_gives_one_processes_result(name, tmp_path):
    check(name, run_cases(FILE, 2, tmp_path, name), tmp_path)
    assert SAID.get(name, "") in (tmp_path / "log/workerlog.0").read_text()


def test_a_loss_is_examined_on_an_accelerator_too(tmp_path):
    check("an_examined_loss", run_on_device(FILE, 2, tmp_path, "an_examined_loss"), tmp_path)


@pytest.mark.parametrize("code", BLOCKS, ids=range(len(BLOCKS)))
def test_an_example_of_the_page_runs(code, tmp_path):
    (tmp_path / "example.py").write_text(f"import os\nos.chdir({str(tmp_path)!r}){NAMES_IN_THE_MANUAL}{code}")
    status, output = finish(start([*launcher(2, tmp_path / "log"), tmp_path / "example.py"]))
    assert status == 0, output


def test_the_trainer_loads_nothing_of_scripts():
    code = "import sys, paddle_embodied.api.assembly; sys.exit(any('.scripts.' in name for name in sys.modules))"
    assert finish(start([sys.executable, "-c", code]))[0] == 0

"""Published sizes on the simulated device, with its kernels skipped. The benchmark traces the rest."""

import json
import sys

import pytest

from unittests import launching
from unittests.devices.harness import needs_simulator

pytestmark = needs_simulator


def traced(*arguments):
    script = launching.ROOT / "tools" / "benchmarks" / "accelerator.py"
    status, output = launching.finish(launching.start([sys.executable, script, *arguments, "--json"]))
    assert status == 0, output
    return json.loads(output)


@pytest.mark.parametrize(
    ("name", "launches", "seconds", "gigabytes"),
    [("pi05", 4500, 0.33, 80), ("smolvla", 2000, 0.1, 24), ("groot_n1_7", 4000, 0.21, 80)],
)
def test_a_step_takes_few_launches_and_the_memory_of_its_dry_run(name, launches, seconds, gigabytes):
    step = traced(name, "train")
    assert launches / 2 < step["launches"] <= launches and seconds / 2 < step["device_s"] <= seconds
    assert step["peak_gb"] == pytest.approx(step["dry_run_gb"], rel=0.1) and step["peak_gb"] < 0.9 * gigabytes


def test_a_chunk():
    chunk = traced("pi05", "serve")
    assert 2000 < chunk["launches"] <= 4100 and 0.02 < chunk["device_s"] <= 0.042 and chunk["peak_gb"] < 8

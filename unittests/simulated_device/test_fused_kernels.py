"""The reference kernels are right, refuse what the real ones cannot take, and pass the package's self-checks."""

import sys
from pathlib import Path

import pytest

from unittests.launching import finish, read_cases, start
from unittests.simulated_device import environment

REFUSALS = {
    "nothing wrong": "It ran.",
    "attention in float32": "flash_attn_unpadded",
    "keys of another type": "of one type",
    "a batch axis": "[tokens, heads, size]",
    "a head of 12": "a multiple of 8",
    "a head of 264": "at most 256",
    "3 heads for 2": "for each key head",
    "a misaligned view": "aligned to 16 bytes",
    "int64 edges": "int32 indices",
    "edges that end early": "from 0 to the number of tokens",
    "a short max_seqlen": "at least the longest sequence",
    "an oblong causal block": "as many queries as keys",
    "FlashMask in float32": "flashmask_attention",
    "a transposed mask": "[batch, heads, keys, bounds]",
    "a bound past the queries": "between 0 and the number of queries",
    "a gain of another type": "in the type of x",
    "tables of another type": "in the type of its input",
    "tables of half a head": "[1, tokens, 1, size]",
}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Case of fused_probe.py -> what it saw. As on a real plug-in, nothing can be resharded."""
    folder, script = tmp_path_factory.mktemp("fused"), Path(__file__).with_name("fused_probe.py")
    status, output = finish(start([sys.executable, script, folder], **environment(SIM_RESHARD=0)))
    assert status == 0, output[-6000:]
    return {case: result for case, (result,) in read_cases(folder, 1).items()}


def test_attention_in_float16_matches_plain_paddle(seen):
    assert seen["attention_errors"] == pytest.approx(dict.fromkeys(seen["attention_errors"], 0), abs=3e-3)


def test_norms_and_rotary_positions_match_plain_paddle(seen):
    assert seen["row_errors"] == pytest.approx(dict.fromkeys(seen["row_errors"], 0), abs=1e-6)


@pytest.mark.parametrize("mistake", REFUSALS)
def test_a_wrong_type_or_layout_is_refused(seen, mistake):
    assert REFUSALS[mistake] in seen["refusals"][mistake]


def test_they_download_nothing(seen):
    assert seen["downloads"] == 0


def test_every_self_check_passes_on_dense_tensors_and_dtensors(seen):
    assert len(seen["self_checks"]) >= 9
    assert seen["self_checks"] == dict.fromkeys(seen["self_checks"], "")

"""Features in combination: each case equals its plain form, or is refused by name."""

import json
import re

import numpy as np
import pytest

from paddle_embodied import train
from paddle_embodied.checkpoint.reading import Checkpoint
from unittests.launching import run_cases
from unittests.slow import RUNS_SLOW_TESTS
from unittests.training import combinations
from unittests.training.combinations import STEPS, Case, all_pairs, config_of, draw_cases, run_case
from unittests.training.runs import curves, last_weights, metrics

DRAWN = draw_cases(seed=0)
ONCE_BROKEN = [
    Case("dreamzero_tiny", stage=3, ranks=2, recompute=True),
    Case("lingbot_va_tiny", "bfloat16", lora=True),
    Case("normed", "bfloat16", recompute=True),
]
CASES = list(dict.fromkeys([*ONCE_BROKEN, *(DRAWN if RUNS_SLOW_TESTS else DRAWN[:12])]))
FLAGS = re.compile(r"--(dtype|sharding-stage|use-lora|recompute|gradient-accumulation-steps|optimizer|ema-decay)")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """The folder of the cases with two ranks, and what each rank found."""
    folder = tmp_path_factory.mktemp("combinations")
    (folder / "cases.json").write_text(json.dumps([case for case in CASES if case.ranks == 2]))
    return folder, run_cases(combinations.__file__, 2, folder)


def plain_form(case, has_batch_norm):
    """It keeps what changes the mathematics. A batch norm takes its statistics from a micro-batch."""
    return case._replace(
        stage=0, ranks=1, recompute=False, resume=False, accumulation=case.accumulation if has_batch_norm else 1
    )


def distance(first, second):
    return np.sqrt(sum(np.square(first[name] - second[name], dtype=float).sum() for name in second))


def test_every_two_values_meet():
    assert set().union(*(case.pairs() for case in DRAWN)) == set(all_pairs())


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_case_equals_its_plain_form(case, tmp_path, request):
    if case.ranks == 1:
        found, reports = tmp_path / str(case), [run_case(case, tmp_path)]
    else:
        folder, results = request.getfixturevalue("launch")
        found, reports = folder / str(case), results[str(case)]
    if refusal := reports[0].get("refusal"):
        assert FLAGS.search(refusal), refusal
        assert not (found / "metrics.jsonl").exists()
        return
    for report in reports:
        assert report["whole"] <= report.get("whole_without_recomputing", report["whole"])

    plain = plain_form(case, has_batch_norm=any(name.endswith("._mean") for name in last_weights(found)))
    wanted = train(config_of(plain, tmp_path / "plain", eval_interval=STEPS)).folder  # it validates only at its end
    tolerance = 1e-4
    if case.dtype == "bfloat16" and case.ranks > 1:  # gradients are rounded before the ranks add them up
        tolerance = 1e-2
    elif case.dtype == "bfloat16" and case.accumulation != plain.accumulation:  # a few weights round the other way
        tolerance = 1e-3
    np.testing.assert_allclose(curves(found), curves(wanted), rtol=tolerance)
    assert metrics(found)[-1]["skipped_steps"] == 0
    for key in metrics(wanted)[-1].keys() & {"val_loss", "val_action_error"}:
        assert metrics(found)[-1][key] == pytest.approx(metrics(wanted)[-1][key], rel=tolerance)
    for averaged in {False, case.average}:
        before, after = Checkpoint(wanted / f"checkpoints/step_{STEPS - 1}", averaged), last_weights(wanted, averaged)
        last_step = distance({name: np.asarray(before.read(name), np.float32) for name in after}, after)
        assert distance(last_weights(found, averaged), after) < 10 * tolerance * last_step

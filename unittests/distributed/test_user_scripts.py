"""One launch for each number of ranks runs every case of user_scripts.py."""

import socket
from pathlib import Path

import pytest

from unittests.launching import finish, launcher, read_cases, run_cases, start
from unittests.slow import RUNS_SLOW_TESTS, slow

SCRIPT = Path(__file__).with_name("user_scripts.py")
EXACT = [
    "random",
    "split_loader",
    "own_loaders",
    "one_line",
    "under_paddles_flag",
    "state_round_trip",
    "on_late_streams",
    "after_a_steady_order",
]


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=slow), 4])  # the table of scripts always runs on three
def results(request, tmp_path_factory):
    ranks, folder = request.param, tmp_path_factory.mktemp("ranks")
    seeds = (8 * ranks, 8 * ranks + (8 if RUNS_SLOW_TESTS else 2))
    if ranks != 2:
        return run_cases(SCRIPT, ranks, folder, *seeds)
    with socket.create_server(("127.0.0.1", 0)) as probe:  # two ranks run as two launcher nodes
        options = ("--nnodes", 2, "--master", f"127.0.0.1:{probe.getsockname()[1]}", "--host", "127.0.0.1")
    nodes = [start([*launcher(1, folder / f"log{node}", *options), SCRIPT, folder, *seeds]) for node in range(2)]
    for status, output in list(map(finish, nodes)):
        assert status == 0, output
    return read_cases(folder, 2)


def of_kind(results, kind):
    return {name: values for name, values in results.items() if name.startswith(kind)}


@pytest.mark.parametrize("kind", EXACT)
def test_agrees_with_one_process(results, kind):
    cases = of_kind(results, kind) | of_kind(results, "hybrid" if kind == "random" else kind)
    assert cases
    assert {name: values for name, values in cases.items() if not max(values) <= 1e-5} == {}


def test_bfloat16_stays_close_and_keeps_float32_masters(results):
    for stage in range(4):
        difference, finer_than_bfloat16 = results[f"bfloat16 {stage}"][0]
        assert 0 < difference < 0.02
        assert finer_than_bfloat16


def test_collectives_ignore_the_batch_and_send_the_planned_bytes(results):
    for stage, payload in enumerate([2, 2, 2, 3]):
        for identical, sent in results[f"traffic {stage}"]:
            assert identical
            assert sent == pytest.approx(payload, rel=0.1)


@pytest.mark.parametrize("stage", range(4))
def test_placements(results, stage):
    state = "Shard" if stage else "Replicate"
    for seen in results[f"placements {stage}"]:
        assert seen == {
            "batch": "Replicate",
            "activation": "Replicate",
            "inside": False,
            "gradient": "Replicate",
            "sent": "Partial",
            "reduced": state,
            "moment": state,
            "parameter": "Shard" if stage == 3 else "Replicate",
            "whole gradient after backward": stage < 2,
        }


def test_a_steady_step_has_the_same_control_rounds_at_any_depth(results):
    if not of_kind(results, "pi05_rounds"):
        pytest.skip("it is counted on two ranks")
    (rounds, collectives), (deep_rounds, deep_collectives) = (results[f"pi05_rounds {n}"][0] for n in (2, 5))
    assert deep_collectives > collectives + 10
    assert deep_rounds == rounds <= 11


def test_one_rank_alone_may_read_the_weights(results):
    assert results["only_rank_zero_reads"][0] == [[64, 64], [64]]


def test_operations_that_dtensors_lack_run_on_local_tensors(results):
    for rank, gradient in enumerate(results["dense_only_operations"]):
        assert gradient == [3] * 3 * (rank + 1)


def test_what_cannot_be_exact_is_refused_by_name(results):
    assert all("other shapes" in message for message in results["refusals"])

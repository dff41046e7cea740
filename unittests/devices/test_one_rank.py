"""Every family trains, resumes, exports and serves on one device. All the cases share one process."""

import numpy as np
import pytest

from unittests.devices import one_rank
from unittests.devices.harness import NAMES, STEPS, needs_simulator, run_on_device

GRADIENT_BOUND = 0.15  # of a tensor's gradient in bfloat16, relative to its norm in float32
ROBOTS = [name for name in NAMES if not name.startswith("vlm")]


@pytest.fixture(scope="module")
def reports(starts, tmp_path_factory):
    results = run_on_device(one_rank.__file__, 1, tmp_path_factory.mktemp("one_rank"), starts)
    return {case: report for case, (report,) in results.items()}


@pytest.mark.parametrize("name", NAMES)
def test_float32_gives_the_cpus_run_and_resumes(name, reports, cpu_curves):
    for run in reports[f"{name} trains"].values():
        np.testing.assert_allclose(run["curves"], cpu_curves[name], rtol=1e-5)


@needs_simulator
@pytest.mark.parametrize("name", NAMES)
def test_a_step_downloads_once_and_a_save_only_what_it_writes(name, reports):
    for run in reports[f"{name} trains"].values():  # the resumed one recomputes
        assert set(run["in_passes"]) == {0} and set(run["in_updates"]) == {1}
    saved = reports[f"{name} trains"]["whole"]
    assert 0.9 < saved["downloaded_by_save"] / saved["written_by_save"] <= 1.1


@needs_simulator
def test_loading_downloads_nothing_unless_encoders_run(reports):
    assert reports["pi05_tiny trains"]["whole"]["in_steps"] == [1] * STEPS
    cached = reports["every option"]
    assert cached["in_steps"] == [1] * STEPS and cached["in_validations"] == [1, 1]  # one is the rehearsal


def test_every_option_at_once(reports):
    assert np.isfinite(reports["every option"]["curves"]).all() and reports["every option"]["written_by_save"]


@pytest.mark.parametrize("name", NAMES)
def test_bfloat16_gradients_are_close_to_float32(name, reports):
    errors = reports[f"{name} gradients"]
    assert {tensor: error for tensor, error in errors.items() if not error < GRADIENT_BOUND} == {}
    assert np.median(list(errors.values())) > 1e-4, "nothing was computed in bfloat16"


def test_the_bound_catches_a_long_sum_in_bfloat16(reports):
    mended, planted = reports["long clip"]["mended"], reports["long clip"]["planted"]
    assert max(mended.values()) < GRADIENT_BOUND
    assert {tensor.partition(".")[0] for tensor in planted if planted[tensor] > GRADIENT_BOUND} == {"time_embedder"}


def test_each_layer_computes_in_the_type_of_its_plan(reports):
    types = reports["types"]
    assert types["action_in_proj"] == types["action_out_proj"] == ["paddle.float32"]
    assert types["vision"] == types["language"] == types["expert"] == ["paddle.bfloat16"]


@needs_simulator
@pytest.mark.parametrize(("name", "most"), one_rank.MOST_KERNELS.items())
def test_a_step_launches_few_kernels(name, most, reports):
    assert 0 < reports[f"{name} kernels"] <= most


def test_a_blocks_weights_are_bfloat16_by_default_and_can_be_written(reports):
    assert reports["narrow"] == {"types": ["paddle.bfloat16"], "means": [1, 0]}


def test_prompts_of_any_length_replay_the_graphs_that_loading_recorded(reports):
    assert reports["graphs"] == {"graphs": [4, 4], "replays": 4, "error": pytest.approx(0, abs=0.01)}


@pytest.mark.parametrize("operation", one_rank.OPERATIONS)
def test_an_operation_and_its_gradients_are_the_cpus(operation, reports):
    assert reports["operations"][operation] < 1e-5


@pytest.mark.parametrize("name", ROBOTS)
def test_an_export_serves_in_both_types(name, reports):
    served = reports[f"{name} serves"]
    wanted = np.array(served["cpu"]["actions"])
    errors = {key: np.linalg.norm(item["actions"] - wanted) / np.linalg.norm(wanted) for key, item in served.items()}
    assert errors["float32"] < 1e-5 and 10 * errors["float32"] < errors["default"] < 0.02
    assert 0 < errors["cpu in bfloat16"] < 0.02
    assert len(served["cpu"]["on_cpu"]) == served["cpu"]["tensors"]
    assert set(served["default"]["on_cpu"]) == {"text"} & set(served["default"]["bytes"])  # umT5 waits on the host
    for part, size in served["float32"]["bytes"].items():  # the policy and each of its encoders
        assert served["default"]["bytes"][part] < 0.85 * size
    tensors = served["default"]["tensors"]
    assert served["default"]["downloaded_for_metadata"] <= 512 * tensors  # the fingerprint reads the start of each

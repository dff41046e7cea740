"""Sharded runs on several devices, whose collectives finish late, give the run of one CPU.

Here each family takes one stage. Among the slow tests, each takes all four.
"""

import json

import numpy as np
import pytest

from paddle_embodied import train
from unittests.devices import racing_threads, several_ranks
from unittests.devices.harness import NAMES, command, needs_simulator, run_on_device
from unittests.devices.runs import action_errors, config_from
from unittests.slow import RUNS_SLOW_TESTS
from unittests.training.runs import curves

STAGES = [{"sharding_stage": 0}, {"sharding_stage": 1}, {"sharding_stage": 2, "gradient_accumulation_steps": 2}]
STAGES += [{"sharding_stage": 3, "recompute": True, "save_interval": 3}]
RUNS = {
    f"{name}_stage{stage}": (name, flags)
    for index, name in enumerate(NAMES)
    for stage, flags in enumerate(STAGES)
    if stage == index % 4 or RUNS_SLOW_TESTS
}
# Between them, these reach each place where training waits for a collective.
WAITS = {
    "summed gradients": ("all_reduce", {"sharding_stage": 0, "train_iters": 1}),
    "new weights": ("all_gather_into_tensor", {"sharding_stage": 1, "train_iters": 2}),
    "sharded gradients": ("reduce_scatter_tensor", {"sharding_stage": 2, "train_iters": 1}),
    "a layer's weights": ("all_gather_into_tensor", {"sharding_stage": 3, "train_iters": 1}),
    "gradients across groups": ("all_reduce", {"sharding_stage": 1, "hsdp_shard_size": 1, "train_iters": 1}),
}
VALIDATING = {"sharding_stage": 3, "validation_episodes": 1, "eval_samples": 4, "train_iters": 1, "new_episodes": True}
MUON = {"optimizer": "Muon", "train_iters": 2}  # which gathers whole tensors for its update

PAUSING = """
import time
from paddle_embodied.core.registry import register_trainer
from paddle_embodied.training.trainer import Trainer

@register_trainer("pausing")
class Pausing(Trainer):
    def loss_sums(self, batch):
        if (self.world.rank, self.step) == (1, 4):  # by now the pass has a schedule, and no rank asks the others
            self.policy.expert[0].register_forward_pre_hook(lambda *_: time.sleep(600))
        return super().loss_sums(batch)
"""


def launch(ranks, folder, starts, runs, **settings):
    return run_on_device(several_ranks.__file__, ranks, folder, starts, json.dumps(runs), **settings)


@pytest.fixture(scope="module")
def on_two(starts, tmp_path_factory):
    half = {"bfloat16": ("pi05_tiny", STAGES[3] | {"dtype": "bfloat16"})}
    half["bfloat16, accumulating"] = ("pi05_tiny", {"dtype": "bfloat16", "gradient_accumulation_steps": 2})
    more = {"validating": ("pi05_tiny", VALIDATING)}
    return launch(2, tmp_path_factory.mktemp("two"), starts, RUNS | half | more, SIM_DELAY_MS=5, SIM_LAUNCH_MS=3)


@pytest.fixture(scope="module")
def very_late(starts, tmp_path_factory):
    runs = {key: ("pi05_tiny", flags) for key, (_, flags) in WAITS.items()}
    runs["Muon"] = ("pi05_tiny", MUON | {"sharding_stage": 1})
    for key, (collective, flags) in WAITS.items():
        runs[f"{key}, not awaited"] = ("pi05_tiny", flags | {"without_wait": collective})
    return launch(2, tmp_path_factory.mktemp("late"), starts, runs, SIM_DELAY_MS=300)


@pytest.mark.parametrize("label", RUNS)
def test_two_ranks_give_the_cpus_run(label, on_two, cpu_curves):
    np.testing.assert_allclose(on_two[label][0]["curves"], cpu_curves[RUNS[label][0]], rtol=1e-5)


@pytest.mark.parametrize("label", ["bfloat16", "bfloat16, accumulating"])
def test_bfloat16_stays_close(label, on_two, cpu_curves):
    np.testing.assert_allclose(on_two[label][0]["curves"], cpu_curves["pi05_tiny"], rtol=0.02)


def test_a_validation_scores_the_cpus_actions(on_two, starts, tmp_path):
    wanted = action_errors(train(config_from(starts / "pi05_tiny", tmp_path, device="cpu", **VALIDATING)).folder)
    assert wanted and on_two["validating"][0]["action_errors"] == pytest.approx(wanted, rel=1e-4)


@needs_simulator
def test_no_wait_overlaps_a_launch(on_two, tmp_path):
    assert not any(run["overlaps"] for ranks in on_two.values() for run in ranks)
    raced = run_on_device(racing_threads.__file__, 2, tmp_path, SIM_DELAY_MS=5, SIM_LAUNCH_MS=100)
    assert raced["with the lock"] == [0, 0] and all(raced["without it"])


@needs_simulator
def test_a_rank_inside_a_collective_names_the_late_one_and_ends(tmp_path):
    (tmp_path / "pausing.py").write_text(PAUSING)
    flags = ["--model-name", "pi05_tiny", "--dataset-format", "dummy", "--num-workers", 0, "--sharding-stage", 3]
    flags += ["--import", tmp_path / "pausing.py", "--trainer-type", "pausing", "--output-dir", tmp_path / "run"]
    status, output = command("train", "--nproc", 2, "--device", "sim", "--rank-timeout", 20, *flags, SIM_TIMEOUT_S=600)
    assert status == 1 and "Rank 1 did not arrive within 20 s" in output, output


@needs_simulator
def test_each_rank_downloads_once_a_step_and_saves_only_its_share(on_two):
    for ranks in on_two.values():
        assert all(set(run["in_passes"]) == {0} and set(run["in_updates"]) == {1} for run in ranks)
        assert sum(run["downloaded_by_save"] for run in ranks) <= 1.1 * ranks[0]["written_by_save"]


@needs_simulator
@pytest.mark.parametrize("wait", WAITS)
def test_a_run_is_right_with_a_wait_and_wrong_without_it(wait, very_late, cpu_curves):
    found, planted = (np.array(very_late[key][0]["curves"], float) for key in (wait, f"{wait}, not awaited"))
    wanted = cpu_curves["pi05_tiny"][: len(found)]
    np.testing.assert_allclose(found, wanted, rtol=1e-5)
    assert not np.allclose(planted, wanted, rtol=1e-5)


@needs_simulator
def test_an_update_of_whole_tensors_waits_for_them(very_late, starts, tmp_path):
    wanted = curves(train(config_from(starts / "pi05_tiny", tmp_path / "cpu", device="cpu", **MUON)).folder)
    np.testing.assert_allclose(very_late["Muon"][0]["curves"], wanted, rtol=1e-4)


def test_hybrid_sharding_on_four_ranks(starts, cpu_curves, tmp_path):
    runs = {"hybrid": ("pi05_tiny", {"sharding_stage": 3, "hsdp_shard_size": 2})}
    found = launch(4, tmp_path, starts, runs, SIM_DELAY_MS=20)["hybrid"][0]["curves"]
    np.testing.assert_allclose(found, cpu_curves["pi05_tiny"], rtol=1e-5)

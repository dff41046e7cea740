"""π0.5 with earlier frames and states, against LeRobot's. tools/references/pi05_memory.py recorded that."""

from pathlib import Path

import ml_dtypes  # noqa: F401  (the stored weights are bfloat16)
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paddle_embodied import UserError, export, load_config, load_policy, train
from paddle_embodied.models.pi05.layouts.openpi import Pi05OpenpiLayout
from paddle_embodied.serving.client import History
from unittests.models import pi05_memory_cases as cases
from unittests.models.pi05_robots import write_dataset
from unittests.parity import assert_close
from unittests.reference_scripts import needs_reference, run_reference


def add_tensors(file, arrays):
    save_file(load_file(file) | arrays, file)


def play(policy):
    history, chunks = History(policy), []
    for frames, state, prompt, noise in cases.episode():
        history.add({"images": frames, "state": state, "prompt": prompt})
        chunks.append(policy.infer(history.observation(), noise=noise)["actions"])
    return np.stack(chunks)


@pytest.mark.parametrize("case", cases.CASES)
def test_each_step_of_an_episode_is_as_in_lerobot(case, tmp_path):
    recorded = np.load(Path(__file__).parents[1] / "references" / "pi05_memory.npz")[case]
    assert_close(play(load_policy(cases.write_folder(case, tmp_path / case, add_tensors))), recorded)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It starts from a policy without memory. Its batches hold histories of every length."""
    folder = tmp_path_factory.mktemp("memory")
    write_dataset(folder / "data", cases.CAMERAS, 8, 7, frames=6)
    memory = "model.memory={images: true, states: true, steps: 3, stride: 2, mix_every: 1}"
    flags = {"train_iters": 2, "global_batch_size": 6, "per_device_batch_size": 6, "num_workers": 0, "recompute": True}
    flags |= {"pretrained_checkpoint": cases.SOURCE, "dataset_path": folder / "data", "output_dir": folder / "run"}
    settings = [memory, "model.state_in_prompt=false", "model.relative_action_dims=[]"]
    return train(load_config("pi05", *settings, dtype="float32", statistics="data", **flags)).folder


def test_a_run_keeps_its_memory_through_an_export(run, tmp_path):
    policy = load_policy(run)
    assert policy.metadata["robots"]["arm"]["history"] == {"frames": [-4, -2, 0], "states": [-4, -2, 0]}
    assert_close(play(load_policy(export(run, tmp_path / "out", "lerobot"))), play(policy))
    assert Pi05OpenpiLayout().faults(policy.family, policy.family.robots["arm"])["model.memory"]


def test_histories_of_different_lengths_share_a_batch(run):
    policy = load_policy(run)
    history, requests = History(policy), []
    for frames, state, prompt, _ in cases.episode():
        history.add({"images": frames, "state": state, "prompt": prompt})
        requests.append(policy.session().prepare(history.observation()))
    assert_close(np.stack(policy.predict(requests)), np.concatenate([policy.predict([one]) for one in requests]))
    with pytest.raises(UserError, match="must be told the episode's `step`"):
        policy.infer(history.observation() | {"step": None})


@needs_reference
def test_lerobot_plays_our_export_as_we_do(run, tmp_path):
    run_reference("pi05_memory.py", export(run, tmp_path / "out", "lerobot"), tmp_path / "actions.npy")
    assert_close(play(load_policy(run)), np.load(tmp_path / "actions.npy"))

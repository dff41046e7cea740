"""A user's family with Paddle's own layers. `test_combinations.py` also draws it."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from paddle_embodied import UserError, export, load_config, train
from paddle_embodied.training.running_statistics import share_batch_norms
from unittests.training.runs import curves, last_weights, launch_runs

CONFIG = Path(__file__).with_name("normed.yaml")
FLAGS = {"train_iters": 3, "global_batch_size": 10, "gradient_accumulation_steps": 2, "optimizer": "SGD"}


def trained(folder, **flags):
    return train(load_config(CONFIG, output_dir=folder, **FLAGS | flags)).folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("normed"))


def test_recomputation_updates_a_batch_norm_once(plain, tmp_path):
    assert np.abs(last_weights(plain)["blocks.0.norm._mean"]).max() > 0.01
    np.testing.assert_equal(last_weights(trained(tmp_path, recompute=True)), last_weights(plain))


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("ranks"), FLAGS | {"sharding_stage": 3, "recompute": True}
    trainers = ("default", "spoils_rank_1")
    runs = [(CONFIG, [], flags | {"output_dir": folder / name, "trainer_type": name}) for name in trainers]
    launch_runs(2, folder, runs)
    return folder


def test_the_ranks_share_a_batch_norm(plain, on_two_ranks):
    np.testing.assert_allclose(curves(on_two_ranks / "default"), curves(plain), rtol=1e-4)
    for name, found in last_weights(on_two_ranks / "default").items():
        np.testing.assert_allclose(found, last_weights(plain)[name], atol=1e-5, err_msg=name)


def test_a_layer_that_fails_on_another_rank_is_named(on_two_ranks):
    assert "output is not finite is blocks.3.square." in (on_two_ranks / "log/workerlog.0").read_text()
    assert all(np.isfinite(values).all() for values in last_weights(on_two_ranks / "spoils_rank_1").values())


def test_a_batch_norm_that_does_more_is_not_shared_as_a_plain_one():
    class Activated(paddle.nn.BatchNorm1D):
        def forward(self, x):
            return super().forward(x).tanh()

    with pytest.raises(UserError, match="Activated is a batch norm with a `forward` of its own"):
        share_batch_norms(paddle.nn.Sequential(Activated(2)))


def test_a_skipped_step_leaves_a_batch_norm_as_it_was(plain, tmp_path):
    flags = {"pretrained_checkpoint": plain, "loss_spike_threshold": 0, "train_iters": 1}
    with pytest.raises(UserError, match="1 of 1 steps were skipped"):
        trained(tmp_path, **flags)
    np.testing.assert_equal(last_weights(tmp_path), last_weights(plain))


def test_a_micro_batch_without_samples_is_refused(tmp_path):
    with pytest.raises(UserError, match="has a batch norm.*Raise --global-batch-size from 1"):
        trained(tmp_path, global_batch_size=1)


def test_a_square_linear_layer_of_paddles_is_transposed_for_pytorch(plain, tmp_path):
    file = export(plain, tmp_path / "theirs", "upstream") / "model.safetensors"
    name, ours = "blocks.0.square.weight", last_weights(plain)
    np.testing.assert_array_equal(load_file(file)[name], ours[name].T)
    again = trained(tmp_path / "run", pretrained_checkpoint=file, lr_base=0, train_iters=1)
    np.testing.assert_array_equal(last_weights(again)[name], ours[name])

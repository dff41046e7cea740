"""A run learns, or says why not. And what it has learnt outlives an error."""

import math
import shutil

import numpy as np
import pytest

from paddle_embodied import UserError, load_config, train
from paddle_embodied.api.choices import given_settings
from paddle_embodied.api.validation import ActionErrors
from paddle_embodied.cli import main
from paddle_embodied.core.config_files import shipped_configs
from paddle_embodied.training import Trainer
from paddle_embodied.training.schedules import fitted_schedule, multiplier
from unittests.datasets import write_walks
from unittests.training.runs import curves, last_weights, metrics, saved_steps

FLAGS = {"dataset_format": "dummy", "global_batch_size": 2, "train_iters": 4, "visualdl": False}
VALIDATION = {"validation_episodes": 1, "eval_interval": 2, "eval_samples": 2, "eval_action_samples": 1}


def run(folder, **flags):
    return train(load_config("pi05_tiny", "model.vision.image_size=28", output_dir=folder, **FLAGS | flags)).folder


@pytest.fixture
def before_each_step(monkeypatch):
    """Takes a function of the trainer."""

    def install(act):
        train_step = Trainer.train_step
        monkeypatch.setattr(Trainer, "train_step", lambda self, batches: (act(self), train_step(self, batches))[1])

    return install


@pytest.mark.parametrize(
    ("skipped", "status", "ending"),
    [([1], 0, "Finished at step 4 with 1 skipped"), ([1, 2, 3], 1, "Error: 3 of 4 steps were skipped")],
)
def test_skips_are_counted_and_a_run_of_mostly_skips_fails(tmp_path, monkeypatch, capsys, skipped, status, ending):
    loss_sums = Trainer.loss_sums

    def spoiled(self, batch):
        return {term: value * (1e6 if self.step in skipped else 1) for term, value in loss_sums(self, batch).items()}

    monkeypatch.setattr(Trainer, "loss_sums", spoiled)
    flags = "--model-name pi05_tiny --dataset-format dummy --global-batch-size 1 --train-iters 4"
    assert main(["train", *flags.split(), "--output-dir", tmp_path]) == status
    said = capsys.readouterr().err
    assert ending in said.splitlines()[-1]
    assert any("4/4" in line and f", {len(skipped)} skipped" in line for line in said.splitlines())


@pytest.mark.parametrize("flags", [{}, {"recompute": True, "sharding_stage": 3}], ids=len)
@pytest.mark.parametrize(
    ("is_in_output", "named"),
    [(True, "first layer whose output is not finite is"), (False, "first gradient that is not finite is that of")],
)
def test_the_first_layer_that_is_not_finite_is_named(tmp_path, before_each_step, flags, is_in_output, named):
    def spoil(_, inputs, output):
        output = output * (math.nan if is_in_output else 1.0)
        if not output.stop_gradient:
            output.register_hook(lambda gradient: gradient * math.nan)
        return output

    before_each_step(lambda trainer: trainer.step or trainer.policy.projector.register_forward_post_hook(spoil))
    with pytest.raises(UserError, match=rf"{named} projector.*No weight has been updated.*episode \d+") as caught:
        run(tmp_path, train_iters=2, **flags)
    assert "--lr-base" not in str(caught.value) and not saved_steps(tmp_path)


def test_a_column_that_is_out_of_scale_is_named(tmp_path):
    def glitch(_, columns):  # too rare for the checks before the first step to refuse it
        columns["action"][-1, 2] = 3

    first = run(tmp_path / "first", dataset_format="auto", dataset_path=write_walks(tmp_path / "a", [0]), train_iters=1)
    flags = {"dataset_format": "auto", "dataset_path": write_walks(tmp_path / "b", [0], glitch)}
    flags |= {"loss_spike_threshold": 0.5}
    with pytest.raises(UserError, match=r"action dimension 2 reaches .* episode 0.*--statistics data") as caught:
        run(tmp_path / "second", pretrained_checkpoint=first, statistics="checkpoint", train_iters=2, **flags)
    assert "frame" in str(caught.value) and "--lr-base" not in str(caught.value)


def schedule_of(source, **flags):
    config = load_config(source, **flags)
    return fitted_schedule(config.training, given_settings(config)["training"], config.choices.usual_iters)


@pytest.mark.parametrize("name", shipped_configs())
def test_a_short_run_of_a_shipped_config_reaches_its_full_rate(name):
    usual, short = load_config(name).training, schedule_of(name, train_iters=200)
    assert schedule_of(name) == usual
    peak = usual.lambda_f_max if usual.lr_decay_style == "lambda_linear" else 1
    assert max(multiplier(short, step) for step in range(100)) > 0.95 * peak
    assert max(short.lr_delay.values(), default=0) < 100


def test_a_schedule_that_the_user_set_is_kept(tmp_path):
    (tmp_path / "own.yaml").write_text("base: pi05\ntraining: {lr_warmup_iters: 1000}")
    assert schedule_of("pi05", train_iters=200).lr_warmup_iters == 20
    assert schedule_of("pi05", train_iters=200, lr_warmup_iters=1000).lr_warmup_iters == 1000
    assert schedule_of(tmp_path / "own.yaml", train_iters=200).lr_warmup_iters == 1000


def test_a_run_follows_its_fitted_schedule(tmp_path):
    assert max(row["lr"] for row in metrics(run(tmp_path))) == load_config("pi05_tiny").training.lr_base


def fail(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize("broken", ["scoring", "describing", "disk"])
def test_what_would_fail_late_fails_before_the_first_step(tmp_path, monkeypatch, before_each_step, broken):
    faults = {
        "scoring": (ActionErrors, "__call__", fail),
        "describing": ("paddle_embodied.api.assembly.write_description", fail),
        "disk": (shutil, "disk_usage", lambda _: (10**9, 10**9, 10**4)),
    }
    monkeypatch.setattr(*faults[broken])
    before_each_step(lambda _: pytest.fail("a step was begun"))
    with pytest.raises(UserError, match="Make room") if broken == "disk" else pytest.raises(ZeroDivisionError):
        run(tmp_path, **VALIDATION)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run(tmp_path_factory.mktemp("whole"), ema_decay=0.5, **VALIDATION)


@pytest.mark.parametrize("broken", ["validation", "step"])
def test_an_error_loses_no_finished_step(whole, tmp_path, monkeypatch, before_each_step, broken):
    def act(trainer):
        if broken == "validation":  # while the moving average stands in for the weights
            trainer.action_errors = fail
        elif trainer.step == 2:
            trainer.policy.action_out_proj.register_forward_pre_hook(fail)

    before_each_step(act)
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, ema_decay=0.5, **VALIDATION)
    assert saved_steps(tmp_path) == [2]
    monkeypatch.undo()
    train(load_config(output_dir=tmp_path, resume=True))
    for averaged in (False, True):
        np.testing.assert_equal(last_weights(tmp_path, averaged), last_weights(whole, averaged))
    assert curves(tmp_path) == curves(whole)


@pytest.mark.parametrize("broken", ["half an update", "weights that are not finite"])
def test_weights_that_are_not_sound_are_not_saved(tmp_path, monkeypatch, before_each_step, broken):
    def act(trainer):
        if trainer.step == 2 and broken == "half an update":
            monkeypatch.setattr(trainer.optimizer, "update_average", fail)
        elif trainer.step == 2:
            trainer.policy.projector.weight.set_value(math.nan * trainer.policy.projector.weight)
            fail()

    before_each_step(act)
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, ema_decay=0.5)
    assert saved_steps(tmp_path) == []

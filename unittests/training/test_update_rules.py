"""Update rules, and settings and loss terms that must not be dropped silently."""

import dataclasses

import numpy as np
import paddle
import pytest

import paddle_embodied.distributed as dist
from paddle_embodied import UserError, load_config, register_trainer
from paddle_embodied.core.config import TrainingConfig
from paddle_embodied.core.config_files import parse_yaml, shipped_configs
from paddle_embodied.core.registry import import_extensions
from paddle_embodied.training import Trainer
from paddle_embodied.training.logs import Progress
from paddle_embodied.training.unused_settings import unused_settings
from unittests.launching import ROOT
from unittests.training.runs import curves, metrics
from unittests.training.test_trainer import moved, run, weights

LION = ROOT / "examples/auto_dp/lion.py"
QUICK = {"num_workers": 0, "save_interval": 1, "lr_decay_style": "constant"}


def test_the_manuals_rule_is_the_examples():
    rule = LION.read_text().split("\n\n\n")[1]
    assert "class Lion" in rule and rule in (ROOT / "docs/optimizers.md").read_text()


def test_a_rule_from_outside_trains_and_resumes(tmp_path):
    import_extensions([str(LION)])
    flags = QUICK | {"optimizer": "lion", "optimizer_options": "decay=0.5", "lr_base": 0.01, "weight_decay": 0}
    whole = run(tmp_path / "whole", **flags)
    change = weights(whole, 1)["projector.weight"] - weights(whole, 0)["projector.weight"]
    np.testing.assert_allclose(np.abs(change), 0.01, rtol=1e-3)
    run(tmp_path / "broken", train_iters=2, **flags)
    assert not moved(weights(run(tmp_path / "broken", resume=True, **flags)), weights(whole))
    with pytest.raises(UserError, match="option of lion: 'decai'. Did you mean 'decay'"):
        run(tmp_path / "bad", optimizer="lion", optimizer_options="decai=1")


@pytest.mark.parametrize("is_sharded", [False, True])
def test_muon_applies_its_polynomial_to_the_singular_values(is_sharded):
    model = paddle.nn.LayerDict({"tall": paddle.nn.Linear(7, 4), "lm_head": paddle.nn.Linear(4, 3)})
    optimizer = dist.Muon(0.1, model.named_parameters(), weight_decay=0.5)
    optimizer = dist.shard_optimizer(optimizer) if is_sharded else optimizer
    rng, momentum, wanted = np.random.default_rng(0), 0, model["tall"].weight.numpy().astype("float64")
    head = model["lm_head"].weight.numpy()
    for _ in range(3):
        gradient = rng.standard_normal((7, 4)).astype("float32")
        ((model["tall"].weight * paddle.to_tensor(gradient)).sum() + model["lm_head"].weight.sum()).backward()
        optimizer.step()
        optimizer.clear_grad()
        momentum = 0.95 * momentum + 0.05 * gradient
        left, values, right = np.linalg.svd(0.05 * gradient + 0.95 * momentum, full_matrices=False)
        values = values / np.linalg.norm(values)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        wanted = wanted * 0.95 - 0.1 * 0.2 * np.sqrt(7) * (left * values) @ right
        head = head * 0.95 - 0.1  # AdamW's step for a constant gradient
    np.testing.assert_allclose(model["tall"].weight.numpy(), wanted, atol=1e-5)
    np.testing.assert_allclose(model["lm_head"].weight.numpy(), head, atol=1e-5)


def test_a_delayed_layer_starts_late(tmp_path):
    folder = run(tmp_path, lr_delay="projector=2", **QUICK)
    assert "projector.weight" not in moved(weights(folder, 0), weights(folder, 1))
    assert "action_out_proj.weight" in moved(weights(folder, 0), weights(folder, 1))
    assert "projector.weight" in moved(weights(folder, 1), weights(folder, 2))


@register_trainer("with_penalty")
class WithPenalty(Trainer):
    """Adds, for each sample, the sum of a bias. With one sample in a micro-batch, that is one such sum."""

    def loss_sums(self, batch):
        return {**super().loss_sums(batch), "penalty": self.policy.action_out_proj.bias.sum() + 5}


def test_a_loss_term_without_a_count_is_a_mean_over_samples(tmp_path):
    flags = QUICK | {"optimizer": "SGD", "lr_base": 0.1, "clip_grad": 0, "weight_decay": 0, "train_iters": 1}
    flags |= {"per_device_batch_size": 1, "global_batch_size": 3, "validation_episodes": 1, "eval_samples": 5}
    plain, extended = run(tmp_path / "plain", **flags), run(tmp_path / "more", trainer_type="with_penalty", **flags)
    bias = weights(extended)["action_out_proj.bias"]
    np.testing.assert_allclose(bias - weights(plain)["action_out_proj.bias"], -0.1, atol=1e-6)
    (row,) = metrics(extended)
    assert row["loss"] == pytest.approx(metrics(plain)[0]["loss"] + row["penalty_loss"])
    assert row["val_penalty_loss"] == pytest.approx(bias.sum() + 5, rel=1e-5)


def test_validation_scores_the_average_that_is_served(tmp_path):
    flags = QUICK | {"validation_episodes": 1, "eval_samples": 2, "eval_interval": 1, "lr_base": 0.01}
    averaged, raw = run(tmp_path / "averaged", ema_decay=0.9, **flags), run(tmp_path / "raw", **flags)
    served = run(tmp_path / "served", pretrained_checkpoint=averaged, **flags | {"lr_base": 0, "train_iters": 1})
    assert metrics(averaged)[-1]["val_loss"] == pytest.approx(metrics(served)[-1]["val_loss"], rel=1e-6)
    assert metrics(averaged)[-1]["val_loss"] != pytest.approx(metrics(raw)[-1]["val_loss"], rel=1e-3)
    assert curves(averaged) == curves(raw)


@pytest.mark.parametrize(
    ("name", "value", "idle", "active"),
    [
        ("lr_end", 1e-5, {}, {"lr_decay_style": "polynomial"}),
        ("min_lr", 1e-5, {"lr_decay_style": "cosine"}, {}),
        ("num_cycles", 2, {}, {"lr_decay_style": "cosine_with_restarts"}),
        ("lambda_f_max", 1.0, {}, {"lr_decay_style": "lambda_linear"}),
        ("lr_warmup_iters", 5, {"lr_decay_style": "constant"}, {}),
        ("lr_decay_iters", 5, {"lr_decay_style": "inverse_sqrt"}, {}),
        ("adam_beta1", 0.5, {"optimizer": "SGD"}, {"optimizer": "Muon"}),
        ("weight_decay_grouping", "bias_norm", {"weight_decay": 0.0}, {}),
        ("lora_r", 4, {}, {"use_lora": True}),
        ("activation_checkpoint_skip_modules", ("a",), {}, {"recompute": True}),
        ("manual_gc_interval", 4, {}, {"manual_gc": True}),
        ("profile_ranks", (1,), {}, {"profile": True}),
        ("wandb_project", "x", {}, {"wandb_mode": "offline"}),
        ("keep_last", 2, {"save_interval": 0}, {}),
        ("dataloader_multiprocessing_context", "fork", {"num_workers": 0}, {}),
    ],
)
def test_a_setting_that_does_nothing_is_named(name, value, idle, active):
    (sentence,) = unused_settings(TrainingConfig(**idle, **{name: value}), None, validates=True)
    assert sentence.startswith(f"--{name.replace('_', '-')} does nothing")
    assert unused_settings(TrainingConfig(**active, **{name: value}), None, validates=True) == []


def test_a_run_warns_of_them_and_shipped_configs_have_none(tmp_path, caplog):
    run(tmp_path, train_iters=1, num_workers=0, lr_end=1e-5, eval_samples=3)
    assert "--lr-end does nothing with --lr-decay-style" in caplog.text
    assert "--eval-samples does nothing without held-out data" in caplog.text
    for name, file in shipped_configs().items():
        training = dataclasses.replace(load_config(name).training, use_lora=True)
        written = parse_yaml(file.read_text(), name).get("training", {})
        assert unused_settings(training, written, validates=True) == [], name


def test_progress_shows_a_slow_run_in_seconds(capsys, tmp_path):
    Progress(0, 1, tmp_path).write({"step": 1, "loss": 1.0, "samples_per_s": 0.02})
    assert "50.0 s a sample" in capsys.readouterr().err

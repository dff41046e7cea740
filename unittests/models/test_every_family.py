"""What every `*_tiny` config must do on the one trainer. It uses the real GR-1 data where that is at hand."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_embodied import export, load_config, load_policy
from paddle_embodied.api import placing
from paddle_embodied.api.configs import family_class
from paddle_embodied.checkpoint.reading import Checkpoint
from paddle_embodied.core.config_files import shipped_configs
from paddle_embodied.core.errors import UserError
from paddle_embodied.nn import replaying
from unittests.named_values import pixels
from unittests.ops.gpu_stand_ins import pretend_graphs
from unittests.training.runs import curves, launch_runs, metrics, run

NAMES = [name for name in shipped_configs() if name.endswith("_tiny")]
TWO_ROBOTS = ("pi05_tiny", "groot_n1_6_tiny", "groot_n1_7_tiny", "xvla_tiny")
STEPS, SAVED_AT = 4, 2
LAYOUTS = {1: {}, 2: {"gradient_accumulation_steps": 2}, 3: {"recompute": True}}


class Family:
    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.dotlist, self.flags = [], {"dataset_format": "dummy"}
        real = os.environ.get("PADDLE_EMBODIED_TEST_DATA")
        if real and name in TWO_ROBOTS:
            path = f"{real}/gr1_sim_v20"
            mixture = [{"path": path, "episodes": [0, 1]}, {"path": path, "episodes": [4], "embodiment": "second"}]
            self.dotlist, self.flags = [f"data.mixture={json.dumps(mixture)}"], {}
        elif real and not name.startswith("vlm"):
            self.flags = {"dataset_path": f"{real}/gr1_sim_v30_av1"}

    def settings(self, label, **flags):
        common = {"train_iters": STEPS, "global_batch_size": 3, "save_interval": SAVED_AT, "lr_warmup_iters": 0}
        return (
            self.name,
            self.dotlist,
            common | self.flags | {"visualdl": False, "output_dir": self.folder / label} | flags,
        )

    def train(self, label, **flags):
        run(*self.settings(label, **flags))
        return self.folder / label


@pytest.fixture(scope="module", params=NAMES)
def family(request, tmp_path_factory):
    family = Family(request.param, tmp_path_factory.mktemp(request.param))
    family.train("alone")
    return family


def test_the_loss_falls(family):
    losses = [
        row["loss"]
        for row in metrics(
            family.train("long", train_iters=60, global_batch_size=4, save_interval=0, lr_warmup_iters=5)
        )
    ]
    assert np.mean(losses[-15:]) < 0.9 * np.mean(losses[:15])


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    """A folder with each family's runs under its name. They share one launch."""
    folder = tmp_path_factory.mktemp("two_ranks")
    runs = [
        Family(name, folder / name).settings(f"stage{stage}", sharding_stage=stage, **more)
        for name in NAMES
        for stage, more in LAYOUTS.items()
    ]
    launch_runs(2, folder / "launch", runs)
    return folder


def test_two_ranks_give_the_one_process_run(family, on_two_ranks):
    for stage in LAYOUTS:
        found = curves(on_two_ranks / family.name / f"stage{stage}")
        np.testing.assert_allclose(found, curves(family.folder / "alone"), rtol=1e-4)


def test_resuming_changes_nothing(family):
    shutil.copytree(family.folder / "alone", family.folder / "resumed")
    shutil.rmtree(family.folder / "resumed" / "checkpoints" / f"step_{STEPS}")
    assert curves(family.train("resumed", resume=True)) == curves(family.folder / "alone")


def test_lora_trains_only_adapters_and_merges(family):
    options = {"use_lora": True, "lora_r": 2, "dtype": "bfloat16", "recompute": True}
    folder = family.train("lora", pretrained_checkpoint=family.folder / "alone", **options)
    before, after = (Checkpoint(path / "checkpoints" / f"step_{STEPS}") for path in (family.folder / "alone", folder))
    moved = [
        name.removesuffix(".lora.B") for name in after.shapes if name.endswith(".lora.B") and after.read(name).any()
    ]
    assert moved
    base = after.read(f"{moved[0]}.weight").astype(np.float32)
    np.testing.assert_allclose(base, before.read(f"{moved[0]}.weight"), rtol=2**-8)
    assert (after.path / "adapter" / "adapter_model.safetensors").exists()
    merged = load_file(export(folder, family.folder / "merged") / "model.safetensors")
    config = load_config(family.name, **options).training
    update = after.read(f"{moved[0]}.lora.A") @ after.read(f"{moved[0]}.lora.B") * config.lora_alpha / config.lora_r
    np.testing.assert_allclose(merged[f"{moved[0]}.weight"], base + update, atol=1e-6)


def two_chunks(source: Path, **options):
    return chunks_of(load_policy(source, **options))


def chunks_of(policy, prompt="pick the pear"):
    policy.reset()
    name, robot = next(iter(policy.family.robots.items()))
    chunks = [np.zeros((1, 1))]
    for _ in range(2):
        count = len(chunks[-1]) if policy.family.streams else 1
        images = {camera: pixels(camera, count, *size, 3) for camera, size in robot.cameras.items()}
        observation = {
            "images": images,
            "state": np.zeros(robot.state_dim),
            "step": 0,
            "prompt": prompt,
            "embodiment": name,
        }
        chunks.append(policy.infer(observation)["actions"])
    actions = np.concatenate(chunks[1:])
    assert actions.shape[1] == robot.action_dim
    assert np.isfinite(actions).all()
    return actions


@pytest.mark.parametrize("layout", ["native", "upstream"])
def test_an_export_acts_like_its_run(family, layout):
    exported = export(family.folder / "alone", family.folder / layout, layout)
    again = curves(family.train(f"from_{layout}", pretrained_checkpoint=exported, train_iters=1, save_interval=0))
    from_run = family.train(
        f"from_run_{layout}", pretrained_checkpoint=family.folder / "alone", train_iters=1, save_interval=0
    )
    assert again == curves(from_run)
    if not family.name.startswith("vlm"):
        np.testing.assert_array_equal(two_chunks(exported), two_chunks(family.folder / "alone"))


def test_at_rate_0_a_second_run_on_fewer_episodes_acts_as_the_first(family):
    if family.name.startswith("vlm"):
        pytest.skip("it drives no robot")
    name, dotlist, flags = family.settings("second", pretrained_checkpoint=family.folder / "alone", lr_base=0)
    fewer = [item.replace("[0, 1]", "[1]") for item in dotlist] or ["data.exclude_episodes=[0]"]
    run(name, fewer, flags | {"train_iters": 1})
    np.testing.assert_array_equal(two_chunks(family.folder / "second"), two_chunks(family.folder / "alone"))


@pytest.fixture
def robot_run(family):
    if family.name.startswith("vlm"):
        pytest.skip("it drives no robot")
    return family.folder / "alone"


def test_what_serving_keeps_between_chunks_changes_no_action(robot_run):
    policy = load_policy(robot_run)
    chunks_of(policy, "another task altogether")
    with_kept = chunks_of(policy)
    policy.computing = contextlib.nullcontext
    np.testing.assert_array_equal(with_kept, chunks_of(policy))


def test_what_serving_keeps_follows_the_weights(robot_run):
    def change(policy, part):
        network = policy.policy
        for parameter in (network.encoders[part] if part else network).parameters():
            parameter.set_value(0.8 * parameter.numpy() + 0.01)

    used = load_policy(robot_run)
    parts, before = ["", *used.policy.encoders], chunks_of(used)
    for count, part in enumerate(parts, 1):
        fresh = load_policy(robot_run)
        for earlier in parts[:count]:
            change(fresh, earlier)
        change(used, part)
        assert not np.array_equal(before, before := chunks_of(used))
        np.testing.assert_array_equal(before, chunks_of(fresh))


def test_int8_weights_move_the_actions_a_little(robot_run, monkeypatch):
    monkeypatch.setattr(placing, "_LEAST_QUANTIZED", 16)
    exact = two_chunks(robot_run)
    assert 0 < np.abs(two_chunks(robot_run, dtype="int8") - exact).mean() < 0.02 * exact.std()


def test_graphs_serve_prompts_of_any_length(family, robot_run, monkeypatch, caplog):
    replays = pretend_graphs(monkeypatch)
    if family.name.startswith(("lingbot", "dreamzero", "cosmos3")):
        with pytest.raises(UserError, match="samples partly on the host"):
            load_policy(robot_run, cuda_graphs=True)
        return
    monkeypatch.setattr(replaying, "MAX_GRAPHS", 1)
    ordinary, replayed = load_policy(robot_run), load_policy(robot_run, cuda_graphs=True)
    for prompt in ("pick the pear", "now lift the other pear very slowly", "pick the pear"):
        wanted = chunks_of(ordinary, prompt)
        chunks_of(replayed, prompt)
        replays.clear()
        np.testing.assert_array_equal(chunks_of(replayed, prompt), wanted)
        assert len(replays) == 2
    assert "CUDA" not in caplog.text


@pytest.mark.parametrize("name", shipped_configs())
def test_every_config_loads(name):
    config = load_config(name)
    assert isinstance(config.model, family_class(config.model.model_type).config_class)

"""What is checked against the data before the first step. Each piece of advice is followed once."""

import json
import logging
import re

import numpy as np
import pytest

from paddle_embodied import UserError, load_config, load_policy, train
from paddle_embodied.api.datasets import open_run_data
from paddle_embodied.api.inheriting import starting_origin
from paddle_embodied.api.inspecting import inspect
from paddle_embodied.api.planning import dry_run
from paddle_embodied.core.sample import Draw
from paddle_embodied.data.writer import DatasetWriter
from paddle_embodied.robots.statistics import Summary
from paddle_embodied.transforms.pipeline import Pipeline

CAMERA, LONG = "observation.images.top", "take the red cup " * 150
QUICK = {"train_iters": 1, "per_device_batch_size": 2, "num_workers": 0, "visualdl": False}


def wave(episode, width=4, length=40):
    return np.sin(np.linspace(0, 3, length + 1)[:, None] + np.arange(width) + episode)


def following(episode, width=4):
    """The action is the next state."""
    return wave(episode, width)[:-1], wave(episode, width)[1:]


def dataset(path, columns=following, episodes=3, task=lambda episode: "pick it up", names=None):
    with DatasetWriter(path, 10, "arm") as writer:
        for episode in range(episodes):
            state, action = columns(episode)
            frames = {CAMERA: np.full((len(state), 32, 32, 3), episode, np.uint8)}
            writer.add_episode(task(episode), {"observation.state": state, "action": action}, frames)
    info = json.loads((path / "meta/info.json").read_text())
    for key, own in (names or {}).items():
        info["features"][key]["names"] = own
    (path / "meta/info.json").write_text(json.dumps(info))
    return path


def opened(model, data, *settings, **flags):
    config = load_config(model, *settings, dataset_path=data, **flags)
    return open_run_data(config, origin=starting_origin(config))


def warnings_in(caplog):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)


def advised(message, setting):
    return re.findall(rf"{re.escape(setting)}=[\w\[\],]+", str(message))[-1]


def largest_target(data):
    pipeline = Pipeline(data.family, data.statistics)
    samples = (data.train.load(index, Draw(0, 0), with_images=False) for index in range(len(data.train)))
    return np.max([np.abs(pipeline.scaled(sample).targets).max(0) for sample in samples], axis=0)


@pytest.fixture(scope="module")
def long_text(tmp_path_factory):
    return dataset(tmp_path_factory.mktemp("long") / "set", task=lambda episode: LONG if episode == 1 else "go")


@pytest.mark.parametrize("model", ["pi05_tiny", "smolvla_tiny", "cosmos3_tiny", "xvla_tiny"])
def test_one_long_instruction_is_refused_by_all_that_check_data(model, long_text):
    room = ["model.language.positions=2000", "model.head.positions=2000"] if model == "xvla_tiny" else []
    room += ["model.max_text_tokens=300"] if model == "cosmos3_tiny" else []
    with pytest.raises(UserError, match=r"episodes 1 of set need up to \d+ tokens") as refusal:
        opened(model, long_text, *room, "data.validation_ids=[1]")
    with pytest.raises(UserError, match="episodes 1 of set"):
        dry_run(load_config(model, *room, dataset_path=long_text), 1)
    assert "episodes 1 of set" in inspect([str(long_text)], "auto", room, model, None)["problems"][0]

    setting = advised(refusal.value, "model.text_tokens" if model == "xvla_tiny" else "model.max_text_tokens")
    opened(model, long_text, *room, setting)
    opened(model, long_text, *room, "data.exclude_episodes=[1]")
    key, tokens = setting.split("=")
    with pytest.raises(UserError, match="tokens"):
        opened(model, long_text, *room, f"{key}={int(tokens) - 1}")


@pytest.mark.parametrize("model", ["fastwam_tiny", "lingbot_va_tiny", "dreamzero_tiny"])
def test_a_prompt_that_the_authors_cut_is_named(model, long_text, caplog):
    opened(model, long_text)
    assert re.search(r"episodes [\d, ]*1[\d, ]* of set.*cut off", warnings_in(caplog))
    setting = re.findall(r"model\.\w*text_tokens=\d+", warnings_in(caplog))[-1]
    caplog.clear()
    opened(model, long_text, setting)
    assert "cut off" not in warnings_in(caplog)


def test_a_prompt_that_holds_the_state_is_counted_with_the_datas_own(tmp_path):
    """Bytes make a number as long as its digits. Here no state has three in each column."""
    data = dataset(tmp_path / "set", lambda episode: (wave(episode)[:, :1] * [1, -1, 1, -1], wave(episode)))
    settings = ["model.tokenizer=bytes", "model.vocab_size=512"]
    roomy = opened("pi05_tiny", data, *settings)
    pipeline = Pipeline(roomy.family, roomy.statistics)
    samples = [roomy.train.load(index, Draw(0, 0), with_images=False) for index in range(len(roomy.train))]
    most = max(len(pipeline.apply(sample, None)[0].extras["tokens"]) for sample in samples)
    opened("pi05_tiny", data, *settings, f"model.max_text_tokens={most}")
    with pytest.raises(
        UserError, match=f"need up to {len('<Task: pick it up, State: 255 255 255 255;_Action: ')} tokens"
    ):
        opened("pi05_tiny", data, *settings, f"model.max_text_tokens={most - 1}")


def test_chunks_that_the_published_fast_tokenizer_makes_too_long_are_named(real_data, tmp_path, caplog):
    noise = np.random.default_rng(0).normal(0, 0.2, (41, 32))
    data = dataset(tmp_path / "set", lambda episode: (wave(episode), wave(episode, 32) + noise), episodes=1)
    settings = [
        f"model.fast.tokenizer={real_data / 'fast_tokenizer'}",
        "model.fast.codes=2048",
        "model.vocab_size=4096",
    ]
    settings += ["model.tokenizer=bytes", "model.action_horizon=30", "model.max_action_dim=32"]
    opened("pi05_tiny", data, *settings)
    setting = advised(warnings_in(caplog), "model.fast.max_tokens")
    assert int(setting.split("=")[1]) > 256
    caplog.clear()
    run = train(load_config("pi05_tiny", *settings, setting, dataset_path=data, output_dir=tmp_path / "run", **QUICK))
    assert "max_tokens" not in warnings_in(caplog)
    assert (run.folder / "metrics.jsonl").read_text().count("fast") > 0


@pytest.mark.parametrize("model", ["pi05_tiny", "smolvla_tiny", "groot_n1_7_tiny", "fastwam_tiny"])
def test_relative_actions_must_be_positions(model, tmp_path, caplog):
    moves = dataset(tmp_path / "moves", lambda episode: (wave(episode)[:-1], np.diff(wave(episode), axis=0)))
    with pytest.raises(UserError, match=r"dimensions 0, 1, 2, 3 of 'arm' do not follow.*data\.relative_actions out"):
        opened(model, moves, "data.relative_actions=true")
    opened(model, dataset(tmp_path / "positions"), "data.relative_actions=true")
    assert "relative" not in warnings_in(caplog)


def test_each_relative_column_is_checked(tmp_path, caplog):
    def columns(episode):
        state, action = (rows.copy() for rows in following(episode, 5))
        action[:, 1] += 9  # another zero
        state[:, 2], action[:, 2] = ((rows[:, 2] + np.pi) % (2 * np.pi) - np.pi for rows in (state + 3, action + 3))
        action[:, 3] -= state[:, 3]  # a speed
        return state, action

    data = dataset(tmp_path / "set", columns)
    with pytest.raises(UserError, match=r"dimensions 3 of.*only dimensions 0, 1, 2, 4 .* model\.relative_action_dims"):
        opened("pi05_tiny", data, "data.relative_actions=true")
    opened("pi05_tiny", data, "data.relative_actions=true", "model.relative_action_dims=[0,1,2,4]")
    assert re.search(r"dimensions 1 of 'arm' lie far.*\n.*dimensions 2 of 'arm' jump", warnings_in(caplog))
    opened("pi05_tiny", data, "model.relative_action_dims=[0,3]")  # the user's own choice
    assert "dimensions 3 of 'arm' do not follow" in warnings_in(caplog)


def test_relative_columns_pair_up_by_name(tmp_path, caplog):
    names = {"observation.state": ["b.pos", "a.pos", "c.pos", "d.pos"], "action": ["a", "b", "c", "d"]}
    data = dataset(tmp_path / "set", lambda e: (following(e)[0][:, [1, 0, 2, 3]], following(e)[1]), names=names)
    with pytest.raises(UserError, match=r"state's b\.pos from the action's a.*data\.state_names"):
        opened("pi05_tiny", data, "model.relative_action_dims=[0,2]")
    opened("pi05_tiny", data, "model.relative_action_dims=[0,2]", "data.state_names=[a.pos,b.pos,c.pos,d.pos]")
    assert "do not follow" not in warnings_in(caplog)


def test_real_actions_are_told_from_positions(real_data, caplog):
    def relative(name):
        wide = ["model.max_state_dim=64", "model.max_action_dim=64"]
        return opened("smolvla_tiny", real_data / name, "data.relative_actions=true", *wide)

    relative("pusht_v30_images")
    assert "relative" not in warnings_in(caplog)
    relative("gr1_sim_v30_av1")  # its arms are positions, and a few fingers ignore their commands
    assert "dimensions 12, 33, 34 of 'GR1ArmsOnly' do not follow" in warnings_in(caplog)
    for name in ("bridge_v30_h264", "fractal_v30_av1"):
        with pytest.raises(UserError, match="do not follow the state"):
            relative(name)


def with_a_still_joint(episode):
    return tuple(rows * [1, 1, 0, 1] for rows in following(episode))


@pytest.fixture(scope="module", params=["smolvla_tiny", "groot_n1_7_tiny"])
def first_run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    data, relative = dataset(folder / "set", with_a_still_joint), f"data.relative_actions={'groot' in request.param}"
    return train(load_config(request.param, relative, dataset_path=data, output_dir=folder / "run", **QUICK)).folder


def test_only_the_columns_that_kept_scales_do_not_fit_are_recomputed(first_run, tmp_path, caplog):
    before = load_policy(first_run).pipeline.statistics["arm"]
    data = dataset(tmp_path / "set", lambda e: tuple(rows * [0.5, 57, 1, 1] for rows in following(e)))
    if "groot" in load_policy(first_run).metadata["model_type"]:  # it clips its targets, so the user may insist
        assert largest_target(opened(None, data, pretrained_checkpoint=first_run, statistics="checkpoint")).max() == 1
    else:
        with pytest.raises(UserError, match=r"action dimensions 1 .*checkpoint out"):
            opened(None, data, pretrained_checkpoint=first_run, statistics="checkpoint")
    caplog.clear()
    second = opened(None, data, pretrained_checkpoint=first_run)
    assert "recomputed from the data" in warnings_in(caplog)
    assert "goes outside" not in warnings_in(caplog)
    assert 0.9 < largest_target(second)[1:].min() <= largest_target(second).max() < 3
    for kind, summary in second.statistics["arm"].items():
        is_kept = summary.scale("min_max").spread == before[kind].scale("min_max").spread
        assert np.atleast_2d(is_kept)[-1].tolist() == [True, False, False, True]


def test_data_in_smaller_units_is_reported(first_run, tmp_path, caplog):
    data = dataset(tmp_path / "set", lambda e: tuple(rows / 57 for rows in with_a_still_joint(e)))
    opened(None, data, pretrained_checkpoint=first_run)
    assert re.search("fills little.*--statistics data", warnings_in(caplog))
    caplog.clear()
    assert largest_target(opened(None, data, pretrained_checkpoint=first_run, statistics="data")).max() > 0.9
    assert "fills little" not in warnings_in(caplog)


def test_episodes_added_before_a_resume_must_fit_its_scales_and_limits(tmp_path):
    def grown(name, last):
        columns = lambda episode: last(episode) if episode == 4 else with_a_still_joint(episode)  # noqa: E731
        return dataset(tmp_path / name, columns, 5, lambda episode: LONG if episode == 4 and name == "text" else "go")

    def resume(data, *settings, steps=2):
        flags = {"resume": True, "output_dir": tmp_path / "run", "dataset_path": data, "train_iters": steps}
        return train(load_config(None, *settings, **flags))

    first = dataset(tmp_path / "first", with_a_still_joint, task=lambda episode: "go")
    train(load_config("smolvla_tiny", dataset_path=first, output_dir=tmp_path / "run", **QUICK))
    degrees = grown("degrees", lambda episode: tuple(57 * rows for rows in with_a_still_joint(episode)))
    for data, fault in ((grown("woken", following), "dimensions 2 "), (degrees, "dimensions 0 ")):
        with pytest.raises(UserError, match=f"Episodes 4 of {data.name} are new.*{fault}") as refusal:
            resume(data)
    with pytest.raises(UserError, match=r"episodes 4 of text.*a resume cannot raise it"):
        resume(grown("text", with_a_still_joint))
    assert largest_target(opened(None, degrees, pretrained_checkpoint=tmp_path / "run")).max() < 10
    resume(degrees, advised(refusal.value, "data.exclude_episodes"))


def test_degrees_that_nothing_scales_are_refused(tmp_path, caplog):
    data = dataset(tmp_path / "set", lambda episode: tuple(90 * rows for rows in following(episode)))
    config = tmp_path / "base.yaml"
    config.write_text("model: {model_type: xvla, tokenizer: builtin, action_mode: auto}")
    with pytest.raises(UserError, match="reach 90, and are not scaled") as refusal:
        opened(config, data)
    assert largest_target(opened(config, data, advised(refusal.value, "model.scaling"))).max() < 3
    opened(config, data, "model.scaling=identity")
    assert "are not scaled" in warnings_in(caplog)


def test_statistics_padded_with_zeros_fit_only_a_robot_of_their_own_width():
    padded = Summary.of(np.pad(wave(0), ((0, 0), (0, 28))))
    assert [width for width in range(1, 32) if padded.is_padded_from(width)] == [4]


def test_a_dry_run_of_groot_with_columns_left_out(tmp_path):
    settings = ("model.embodiment.state_columns.arm=[0,3]", "model.embodiment.state_groups=[arm]")
    for data in ({"dataset_path": dataset(tmp_path / "set")}, {}):
        lines = dry_run(load_config("groot_n1_6_tiny", *settings, **data), 1)
        assert "memory a rank" in lines[1]
        assert ("an assumed robot" in lines[-1]) == (not data)


def test_inspect_goes_on_without_a_tokenizer_that_is_out_of_reach(tmp_path, hub):
    report = inspect([str(dataset(tmp_path / "set"))], "auto", [], "pi05", tmp_path / "preview")
    assert not report["problems"]
    assert [text for text in report["warnings"] if "paligemma" in text and "only estimates" in text]


def test_kept_steps_come_back_as_sent_when_a_relative_arm_lags(first_run):
    policy, path = load_policy(first_run), wave(0).astype(np.float32)
    observation = {"images": {CAMERA: np.zeros((32, 32, 3), np.uint8)}, "state": path[3], "prompt": "go"}
    actions = policy.infer(observation | {"previous_actions": path[11:16], "delay": 3})["actions"]
    is_guided = policy.metadata["real_time_chunking"]["method"] == "guided"  # which only pulls towards them
    assert (actions[:4] == path[11:15]).all(axis=1).tolist() == [not is_guided] * 3 + [False]

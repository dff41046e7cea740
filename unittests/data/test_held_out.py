"""What a run validates on, none of its datasets trains on. And training keeps an example of everything."""

import json

import numpy as np
import pytest

from paddle_embodied import UserError, load_config, train
from paddle_embodied.api.datasets import open_run_data
from paddle_embodied.core.episode_records import validation_order
from unittests.datasets import write_lines, write_walks
from unittests.packing.cases import sample

FIRST_CHOICE = validation_order(list(range(6)))[0]


def split(entries, count=1, *dotlist):
    """The episodes that each dataset trains on, and those that any holds out."""
    mixture = json.dumps(entries, default=str)
    data = open_run_data(load_config("pi05_tiny", f"data.mixture={mixture}", *dotlist, validation_episodes=count))
    return data.train.parts, data.held_out.parts if data.held_out else []


def first_actions(parts):
    """They tell the walks apart."""
    return {float(part.scan.dataset.episode(id).actions[0, 0]) for part in parts for id in part.episodes}


@pytest.mark.parametrize(
    "second",
    [
        {"path": "a", "episodes": [1, 2, 3, 4]},
        {"path": "a", "embodiment": "other", "frame_stride": 2, "exclude_episodes": [0]},
        {"path": "renumbered"},
        {"path": "renumbered", "validation_ids": [1]},
        {"path": "twice"},
    ],
    ids=str,
)
@pytest.mark.parametrize("count", [1, 2])
def test_no_entry_trains_on_what_another_holds_out(tmp_path, monkeypatch, second, count):
    monkeypatch.chdir(tmp_path)
    for name, numbers in {"a": range(6), "renumbered": range(6, 0, -1), "twice": [7, 8, 9, 7, 8, 9]}.items():
        if name in ("a", second["path"]):
            write_walks(tmp_path / name, numbers)
    trained, held = split([{"path": "a"}, second], count)
    assert len(first_actions(held)) >= count and all(part.episodes for part in trained)
    assert not first_actions(trained) & first_actions(held)


def test_a_named_episode_takes_its_copy_along(tmp_path, said):
    (trained,), (held,) = split([{"path": write_walks(tmp_path / "a", [0, 1, 2, 1]), "validation_ids": [1]}], 0)
    assert (trained.episodes, held.episodes) == ([0, 2], [1])
    assert "episodes 3 repeat held-out ones" in said.text


def with_splits(path, **splits):
    file = path / "meta/info.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"splits": splits}))
    return path


@pytest.mark.parametrize(
    ("splits", "entry", "wanted"),
    [
        ({"train": "0:4", "test": "4:6"}, {}, [0, 1, 2, 3]),
        ({"train": "0:4", "test": "4:6"}, {"episodes": [3, 4]}, [3, 4]),
        ({"train": "0:5", "val": "4:6"}, {}, [0, 1, 2, 3, 4]),
        ({"train": "0:4", "kitchen": "4:5", "test": None}, {}, list(range(6))),
        ({"test": "0:6"}, {}, list(range(6))),
    ],
)
def test_the_files_own_test_split_is_not_trained_on(tmp_path, splits, entry, wanted):
    (trained,), _ = split([{"path": with_splits(write_walks(tmp_path / "a", range(6)), **splits), **entry}], 0)
    assert trained.episodes == wanted


def test_validation_takes_the_files_own_split_first(tmp_path):
    last = (FIRST_CHOICE + 1) % 6
    path = with_splits(write_walks(tmp_path / "a", range(6)), train="0:0", val=f"{last}:{last + 1}")
    (trained,), (held,) = split([{"path": path}])
    assert (len(trained.episodes), held.episodes) == (5, [last])


@pytest.mark.parametrize("was_split", [False, True])
def test_a_resumed_run_keeps_its_episodes_whatever_the_splits_say(tmp_path, said, was_split):
    path, splits = write_walks(tmp_path / "a", range(3)), {"train": "0:2", "test": "2:3"}
    flags = {"dataset_path": with_splits(path, **splits) if was_split else path, "global_batch_size": 1}
    train(load_config("pi05_tiny", output_dir=tmp_path / "run", train_iters=1, **flags))
    with_splits(path, **splits)
    train(load_config(output_dir=tmp_path / "run", resume=True, train_iters=2))
    assert said.text.count(f"{24 if was_split else 36} samples") == 2 and "new to this run" not in said.text


def only_there_moves_the_gripper(number, columns):
    columns["action"][:, 3] *= number == FIRST_CHOICE


@pytest.mark.parametrize(
    ("recorded", "is_spared"),
    [
        ({}, True),
        ({"task": lambda number: f"free text {number}"}, True),
        ({"task": lambda number: "rare" if number == FIRST_CHOICE else "usual"}, False),
        ({"edit": only_there_moves_the_gripper}, False),
    ],
)
def test_the_only_example_of_something_stays_in_training(tmp_path, recorded, is_spared):
    _, (held,) = split([{"path": write_walks(tmp_path / "a", range(6), **recorded)}])
    assert len(held.episodes) == 1 and (held.episodes == [FIRST_CHOICE]) == is_spared


def test_every_task_keeps_an_episode_however_many_are_asked_for(tmp_path, said):
    (trained,), _ = split([{"path": write_walks(tmp_path / "a", range(6), task=lambda n: f"task {n % 3}")}], 5)
    assert sorted(np.array(trained.episodes) % 3) == [0, 1, 2]
    assert "Only 3 of a's episodes can be held out, not 5" in said.text


def test_a_dataset_that_would_have_nothing_left_is_refused(tmp_path):
    entries = [{"path": write_walks(tmp_path / "a", range(3)), "validation_ids": [1]}]
    with pytest.raises(UserError, match="Every episode of .*b is held out"):
        split([*entries, {"path": write_walks(tmp_path / "b", [1])}], 0)


def test_no_conversation_is_both_trained_on_and_held_out(tmp_path):
    write_lines(tmp_path / "rows.jsonl", [sample("Name it.", word) for word in ("cat", "dog", "owl", "dog")])
    data = open_run_data(load_config("vlm_tiny", dataset_path=tmp_path / "rows.jsonl", validation_episodes=1))
    assert (len(data.train), len(data.held_out)) == (2, 1)
    assert not any("dog" in data.train.content(index) for index in range(2))


def test_named_episodes_make_use_of_eval_samples(tmp_path, said):
    flags = {"dataset_path": write_walks(tmp_path / "a", range(2)), "train_iters": 1, "save_interval": 0}
    train(load_config("pi05_tiny", "data.validation_ids=[1]", eval_samples=2, output_dir=tmp_path / "run", **flags))
    assert "nothing" not in said.text

"""Conversations beside robot episodes, and π0.5's whole recipe, on the one trainer."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from paddle_embodied import export, load_config, load_policy, train
from paddle_embodied.api.conversations import Chat
from paddle_embodied.api.datasets import open_run_data
from paddle_embodied.checkpoint.reading import Checkpoint
from paddle_embodied.cli import main
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Draw
from paddle_embodied.data.loader import BatchSplitter
from unittests.datasets import numbered_frames, write_v3
from unittests.packing.cases import sample, write_rows
from unittests.training.runs import curves, launch_runs, metrics, run

COLOURS = ("red", "blue")
FLAGS = {"train_iters": 4, "global_batch_size": 3, "visualdl": False, "lr_warmup_iters": 0, "save_interval": 2}
FLAGS |= {"validation_episodes": 1, "eval_samples": 6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A robot dataset with subtasks, questions about colours as rows and as packs, and a FAST tokenizer."""
    folder = tmp_path_factory.mktemp("cotraining")
    file = write_v3(folder / "robot") / "data/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(file).append_column("subtask", pa.array(["go"] * 36)), file)
    for colour in COLOURS:
        Image.new("RGB", (40, 30), colour).save(folder / f"{colour}.png")
    rows = [sample("<image>\nColour?", colour, images=[f"{colour}.png"]) for colour in COLOURS] + [sample("Hi", "Yes")]
    write_rows(folder / "rows.jsonl", rows * 4)
    (folder / "list.txt").write_text(f"{folder / 'rows.jsonl'}\n")
    pack = f"--input-list {folder}/list.txt --output {folder}/packs.jsonl --pack-length 300 --num-processes 1"
    assert main(f"pack --model-path builtin {pack}".split()) == 0
    fit = f"--model-name pi05_tiny --dataset-path {folder}/robot --out {folder}/fast --codes 300"
    assert main(f"fit-fast {fit}".split()) == 0
    return folder


def settings(folder, name):
    mixture = [{"path": str(folder / "robot"), "weight": 2}]
    mixture += [
        {"path": str(folder / file), "format": "conversations", "weight": 1} for file in ("rows.jsonl", "packs.jsonl")
    ]
    common = [f"data.mixture={json.dumps(mixture)}", "model.tokenizer=bytes", "model.text.logit_rows=4"]
    if name == "smolvla_tiny":
        return common
    recipe = [f"model.fast.tokenizer={folder / 'fast'}", "model.fast.codes=300", "model.fast.skip=0"]
    return [
        *common,
        *recipe,
        "data.subtask_key=subtask",
        "model.noise_draws=2",
        "model.knowledge_insulation=true",
        "model.subtasks.max_tokens=4",
    ]


def test_three_ranks_at_stage_3_give_one_process_although_a_rank_holds_only_text(folder):
    names = ("pi05_tiny", "smolvla_tiny")
    data = open_run_data(load_config(names[1], *settings(folder, names[1]), **FLAGS))
    sampler, kinds = data.sampler(3), set()
    for step in range(4):
        held = [
            BatchSplitter(data.train, sampler.seed, rank, 3, 1, "balanced")(step, sampler.indices(step))
            for rank in range(3)
        ]
        kinds.add(frozenset("row" in data.train.load(order[0][0], Draw(0, 0)).extras for (order,) in held))
    assert {True, False} in kinds
    flags = FLAGS | {"lr_warmup_iters": 5}  # at the full rate, Adam magnifies rounding within these steps
    sharded = flags | {"sharding_stage": 3, "recompute": True}
    runs = [(name, settings(folder, name), sharded | {"output_dir": folder / f"{name}_on_3"}) for name in names]
    launch_runs(3, folder / "launch", runs)
    for name in names:
        run(name, settings(folder, name), flags | {"output_dir": folder / name})
        np.testing.assert_allclose(curves(folder / f"{name}_on_3"), curves(folder / name), rtol=1e-5)
        found, wanted = metrics(folder / f"{name}_on_3")[-1], metrics(folder / name)[-1]
        for key in ("val_loss", "val_text_loss", "val_action_error"):
            assert found[key] == pytest.approx(wanted[key], rel=1e-4)


@pytest.mark.parametrize("name", ["pi05_tiny", "smolvla_tiny"])
def test_an_export_both_acts_and_answers(name, folder):
    flags = {"train_iters": 100, "global_batch_size": 4, "visualdl": False, "output_dir": folder / f"{name}_long"}
    exported = export(train(load_config(name, *settings(folder, name), **flags)).folder, folder / f"{name}_export")
    chat, policy = Chat(exported), load_policy(exported)
    assert tuple(chat.ask("Colour?", [folder / f"{colour}.png"]) for colour in COLOURS) == COLOURS
    assert chat.ask("Hi") == "Yes"
    (camera,) = policy.metadata["robots"]["arm"]["cameras"]
    seen = {"images": {camera: numbered_frames(3, 1)[0]}, "state": [3, -3], "prompt": "task 0"}
    result = policy.infer(seen)
    assert result["actions"].shape == (10, 3) and result.get("subtask") == ("go" if name == "pi05_tiny" else None)
    if name == "pi05_tiny":
        for subtask, is_same in (("go", True), ("stop", False)):
            policy.reset()
            assert np.array_equal(policy.infer(seen | {"subtask": subtask})["actions"], result["actions"]) == is_same


def test_a_run_without_a_head_gets_its_embedding_as_one(tiny_run, folder, tmp_path):
    flags = {
        "pretrained_checkpoint": tiny_run,
        "train_iters": 1,
        "lr_base": 0,
        "visualdl": False,
        "output_dir": tmp_path,
    }
    train(load_config("pi05_tiny", settings(folder, "smolvla_tiny")[0], "model.max_action_dim=7", **flags))
    weights = Checkpoint(tmp_path / "checkpoints" / "step_1")
    np.testing.assert_array_equal(weights.read("head.lm_head.weight"), weights.read("embed_tokens.weight").T)


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("xvla_tiny", [], "xvla cannot learn from conversations"),
        ("smolvla_tiny", ["model.train_expert_only=true", "model.freeze_vision_encoder=true"], "Set it to false"),
        ("pi05_tiny", ["model.text.max_row_tokens=10"], r"rows.jsonl.*too long(.|\n)*model.text.max_row_tokens"),
    ],
)
def test_a_mistake_is_named_before_the_first_step(name, more, message, folder):
    with pytest.raises(UserError, match=message):
        open_run_data(load_config(name, settings(folder, "smolvla_tiny")[0], *more))


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model.fast.weight=2", "model.fast does nothing"),
        ("model.text.weight=2", "model.text does nothing"),
        ("model.subtasks.share=0.5", "model.subtasks does nothing"),
        ("model.knowledge_insulation=true", "only the action expert learns"),
        ("data.weight_mode=progress", "data.weight_mode does nothing"),
    ],
)
def test_a_setting_that_does_nothing_gets_a_warning(setting, words, caplog):
    open_run_data(load_config("pi05_tiny", setting, dataset_format="dummy"))
    assert words in caplog.text

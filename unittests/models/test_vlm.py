import dataclasses
import itertools

import numpy as np
import paddle
import pytest
from PIL import Image

from paddle_embodied.api import load_config
from paddle_embodied.cli import main
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Draw
from paddle_embodied.models.vlm import Vlm
from paddle_embodied.models.vlm.processing import prepare
from paddle_embodied.ops.arrays import to_array, to_tensors
from paddle_embodied.packing.conversations import parse_conversation
from unittests.packing.cases import TINY, model_samples, read_rows, sample, write_image, write_model, write_rows
from unittests.parity import Reference, assert_close, exported_shapes, total_loss

CONFIGS = {"smolvlm": "vlm", "qwen3_vl": "vlm_qwen3_vl"}
TEST_SIZE = ("model.language.width=24", "model.language.mlp=32", "model.vocab_size=320", "model.logit_rows=7")


def sources_of(config):
    return Vlm(config.model, []).open_sources(config)


def pack_rows(folder, rows, model, length=4096):
    (folder / "list.txt").write_text(str(write_rows(folder / "raw.jsonl", rows)))
    flags = ["--model-path", model, "--input-list", folder / "list.txt", "--pack-length", str(length)]
    assert main(["pack", *flags, "--output", folder / "packed.jsonl", "--count-output-dir", folder / "counts"]) == 0
    return folder / "packed.jsonl"


class Case:
    """A tiny model with the reference's weights, and the reference's conversations, raw and packed."""

    def __init__(self, name, folder):
        self.reference, self.folder, self.rows = Reference(f"vlm_{name}"), folder, model_samples(folder)
        model = write_model(folder / "model", name, **TINY[name])
        self.settings = (f"{CONFIGS[name]}_tiny", *TEST_SIZE, f"model.tokenizer={model}")
        self.family = Vlm(load_config(*self.settings).model, [])
        self.packed = pack_rows(folder, self.rows, model)

    def policy(self):
        policy = self.family.build_policy()
        self.reference.load_into(policy, self.family.weight_map(policy).tensors)
        return policy

    def batches(self, path):
        """One for each row of the file."""
        source, _ = sources_of(load_config(*self.settings, dataset_path=path))
        return [self.family.collate([source.load(row, Draw(0, 0))], [Draw(0, 0)]) for row in range(len(source))]


@pytest.fixture(scope="module", params=CONFIGS)
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp(request.param))


def test_a_pack_gives_the_loss_and_gradients_of_transformers(case, form):
    policy, (batch,) = case.policy(), case.batches(case.packed)
    loss = total_loss(policy(to_tensors(batch)), batch.counts)
    loss.backward()
    assert_close(loss, case.reference["loss"])
    case.reference.check_gradients(policy, case.family.weight_map(policy).tensors)


def test_only_answers_and_their_end_tokens_are_targets(case):
    targets = np.concatenate([batch.targets for batch in case.batches(case.folder / "raw.jsonl")])
    assert targets.tolist() == case.reference["targets"].tolist()
    assert case.family.tokenizer.decode(targets.tolist()).replace(" ", "") == "atable提取theorder1,2,3theend"


def test_a_pack_equals_its_samples_run_one_by_one(case):
    results = []
    for path in (case.packed, case.folder / "raw.jsonl"):
        policy = case.policy()
        loss = sum(policy(to_tensors(batch))["text"] for batch in case.batches(path))
        loss.backward()
        results.append((float(loss), {name: to_array(item.grad) for name, item in policy.named_parameters()}))
    (packed_loss, packed), (single_loss, single) = results
    assert packed_loss == pytest.approx(single_loss, rel=1e-5)
    largest = max(np.abs(item).max() for item in single.values())
    for name, gradient in single.items():
        assert_close(packed[name], gradient, 1e-5, floor=1e-7 * largest, name=name)


def test_positions_restart_with_each_sample(case):
    (batch,), (pack,) = case.batches(case.packed), read_rows(case.packed)
    assert np.flatnonzero(~batch.angles.sin.any(1)).tolist() == pack["cu_seqlens"][:-1]


def test_greedy_tokens_match_transformers(case, form):
    conversation = parse_conversation(case.rows[0], "")
    asked = dataclasses.replace(conversation, turns=conversation.turns[:3])
    tokens = case.policy().greedy_tokens(prepare(asked, case.family.tokenizer, case.family.config))
    assert list(itertools.islice(tokens, 12)) == case.reference["generated"].tolist()


def test_logits_are_made_in_pieces_and_made_again_for_the_gradient(case, monkeypatch):
    policy, (batch,), rows = case.policy(), case.batches(case.packed), []
    logits = policy.head.logits
    monkeypatch.setattr(policy.head, "logits", lambda x, weight: rows.append(x.shape[0]) or logits(x, weight))
    policy(to_tensors(batch))["text"].backward()
    assert max(rows) == 7 and sum(rows) == 2 * len(batch.targets)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_published_name_and_shape_maps(name):
    family = Vlm(load_config(CONFIGS[name]).model, [])
    with paddle.LazyGuard():
        policy = family.build_policy()
    assert exported_shapes(family.weight_map(policy)) == Reference(f"vlm_{name}").facts["published"]


def test_freezing_the_tower_leaves_its_link_to_the_language(case):
    policy = Vlm(dataclasses.replace(case.family.config, freeze_vision_encoder=True), []).build_policy()
    trained = {name.split(".")[0] for name, item in policy.visual.named_parameters() if not item.stop_gradient}
    assert trained in ({"connector"}, {"merger", "deepstack_merger_list"})


def test_pack_train_export_and_generate(tmp_path, capsys):
    colours = ["red", "blue"]
    for colour in colours:
        Image.new("RGB", (40, 20), colour).save(tmp_path / f"{colour}.png")
    packed = pack_rows(tmp_path, [sample("<image>\nHue?", c, images=[f"{c}.png"]) for c in colours * 2], "builtin", 80)
    flags = ["--dataset-path", packed, "--output-dir", tmp_path / "run", "--train-iters", "60", "--no-visualdl"]
    validation = f"data.validation_path={tmp_path / 'raw.jsonl'}"
    assert main(["train", "--model-name", "vlm_tiny", "--global-batch-size", "2", *flags, validation]) == 0
    assert read_rows(tmp_path / "run" / "metrics.jsonl")[-1]["val_loss"] < 0.3
    assert main(["export", tmp_path / "run", "--out", tmp_path / "export", "--layout", "upstream"]) == 0
    capsys.readouterr()
    for colour in colours:
        assert main(["generate", tmp_path / "export", "--prompt", "Hue?", "--image", tmp_path / f"{colour}.png"]) == 0
        assert capsys.readouterr().out == f"{colour}\n"
    assert main(["generate", tmp_path / "run", "--prompt", "<image><image>", "--image", tmp_path / "red.png"]) == 1
    assert "2 <image> placeholders for 1 images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.images.longest_edge=32"], r"line 1: sample 1 has \d+ tokens and `cu_seqlens` says"),
        (["data.max_row_tokens=10"], "line 1: it is too long"),
        (["model.tokenizer=builtin:qwen3_vl"], "processor of qwen3_vl, and the model is smolvlm"),
        (["model.pixel_shuffle=4"], r"tile side and tokens \(32, 4\), and the model \(32, 1\)"),
        (["model.vocab_size=100"], "299 tokens and the model only 100"),
        (["model.images.max_pixels=100"], "max_pixels means nothing to SmolVLM2"),
        (["model.qwen_vision.merge=3"], "means nothing to the architecture smolvlm"),
        (["data.cameras=[top]"], "data.cameras is for robot datasets"),
        (["training.validation_episodes=1"], "leaves none of the 1 rows"),
        (["training.dataset_format=lerobot"], "trains on conversation JSONL"),
    ],
)
def test_mistakes_stop_a_run_before_its_first_step(tmp_path, settings, message):
    packed = pack_rows(tmp_path, [sample("<image>", "a", images=[write_image(tmp_path / "a.png", 9, 9)])], "builtin")
    with pytest.raises(UserError, match=message):
        sources_of(load_config("vlm_tiny", *settings, dataset_path=packed))


def test_an_image_that_goes_missing_is_reported_with_its_row(tmp_path):
    rows = [sample("a", "b"), sample("<image>", "a", images=[write_image(tmp_path / "a.png", 9, 9)])]
    config = load_config("vlm_tiny", dataset_path=write_rows(tmp_path / "raw.jsonl", rows))
    source, _ = sources_of(config)
    (tmp_path / "a.png").unlink()
    with pytest.raises(UserError, match=r"raw.jsonl, line 2: the image .*a.png does not exist"):
        Vlm(config.model, []).collate([source.load(1, Draw(0, 0))], [])

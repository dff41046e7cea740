import sys

import pytest

from paddle_embodied import UserError, load_config
from paddle_embodied.core.config_files import parse_yaml
from paddle_embodied.core.files import read_text
from paddle_embodied.core.settings import build
from paddle_embodied.evaluation.rollout import Protocol


def test_later_sources_win(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBOT_DATA", "/data/机器人")
    (tmp_path / "base.yaml").write_text("base: PI05-tiny\ntraining: {seed: 1, lr_base: 1e-4, keep_last: 2}")
    text = (
        "\nbase: base.yaml\n\nmodel: {vision: {layers: 5}}\ntraining:\n  seed: 2\n  dataset_path: ${env:ROBOT_DATA}\n"
    )
    (tmp_path / "run.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    config = load_config(
        tmp_path / "run.yaml", "model.vision.mlp=7", "data.cameras=a,b", keep_last="3", lr_group="a.b=1e-4"
    )
    assert (config.model.vision.layers, config.model.vision.mlp, config.model.vision.width) == (5, 7, 48)
    training = config.training
    assert (training.seed, training.lr_base, training.keep_last, training.lr_group) == (2, 1e-4, 3, {"a.b": 1e-4})
    assert (training.dataset_path, config.data.cameras) == ("/data/机器人", ("a", "b"))
    with pytest.raises(AttributeError):
        training.seed = 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("training: {lr_bas: 1}", "Did you mean 'training.lr_base'"),
        ("trainng: {}", "Did you mean 'training'"),
        ("training: {train_iters: 1.5}", "training.train_iters must be a whole number"),
        ("training: {resume: 3}", "true or false"),
        ("training: {sharding_stage: 4}", "at most 3"),
        ("training: {lr_decay_style: cosin}", "Did you mean 'cosine'"),
        ("training: {seed: 1, seed: 2}", "'seed' is set twice"),
        ("model: {vision: {heads: 5}}", "must divide"),
        ("model: {model_type: pi5}", "Did you mean 'pi05'"),
        ("data: {dummy: {words: [1]}}", "must have 2 values"),
        ("training: {seed: '${env:NO_SUCH_NAME}'}", "NO_SUCH_NAME"),
        ("training: [", "not valid YAML"),
        ("training: !!python/object:os.system {}", "not valid YAML"),
    ],
)
def test_mistakes_name_their_mend(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(f"base: pi05_tiny\n{text}")
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize("written", ["{}", "{}.py"])
def test_a_module_beside_the_file_is_imported_with_or_without_its_suffix(tmp_path, monkeypatch, written):
    monkeypatch.setattr(sys, "path", list(sys.path))
    name = f"beside_{len(written)}"
    (tmp_path / f"{name}.py").write_text("")
    (tmp_path / "run.yaml").write_text(f"base: pi05_tiny\nimports: [{written.format(name)}]")
    load_config(tmp_path / "run.yaml")
    assert sys.modules.pop(name).__file__ == str(tmp_path / f"{name}.py")


def test_a_file_cannot_inherit_from_itself(tmp_path):
    (tmp_path / "run.yaml").write_text("base: run.yaml")
    with pytest.raises(UserError, match="inherits from itself"):
        load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a=lift the cup, then pour,b=stop", {"a": "lift the cup, then pour", "b": "stop"}),
        ("a=\"go to x=1, y=2\", b=say 'hi'", {"a": "go to x=1, y=2", "b": "say 'hi'"}),
        ("a=press [ok]", {"a": "press [ok]"}),
        (" {a = 1,, b c=2,} ", {"a": "1", "b c": "2"}),
        ("'a=1', 'b=2'", {"a": "1", "b": "2"}),
        ("", {}),
    ],
)
def test_text_in_a_mapping_may_hold_commas(text, expected):
    assert build(Protocol, {"benchmark": "any", "instructions": text}, "eval").instructions == expected


@pytest.mark.parametrize(
    ("text", "message"), [("a,b=1", "text like a=1,b=2"), ("a='1,b=2", "never closed"), ("a=1,b", "must be a number")]
)
def test_a_malformed_mapping_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        load_config("pi05_tiny", lr_group=text)


@pytest.mark.parametrize(
    ("doubling", "use"),
    [("[*a{0}, *a{0}]", "b: *a60"), ("[*a{0}, *a{0}]", "? *a60\n: 1"), ("{{<<: [*a{0}, *a{0}]}}", "b: 1")],
    ids=["value", "key", "merge"],
)
def test_aliases_cannot_unfold_without_limit(doubling, use):
    levels = [f"a{level + 1}: &a{level + 1} {doubling.format(level)}" for level in range(60)]
    with pytest.raises(UserError, match="once its aliases are expanded"):
        parse_yaml("\n".join(["a0: &a0 {x: 1}", *levels, use]), "run.yaml")


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_unicode_encoding_reads_alike(tmp_path, encoding, mark):
    (tmp_path / "text").write_bytes(f"{mark}a: 机器人\r\n".encode(encoding))
    assert read_text(tmp_path / "text") == "a: 机器人\n"

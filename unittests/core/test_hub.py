"""Hub names, through the real client and a mock hub."""

import itertools
import shutil

import numpy as np
import pytest
from huggingface_hub import constants

from paddle_embodied import UserError, export, load_config, load_policy, train
from paddle_embodied.checkpoint.weights import open_weights
from paddle_embodied.core.hub import HubName, is_hub_name, locate
from unittests.named_values import pixels
from unittests.published_folders import read_tensors, write_tensors


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("lerobot/pi05_base", ("lerobot/pi05_base", "", None)),
        ("nvidia/GR00T-N1.7-LIBERO/libero_10/", ("nvidia/GR00T-N1.7-LIBERO", "libero_10", None)),
        ("a/b/c/d.pt@v3.0", ("a/b", "c/d.pt", "v3.0")),
        ("a/b@refs/pr/1", ("a/b", "", "refs/pr/1")),
    ],
)
def test_a_name_has_a_folder_and_a_revision(text, parts):
    assert HubName.parse(text) == HubName(*parts)


@pytest.mark.parametrize("text", ["run", "/a/b", "./a/b", "~/a/b", "a/b/../c"])
def test_paths_are_not_hub_names(text):
    assert not is_hub_name(text)


def actions_of(source):
    images = {f"observation.images.camera_{index}": pixels("camera", 64, 64, 3) for index in range(2)}
    return load_policy(source).infer({"images": images, "state": np.zeros(8), "prompt": "open"})["actions"]


@pytest.fixture
def repository(tiny_run, tmp_path, hub):
    """Two exports in sub-folders of one repository."""
    export(tiny_run, tmp_path / "repo" / "late")
    export(tiny_run / "checkpoints" / "step_2", tmp_path / "repo" / "early")
    hub.add("lab/arm", tmp_path / "repo")
    hub.add("lab/arm", tmp_path / "repo" / "early", revision="refs/pr/1")
    return tmp_path / "repo"


def test_only_the_named_folder_and_revision_are_fetched(repository, hub, capfd):
    capfd.readouterr()
    np.testing.assert_array_equal(actions_of("lab/arm/late"), actions_of(repository / "late"))
    assert {name.partition("/")[0] for name in hub.downloaded} == {"late"}
    np.testing.assert_array_equal(actions_of("lab/arm@refs/pr/1"), actions_of(repository / "early"))
    assert "%|" not in capfd.readouterr().err  # no bar for each file


def test_a_local_folder_with_the_owners_name_hides_nothing(repository, tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    monkeypatch.chdir(tmp_path)
    assert load_policy("lab/arm/late").metadata["model_type"] == "pi05"


def test_what_was_fetched_opens_offline(repository, hub, monkeypatch):
    online = actions_of("lab/arm/late")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.revisions.clear()
    np.testing.assert_array_equal(actions_of("lab/arm/late"), online)
    with pytest.raises(UserError, match="did not serve"):
        load_policy("lab/other")


def test_a_busy_hub_is_asked_again(repository, hub, monkeypatch, caplog):
    monkeypatch.setattr("paddle_embodied.core.hub.RETRY_PAUSES", (0, 0))
    hub.busy = iter([429, 503])
    np.testing.assert_array_equal(actions_of("lab/arm/late"), actions_of(repository / "late"))
    assert "cache" not in caplog.text


@pytest.mark.parametrize("status", [429, 503, None])
def test_a_hub_that_stays_busy_leaves_the_cache_and_blames_no_name(repository, hub, monkeypatch, status):
    online = actions_of("lab/arm/late")
    monkeypatch.setattr("paddle_embodied.core.hub.RETRY_PAUSES", ())
    monkeypatch.setattr("paddle_embodied.core.hub.LISTING_SECONDS", 30 if status else 0.2)
    hub.busy = itertools.repeat(status)
    np.testing.assert_array_equal(actions_of("lab/arm/late"), online)
    for name in ("lab/other", "lab/arm/early"):
        with pytest.raises(UserError, match="hub is busy.*Try again later"):
            load_policy(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lab/leg", "does not exist here, and the Hugging Face hub did not serve it"),
        ("lab/arm@v9", "no revision 'v9'"),
        ("lab/arm/middle", "has no middle. It has: early, late"),
        ("lab/arm", "Did you mean one of: lab/arm/early, lab/arm/late"),
    ],
)
def test_a_wrong_name_is_explained_and_downloads_no_weights(repository, hub, name, message):
    with pytest.raises(UserError, match=message):
        load_policy(name)
    assert not [file for file in hub.downloaded if file.endswith(".safetensors")]


def test_a_gated_repository_says_how_to_get_in(repository, hub):
    hub.gated.add("lab/arm")
    with pytest.raises(UserError, match="gated.*hf auth login"):
        load_policy("lab/arm/late")


def test_of_a_run_only_the_newest_checkpoint_is_fetched(tiny_run, hub):
    hub.add("lab/run", tiny_run)
    np.testing.assert_array_equal(actions_of("lab/run"), actions_of(tiny_run))
    assert all(name.startswith("checkpoints/step_4/") for name in hub.downloaded)


@pytest.fixture
def bare_weights(tiny_run, tmp_path, hub):
    """Upstream tensors in shards, beside copies in other formats."""
    folder = tmp_path / "bare"
    write_tensors(folder, read_tensors(export(tiny_run, tmp_path / "export", "upstream")), shard_bytes=1 << 20)
    (folder / "onnx").mkdir()
    for name in ("pytorch_model.bin", "onnx/model.onnx", "optimizer.safetensors"):
        (folder / name).write_bytes(b"large")
    hub.add("lab/bare", folder)
    return folder


def start_from(source, folder, *dotlist):
    flags = {"dataset_format": "dummy", "train_iters": 1, "save_interval": 0, "visualdl": False}
    train(load_config("pi05_tiny", *dotlist, pretrained_checkpoint=source, output_dir=folder, **flags))


def test_training_fetches_the_shards_of_the_index_alone(bare_weights, hub, tmp_path):
    start_from("lab/bare", tmp_path / "run")
    assert sorted(hub.downloaded) == sorted(path.name for path in bare_weights.glob("model*"))


def test_weights_that_do_not_fit_are_refused_from_their_headers(bare_weights, hub, tmp_path):
    with pytest.raises(UserError, match="of another shape"):
        start_from("lab/bare", tmp_path / "run", "model.expert_mlp=64")
    assert hub.downloaded == ["model.safetensors.index.json"]


def test_a_name_may_lead_to_one_file(bare_weights, hub):
    assert locate("lab/bare/onnx/model.onnx", "model").read_bytes() == b"large"
    assert hub.downloaded == ["onnx/model.onnx"]


def test_an_index_may_not_lead_out_of_its_folder(bare_weights, tmp_path):
    shutil.copy(next(bare_weights.glob("model-00001*")), tmp_path / "outside.safetensors")
    (bare_weights / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../outside.safetensors"}}')
    with pytest.raises(UserError, match="outside it"):
        open_weights(bare_weights)

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_embodied import api
from paddle_embodied.api.encoders import Encoders
from paddle_embodied.api.precomputing import precompute
from paddle_embodied.checkpoint.exporting import own_tensors, save_tensors, upstream_tensors
from paddle_embodied.core.encoders import EncodedDataConfig
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Robot
from paddle_embodied.models.cosmos3 import Cosmos3
from unittests.launching import ROOT, finish, start
from unittests.named_values import normal, pixels

TINY = [path.stem for path in sorted((ROOT / "configs").glob("*_tiny.yaml"))]
WITH_ENCODERS = [name for name in TINY if isinstance(api.load_config(name).data, EncodedDataConfig)]
SHORT = ("data.dummy.episode_frames=[10,10]", "training.num_samples=20")  # 12 samples and 16 clips
OBSERVATION = {
    "images": {f"observation.images.camera_{index}": pixels(str(index), 64, 64, 3) for index in range(2)},
    "state": np.zeros(8),
    "prompt": "lift the cup",
}


def configured(name, *dotlist, **flags):
    flags = {"dataset_format": "dummy", "train_iters": 3, "save_interval": 0, "visualdl": False} | flags
    return api.load_config(name, "data.augment=false", *dotlist, **flags)


def cosmos(*dotlist, **flags):
    return configured("cosmos3_tiny", *SHORT, *dotlist, **flags)


def losses(config):
    rows = map(json.loads, (api.train(config).folder / "metrics.jsonl").read_text().splitlines())
    return [(row["loss"], row["grad_norm"], row.get("val_loss")) for row in rows]


def write_vae(path, salt):
    """Random weights for the tiny VAE, under their upstream names."""
    encoder = Cosmos3(cosmos().model, [Robot("arm", {"a": (64, 64)}, 8, 7, 10.0)]).encoders["vae"]
    layer = encoder.build()
    shapes = {name: item.shape for name, item in layer.named_parameters()}
    tensors = own_tensors(shapes, lambda name: 0.2 * normal(name + salt, *shapes[name]))
    save_tensors(path, upstream_tensors(tensors, encoder.weight_map(layer)))
    return f"model.vae_weights={path}"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    assert precompute(cosmos(f"data.feature_cache={folder}"))[1:3] == (12, 16)
    return folder


@pytest.mark.parametrize("name", WITH_ENCODERS)
def test_cached_features_give_the_live_losses_and_load_no_encoder(name, tmp_path, monkeypatch):
    cache, most = f"data.feature_cache={tmp_path / 'cache'}", api.load_config(name).data.dummy.episode_frames[1]
    data = (f"data.dummy.episode_frames=[{most},{most}]", f"training.num_samples={2 * most}")
    flags = {"validation_episodes": 1, "eval_samples": 4}
    live = losses(configured(name, *data, output_dir=tmp_path / "live", **flags))
    assert precompute(configured(name, *data, cache, seed=1, global_batch_size=3)).written > 0
    with monkeypatch.context() as patch:
        patch.setattr(Encoders, "_open", lambda *_: pytest.fail("an encoder was loaded"))
        assert losses(configured(name, *data, cache, output_dir=tmp_path / "run", save_interval=3, **flags)) == live
    assert np.isfinite(api.load_policy(tmp_path / "run").infer(OBSERVATION)["actions"]).all()


def test_workers_give_the_same_losses_live_and_cached(filled, tmp_path):
    workers = {"num_workers": 1}
    alone = losses(cosmos(output_dir=tmp_path / "alone"))
    assert losses(cosmos(output_dir=tmp_path / "live", **workers)) == alone
    assert losses(cosmos(f"data.feature_cache={filled}", output_dir=tmp_path / "cached", **workers)) == alone


def test_two_ranks_write_what_one_does(tmp_path):
    settings = ["data.dummy.episode_frames=[10,10]", "training.num_samples=70"]  # a whole round, and a short one
    command = [sys.executable, "-m", "paddle_embodied", "precompute", "--nproc", 2, "--model-name", "cosmos3_tiny"]
    status, output = finish(
        start([*command, "--dataset-format", "dummy", *settings, f"data.feature_cache={tmp_path}/2"])
    )
    assert status == 0, output
    assert "Cached 42 samples, with 56 new features" in output
    precompute(configured("cosmos3_tiny", *settings, f"data.feature_cache={tmp_path}/1"))
    one, two = (
        {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        for root in (tmp_path / "1", tmp_path / "2")
    )
    assert one == two


def test_a_second_pass_writes_only_what_is_missing_or_damaged(filled, tmp_path):
    folder = shutil.copytree(filled, tmp_path / "cache")
    cache = f"data.feature_cache={folder}"
    assert precompute(cosmos(cache, "model.language.layers=1")).written == 0
    files = sorted(folder.rglob("*.safetensors"))
    for path in files[1:]:
        path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(UserError, match=r"damaged or unfinished.*precompute"):
        api.train(cosmos(cache, output_dir=tmp_path / "run"))
    files[1].unlink()
    assert precompute(cosmos(cache)).written == 15


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("model.vae.width=6", "no features of the 'vae' encoder"),
        ("model.max_view_side=32", "data or settings have changed"),
        ("data.flip=vertical", "data or settings have changed"),
        ("training.num_samples=30", "data or settings have changed"),
        ("data.augment=true", "set data.augment=false"),
    ],
)
def test_a_stale_cache_is_refused_before_the_first_step(filled, tmp_path, change, words):
    with pytest.raises(UserError, match=re.escape(words)):
        api.train(cosmos(f"data.feature_cache={filled}", change, output_dir=tmp_path))
    assert not (tmp_path / "metrics.jsonl").exists()


def test_replaced_encoder_weights_are_noticed_and_an_export_needs_none(tmp_path):
    file, run = tmp_path / "vae.safetensors", tmp_path / "run"
    settings = (write_vae(file, "first"), f"data.feature_cache={tmp_path / 'cache'}")
    precompute(cosmos(*settings))
    api.train(cosmos(*settings, output_dir=run, save_interval=3))
    actions = api.load_policy(run).infer(OBSERVATION)["actions"]
    export = api.export(run, tmp_path / "export")
    write_vae(file, "second")
    with pytest.raises(UserError, match="no features of the 'vae' encoder"):
        api.train(cosmos(*settings, output_dir=tmp_path / "other"))
    with pytest.raises(UserError, match="other weights in its frozen encoders"):
        api.train(cosmos(*settings, output_dir=run, resume=True, train_iters=4))
    with pytest.raises(UserError, match="has changed since"):
        api.load_policy(run)
    file.unlink()
    np.testing.assert_array_equal(api.load_policy(export).infer(OBSERVATION)["actions"], actions)


def test_a_resume_from_another_folder_finds_the_encoders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    api.train(cosmos(write_vae(Path("vae.safetensors"), "first"), output_dir="run", train_iters=1, save_interval=1))
    monkeypatch.chdir("run")
    assert api.train(api.load_config(output_dir=".", resume=True, train_iters=2)).step == 2


def test_bad_requests_are_explained(tmp_path):
    with pytest.raises(UserError, match="pi05 has no frozen encoders"):
        precompute(configured("pi05_tiny"))
    with pytest.raises(UserError, match="feature_cache=FOLDER"):
        precompute(cosmos())
    with pytest.raises(UserError, match="inside the dataset"):
        precompute(cosmos(f"data.feature_cache={tmp_path}/cache", dataset_format="auto", dataset_path=tmp_path))
    with pytest.raises(UserError, match=r"'vae' encoder.* does not exist"):
        precompute(cosmos(f"data.feature_cache={tmp_path}", f"model.vae_weights={tmp_path}/absent.pth"))

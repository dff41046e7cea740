"""openpi's own JAX code wrote unittests/published/pi0/jax: a π0 with LoRA adapters, at a run's last step."""

import json
import shutil
import sys
import tracemalloc

import numpy as np
import paddle
import pytest
import tensorstore

from paddle_embodied import UserError, api, load_policy
from paddle_embodied.api.origin import open_origin
from paddle_embodied.api.policies import load_network, open_stored
from paddle_embodied.core.hub import LocalFolder
from paddle_embodied.core.layouts import Request
from paddle_embodied.core.sample import Robot, Sample
from paddle_embodied.layouts import orbax
from paddle_embodied.ops.arrays import to_tensors
from unittests.models.pi05_robots import acting, largest_error, write_dataset
from unittests.models.test_pi05_layouts import TOKENIZER, fine_tune
from unittests.named_values import normal
from unittests.published_folders import PUBLISHED

RUN = PUBLISHED / "pi0" / "jax"
STEP = RUN / "29999"
SCALES = "model.jax_lora_scales=[2,0.5]"
SETTINGS = [TOKENIZER, SCALES, "robot.embodiment=pi0_libero_low_mem_finetune"]
GATES = "params.PaliGemma.llm.layers.mlp.gating_einsum"


def error_of(source, settings=SETTINGS):
    return largest_error(RUN.with_suffix(".json"), acting(load_policy(source, settings=settings)))


def arrays_of(step):
    """As tensorstore itself decodes them."""
    tree = json.loads((step / "params/_METADATA").read_text())["tree_metadata"]
    paths = [".".join(key["key"] for key in entry["key_metadata"]) for entry in tree.values()]
    return {path.removesuffix(".value"): tensorstore.open(spec(step, path)).result().read().result() for path in paths}


def spec(step, name, driver="zarr"):
    base = {"driver": "file", "path": f"{step}/params/", "file_io_sync": False}
    return {"driver": driver, "kvstore": {"driver": "ocdbt", "base": base, "path": name}}


def write_store(step, arrays, chunk_of=np.shape, driver="zarr", compressor="zstd"):
    """As the published checkpoints are: no name ends in `value`."""
    for name, array in arrays.items():
        layout = tensorstore.ChunkLayout(chunk_shape=chunk_of(array))
        more = {"metadata": {"compressor": {"id": compressor}}} if driver == "zarr" else {}
        options = {"create": True, "dtype": array.dtype, "shape": array.shape, "chunk_layout": layout}
        tensorstore.open(spec(step, name, driver) | more, **options).result().write(array).result()
    tree = {str(tuple(name.split("."))): {} for name in arrays}
    (step / "params/_METADATA").write_text(json.dumps({"tree_metadata": tree, "use_zarr3": driver == "zarr3"}))
    return step


@pytest.fixture(scope="module")
def arrays():
    return arrays_of(STEP)


@pytest.fixture
def step(tmp_path):
    return shutil.copytree(STEP, tmp_path / "run" / STEP.name)


@pytest.mark.parametrize("source", [RUN, STEP, STEP / "params", f"{STEP}/params/"])
def test_it_gives_jaxs_actions_from_the_run_the_step_or_its_params(source):
    assert error_of(source) <= 1e-4


def test_of_a_run_the_latest_finished_step_is_read_and_named(step, caplog):
    for other in ("5000", "30000.orbax-checkpoint-tmp-7"):
        (step.parent / other / "params").mkdir(parents=True)
        (step.parent / other / "params" / "_METADATA").write_text("{}")
    with caplog.at_level("INFO", "paddle_embodied"):
        assert error_of(step.parent) <= 1e-4
    assert f"Reading {step}, the run's latest step of 2." in caplog.text
    with pytest.raises(UserError, match="has not finished writing.*Give an earlier step"):
        load_policy(step.parent / "30000.orbax-checkpoint-tmp-7")
    with pytest.raises(UserError, match="Did you mean one of: .*run/29999/params"):
        load_policy(step.parents[1])
    shutil.move(step.parent / "5000", step.parent / "40000")
    with pytest.raises(UserError, match=r"40000/params/_METADATA lists no arrays"):
        load_policy(step.parent)


def test_a_run_of_pytorch_checkpoints_is_read_too(tmp_path):
    (shutil.copytree(PUBLISHED / "pi0" / "openpi", tmp_path / "100") / "metadata.pt").touch()
    policy = load_policy(tmp_path, settings=[TOKENIZER, "robot.embodiment=pi0_droid"])
    assert largest_error(PUBLISHED / "pi0" / "openpi_pi0_droid.json", acting(policy)) <= 1e-4


def test_from_the_hub_the_optimizers_state_is_not_downloaded(step, hub):
    (step / "train_state").mkdir()
    (step / "train_state" / "_METADATA").write_text("{}")
    hub.add("someone/jax", step.parent)
    for name in ("someone/jax", "someone/jax/29999/params"):
        assert error_of(name) <= 1e-4
    assert not [file for file in hub.downloaded if "train_state" in file]


def test_a_buckets_address_leads_to_openpis_own_download(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENPI_DATA_HOME", str(tmp_path))
    address = "gs://openpi-assets/checkpoints/pi0_libero"
    with pytest.raises(UserError, match=f"`gcloud storage cp --recursive {address} .`, and give ./pi0_libero"):
        load_policy(address)
    shutil.copytree(STEP, tmp_path / "openpi-assets/checkpoints/pi0_libero")
    assert error_of(f"{address}/params/") <= 1e-4


def test_the_adapters_scale_is_said_to_be_assumed(caplog):
    assert error_of(STEP, [item for item in SETTINGS if item != SCALES]) > 1e-2
    (warning,) = [record.message for record in caplog.records if "alpha" in record.message]
    assert "rank 2, 4, and does not give their alpha" in warning
    assert "model.jax_lora_scales=" in warning
    for other in (PUBLISHED / "pi0" / "openpi", PUBLISHED / "pi0" / "lerobot"):
        with pytest.raises(UserError, match=r"Leave model\.jax_lora_scales out"):
            load_policy(other, settings=[SCALES])


def test_what_only_openpis_config_says_is_asked_for():
    with pytest.raises(UserError, match=r"(?s)pi0_libero.*model\.action_horizon=.*model\.relative_action_dims="):
        load_policy(STEP)


def test_it_is_exported_with_its_adapters_merged(tmp_path):
    assert error_of(api.export(STEP, tmp_path / "out", "openpi", settings=SETTINGS), []) <= 1e-4


def test_a_run_with_loading_workers_starts_from_it_and_resumes_without_it(step, tmp_path, caplog):
    write_dataset(tmp_path / "data", {"image": (32, 32)}, 5, 4, frames=12)
    run = fine_tune(tmp_path / "out", step, tmp_path / "data", TOKENIZER, SCALES, model=None, num_workers=1)
    assert "a robot with 8 state and 7 action dimensions." in caplog.text  # no file names its cameras
    theirs = load_policy(step, settings=SETTINGS).policy.state_dict()
    shutil.rmtree(step)
    fine_tune(run, None, tmp_path / "data", model=None, resume=True, train_iters=2)
    for name, ours in load_policy(run).policy.state_dict().items():
        np.testing.assert_array_equal(ours.numpy(), theirs[name].numpy())


def halves(array):
    """As when devices share an array. An odd size leaves the last chunk partly empty."""
    return [(size + 1) // 2 if axis in (0, array.ndim - 1) else size for axis, size in enumerate(array.shape)]


def test_a_store_in_float32_that_devices_wrote_in_parts_gives_the_same_actions(arrays, tmp_path):
    write_store(tmp_path, {name: array.astype(np.float32) for name, array in arrays.items()}, halves)
    shutil.copytree(STEP / "assets", tmp_path / "assets")
    assert error_of(tmp_path) <= 1e-4


@pytest.mark.parametrize("form", [{}, {"driver": "zarr3"}, {"compressor": "zlib"}])
def test_layers_are_read_in_any_order_from_a_store_of_any_form(tmp_path, form):
    stack = normal("stack", 7, 3, 5)
    stored = orbax.OrbaxArrays(LocalFolder(write_store(tmp_path, {"params.stack": stack}, halves, **form) / "params"))
    for layer in (2, 0, 6, 3, 3, 4):
        np.testing.assert_array_equal(stored.read("params.stack", layer), stack[layer])
    np.testing.assert_array_equal(stored.read("params.stack"), stack)


def test_loading_decodes_each_chunk_once(monkeypatch):
    opened, start = [], orbax._StoredBytes.__init__
    monkeypatch.setattr(
        orbax._StoredBytes,
        "__init__",
        lambda own, store, key: (opened.append(store.path + key), start(own, store, key))[1],
    )
    load_network(*open_stored(STEP, SETTINGS))
    assert len(opened) == len(set(opened)) > 60


def test_a_layer_is_read_without_the_rest_of_its_stack(tmp_path):
    stack = normal("stack", 16, 256, 1024)
    stored = orbax.OrbaxArrays(LocalFolder(write_store(tmp_path, {"params.stack": stack}) / "params"))
    stored.read("params.stack", 0)
    tracemalloc.start()
    found = all(np.array_equal(stored.read("params.stack", layer), stack[layer]) for layer in range(16))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found
    assert peak < stack.nbytes / 2


def largest_file(step):
    return max((step / "params").rglob("d/*"), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda step: (step / "params/manifest.ocdbt").unlink(), r"20 of them LoRA adapters, and lacks manifest"),
        (lambda step: (step / "params/_METADATA").unlink(), "without its _METADATA"),
        (lambda step: (step / "params/_METADATA").write_text('{"tree'), "_METADATA"),
        (lambda step: (step / "params/manifest.ocdbt").write_text("version https://git-lfs"), "is damaged"),
        (lambda step: shutil.rmtree(step / "params"), "without openpi's params/"),
        (lambda step: shutil.rmtree(step / "params/ocdbt.process_0"), "is damaged or incomplete"),
        (lambda step: largest_file(step).write_bytes(largest_file(step).read_bytes()[:9000]), "is damaged"),
        (lambda step: largest_file(step).write_bytes(bytes(largest_file(step).stat().st_size)), "is damaged"),
        (lambda step: shutil.rmtree(step / "assets"), r"robot\.statistics="),
    ],
)
def test_a_damaged_folder_gets_a_short_message(step, damage, said):
    damage(step)
    with pytest.raises(UserError, match=said) as error:
        load_policy(step, settings=SETTINGS)
    assert len(str(error.value).replace(str(step), "")) < 400


def test_a_missing_chunk_is_not_taken_for_zeros(tmp_path):
    for compressor in ("zstd", "zlib"):
        step = write_store(
            tmp_path / compressor, {"params.stack": normal("stack", 4, 4)}, halves, compressor=compressor
        )
        del tensorstore.KvStore.open(spec(step, "")["kvstore"]).result()["params.stack/1.1"]
        with pytest.raises(UserError, match=r"damaged or incomplete: cannot read params\.stack"):
            orbax.OrbaxArrays(LocalFolder(step / "params")).read("params.stack")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda own: {k: v for k, v in own.items() if ".img." in k or "embedder" in k}, "π0-FAST.*is not supported"),
        (lambda own: {"opt_state.count": np.ones(1)}, r"not of the weights of openpi's.*opt_state\.count"),
        (lambda own: own | {"params.value_head.kernel": np.ones(1)}, r"1 unknown: params\.value_head"),
        (lambda own: {k: v for k, v in own.items() if k != f"{GATES}_lora_b"}, "1 unknown.*gating_einsum_lora_a"),
        (lambda own: own | {f"{GATES}_lora_b": np.ones((3, 1, 2, 40))}, "not on that array's last two axes"),
    ],
)
def test_other_networks_are_refused_and_no_array_is_dropped(arrays, tmp_path, change, said):
    write_store(tmp_path, change(arrays))
    shutil.copytree(STEP / "assets", tmp_path / "assets")
    with pytest.raises(UserError, match=said):
        load_policy(tmp_path, settings=SETTINGS)


def test_without_tensorstore_the_install_line_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(UserError, match=r'pip install "paddle-embodied\[orbax\]"'):
        load_policy(STEP, settings=SETTINGS)


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_pi05_gives_its_stored_jax_actions_and_starts_a_run(name, real_data, tmp_path):
    folder = real_data / "openpi_orbax" / name
    settings = ["model.tokenizer=builtin", "model.action_horizon=10"]
    run = fine_tune(tmp_path, folder / "1", None, *settings, model=None, dataset_format="dummy")
    origin, case = open_origin(folder, "policy", Request()), np.load(folder / "case.npz")
    trained = load_policy(run)
    family = origin.family(trained.family.config, [Robot("arm", dict.fromkeys("ab", (224, 224)), 8, 32, 10.0)])
    sample = Sample(dict(zip("ab", case["frames"][:, None], strict=True)), extras={"tokens": case["tokens"]})
    for policy in (load_network(origin, family), trained.policy):
        with paddle.no_grad():
            actions = policy.predict(to_tensors(family.observations([sample], case["noise"], [0])))[0].numpy()
        print(name, np.abs(actions - case["actions"]).max())
        np.testing.assert_allclose(actions, case["actions"], rtol=0, atol=1e-4)

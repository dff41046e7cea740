"""Folders that each release of LeRobot wrote, LoRA runs among them, give the actions that it got from them."""

import json
import shutil

import numpy as np
import pytest

from paddle_embodied import UserError, export, load_config, load_policy, train
from paddle_embodied.api.origin import open_origin
from paddle_embodied.data.writer import DatasetWriter
from unittests.models.pi05_robots import acting, largest_error, robot_rows
from unittests.published_folders import PUBLISHED, edited_copy, read_tensors, write_tensors

RELEASES = PUBLISHED / "releases"
CASES = sorted(str(path.relative_to(RELEASES).with_suffix("")) for path in RELEASES.glob("*/*.json"))
# What the folders name, by paths from the working directory of their runs.
NAMED = {
    "models/SmolVLM2-tiny": "smolvla/backbone",
    "google/paligemma-3b-pt-224": "pi05/lerobot/tokenizer",
    "facebook/bart-large": "xvla/finetuned/tokenizer",
}
LAST = "checkpoints/last/pretrained_model"


def facts_of(case):
    return json.loads((RELEASES / f"{case}.json").read_text())


def laid_out(case, root):
    """As its run left it, with its base. `root` was the working directory there, and is not here."""
    for name, source in NAMED.items():
        shutil.copytree(PUBLISHED / source, root / name, dirs_exist_ok=True)
    version, name = case.split("/")
    facts, folder = facts_of(case), root / "outputs" / name / LAST
    if facts.get("base"):
        laid_out(f"{version}/{facts['base']}", root)
    if (RELEASES / case).exists():
        shutil.copytree(RELEASES / case, folder)
    for file, twin in facts["borrowed"].items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PUBLISHED / twin, folder / file)
    return folder


def error_of(folder, case, *settings):
    return largest_error(RELEASES / f"{case}.json", acting(load_policy(folder, settings=settings)))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("case", CASES)
def test_a_release_gives_its_own_actions(case, tmp_path):
    assert error_of(laid_out(case, tmp_path), case) <= 1e-4


def test_every_release_is_there_and_each_adapter_matters():
    assert len({case.split("/")[0] for case in CASES}) == 12
    for case in (case for case in CASES if facts_of(case).get("base")):
        base = facts_of(f"{case.split('/')[0]}/{facts_of(case)['base']}")
        assert np.abs(np.subtract(base["cases"][0]["actions"], facts_of(case)["cases"][0]["actions"])).max() > 0.01


@pytest.mark.parametrize("case", [case for case in CASES if "_" not in case])
@pytest.mark.parametrize("has_steps", [True, False])
def test_a_key_that_is_left_out_has_its_releases_default(case, has_steps, tmp_path):
    folder = laid_out(case, tmp_path)
    for file in () if has_steps else folder.glob("policy_*"):
        file.unlink()
    usual = facts_of(case)["keys_at_their_default"]
    bare = edited_copy(folder, folder.with_name("bare"), "config.json", lambda config: list(map(config.pop, usual)))
    whole, trimmed = (open_origin(path, "policy") for path in (folder, bare))
    assert len(usual) > 20
    assert whole.model | {"tokenizer": ""} == trimmed.model | {"tokenizer": ""}  # which may lie in the folder
    assert (whole.robots, whole.missing) == (trimmed.robots, trimmed.missing)


@pytest.mark.parametrize("case", ["0.3.3/smolvla", "0.7.1/smolvla_lora"])
def test_a_fine_tune_and_an_export_start_as_the_folder_acts(case, tmp_path):
    folder = laid_out(case, tmp_path)
    given = (
        [f"model.adapter_base={shutil.move(tmp_path / 'outputs/smolvla', tmp_path / 'base')}/{LAST}"]
        if "lora" in case
        else []
    )
    with DatasetWriter(tmp_path / "data", 10, "arm") as writer:
        columns = {"observation.state": robot_rows("state", 8)[:20], "action": robot_rows("action", 7)[:20]}
        frames = {name: np.zeros((20, *size, 3), np.uint8) for name, size in facts_of(case)["cameras"].items()}
        writer.add_episode("go", columns, frames)
    flags = {
        "train_iters": 1,
        "global_batch_size": 1,
        "lr_base": 0.0,
        "min_lr": 0.0,
        "num_workers": 0,
        "visualdl": False,
    }
    config = load_config(
        None, *given, pretrained_checkpoint=folder, dataset_path=tmp_path / "data", output_dir=tmp_path / "run", **flags
    )
    assert error_of(train(config).folder, case) <= 1e-4
    assert error_of(export(folder, tmp_path / "export", "lerobot", settings=given), case) <= 1e-4


def test_the_first_smolvla_base_has_compiled_names_and_statistics_of_several_datasets(tmp_path):
    folder = laid_out("0.3.3/smolvla", tmp_path)
    tensors = {name: value.astype(np.float32) for name, value in read_tensors(folder).items()}
    compiled = {name.replace("model.", "model._orig_mod.", 1): value for name, value in tensors.items()}
    write_tensors(folder, compiled)
    assert error_of(folder, "0.3.3/smolvla") <= 1e-4
    several = {name.replace(".buffer_", ".so100-blue_buffer_"): value for name, value in compiled.items()}
    unset = {name: value + np.inf if ".buffer_" in name else value for name, value in compiled.items()}
    for without_own in (several, unset):
        write_tensors(folder, without_own)
        with pytest.raises(UserError, match=r"robot\.statistics"):
            load_policy(folder)
    features = {
        "observation.state": "normalize_inputs.buffer_observation_state",
        "action": "normalize_targets.buffer_action",
    }
    figures = {key: {n: tensors[f"{layer}.{n}"].tolist() for n in ("mean", "std")} for key, layer in features.items()}
    (tmp_path / "stats.json").write_text(json.dumps(figures))
    assert error_of(folder, "0.3.3/smolvla", f"robot.statistics={tmp_path / 'stats.json'}") <= 1e-4


def test_an_adapter_finds_its_base_or_asks_for_it(tmp_path, hub, caplog):
    case = "0.7.1/smolvla_lora"
    folder, base = (
        laid_out(case, tmp_path / "work"),
        tmp_path / "work/outputs/smolvla/checkpoints/last/pretrained_model",
    )
    edit(
        folder / "adapter_config.json", base_model_name_or_path=f"/other/machine/{base.relative_to(tmp_path / 'work')}"
    )
    assert error_of(folder, case) <= 1e-4
    assert f"assumed to be {base}" in caplog.text

    moved = shutil.move(base, tmp_path / "pretrained_model")  # any run's folder has this name
    with pytest.raises(UserError, match=r"LoRA adapter.*/other/machine.*model\.adapter_base"):
        load_policy(folder)
    assert error_of(folder, case, f"model.adapter_base={moved}") <= 1e-4
    with pytest.raises(UserError, match=r"Leave model\.adapter_base out"):
        load_policy(moved, settings=[f"model.adapter_base={moved}"])

    hub.add("someone/base", moved)
    edit(folder / "adapter_config.json", base_model_name_or_path="someone/base")
    assert error_of(folder, case) <= 1e-4


def test_an_adapter_fits_a_base_that_names_its_tensors_otherwise(tmp_path):
    """As lerobot/pi05_base does, which has openpi's names."""
    folder = laid_out("0.7.1/pi05_lora", tmp_path)
    base = tmp_path / "outputs/pi05/checkpoints/last/pretrained_model"
    write_tensors(base, {name.removeprefix("model."): value for name, value in read_tensors(base).items()})
    assert error_of(folder, "0.7.1/pi05_lora") <= 1e-4


@pytest.mark.parametrize(
    "change", [{"peft_type": "MISS"}, {"init_lora_weights": "pissa"}, {"alora_invocation_tokens": [3]}]
)
def test_an_adapter_of_another_kind_is_refused_by_name(change, tmp_path):
    folder = laid_out("0.7.1/smolvla_lora", tmp_path)
    edit(folder / "adapter_config.json", **change)
    with pytest.raises(UserError, match=rf"{next(iter(change))}.*merge_and_unload"):
        load_policy(folder)


def test_no_tensor_of_an_adapter_is_dropped(tmp_path):
    import safetensors.numpy

    file = laid_out("0.7.1/smolvla_lora", tmp_path) / "adapter_model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    faults = {
        "unknown: model.other.weight": {name.replace("state_proj", "other"): value for name, value in tensors.items()},
        "pair of factors": {name: value for name, value in tensors.items() if "state_proj.lora_B" not in name},
        "the adapter's": {
            n: value[:, :5].copy() if "state_proj.lora_A" in n else value for n, value in tensors.items()
        },
    }
    for message, faulty in faults.items():
        safetensors.numpy.save_file(faulty, file)
        with pytest.raises(UserError, match=message):
            load_policy(file.parent)

"""What people's folders have, and upstream's fresh ones do not: other machines' paths, other types, held-out data."""

import json
import logging
import re
import shutil

import numpy as np
import pytest

from paddle_embodied import UserError, load_config, load_policy, train
from paddle_embodied.api.origin import open_origin
from paddle_embodied.core.episode_records import EpisodeRecord
from paddle_embodied.core.hub import LocalFolder
from paddle_embodied.layouts.paths import find
from paddle_embodied.robots import ranges
from paddle_embodied.robots.statistics import Summary
from unittests.api.test_data_checks import dataset, following, largest_target, opened, warnings_in
from unittests.published_folders import PUBLISHED, edited_copy, step_named, write_tensors

SMOLVLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
SMOLVLA, XVLA = PUBLISHED / "smolvla" / "lerobot", PUBLISHED / "xvla" / "libero"
BACKBONE = str(PUBLISHED / "smolvla" / "backbone")


def edited(source, folder, **changes):
    return edited_copy(source, folder, "config.json", lambda config: config.update(changes))


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("/other/machine/models/SmolVLM2-500M-Video-Instruct/", SMOLVLM),
        ("../HuggingFaceTB_smolvlm2_500m_video_instruct", SMOLVLM),
        ("models/SmolVLM2-500M-Video-Instruct", SMOLVLM),
        ("D:\\models\\SmolVLM2-500M-Video-Instruct", SMOLVLM),
        (f"/other/hub/models--{SMOLVLM.replace('/', '--')}/snapshots/7b37", SMOLVLM),
        ("/other/hub/models--someone--own/snapshots/7b37/part", "someone/own/part@7b37"),
        (f"{SMOLVLM}@v2", f"{SMOLVLM}@v2"),
        ("models/own", "{root}/models/own"),
        ("/other/machine/work/models/own", "{root}/models/own"),
        ("/other/machine/export/inner", "{root}/outputs/run/inner"),
        ("someone/models", "someone/models"),
        ("/other/machine/checkpoints/last", "/other/machine/checkpoints/last"),
    ],
)
def test_a_name_from_another_machine_or_working_directory(name, found, tmp_path):
    for folder in ("models", "models/own", "outputs/run/inner", "outputs/checkpoints/last"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "config.json").touch()
    assert find(LocalFolder(tmp_path / "outputs/run"), name, "config.json", [SMOLVLM]) == found.format(root=tmp_path)


def test_a_backbone_that_is_not_here_is_known_by_its_name_or_size_or_asked_for(tmp_path, caplog):
    named = edited(SMOLVLA, tmp_path / "named", vlm_model_name="/other/SmolVLM2-256M-Video-Instruct")
    assert open_origin(named, "policy").model["language"]["width"] == 576
    assert "is assumed to be HuggingFaceTB/SmolVLM2-256M" in warnings_in(caplog)

    folder = edited(SMOLVLA, tmp_path / "own", vlm_model_name="/other/vlm")
    with pytest.raises(UserError, match=rf"/other/vlm.*Copy that model's config\.json .* into {folder}/tokenizer"):
        load_policy(folder)
    shutil.copy(f"{BACKBONE}/config.json", folder / "tokenizer")
    load_policy(folder)

    sized = edited(SMOLVLA, tmp_path / "sized", vlm_model_name="/other/vlm")
    write_tensors(sized, {"model.vlm_with_expert.vlm.model.text_model.embed_tokens.weight": np.zeros((49280, 576))})
    assert open_origin(sized, "policy").model["language"]["width"] == 576


@pytest.mark.parametrize(
    ("source", "name", "published"),
    [
        (PUBLISHED / "pi05" / "lerobot", "/other/paligemma-3b-pt-224", "google/paligemma-3b-pt-224"),
        (XVLA, "./bart-large", "facebook/bart-large"),
    ],
)
def test_a_tokenizer_of_another_machine(source, name, published, tmp_path):
    def naming(name, folder):
        def rename(pipeline):
            step_named(pipeline, "tokenizer_processor")["config"]["tokenizer_name"] = name

        shutil.rmtree(edited_copy(source, folder, "policy_preprocessor.json", rename) / "tokenizer")
        return folder

    assert open_origin(naming(name, tmp_path / "known"), "policy").tokenizer == published
    with pytest.raises(UserError, match=r"/other/words.*model\.tokenizer"):
        load_policy(naming("/other/words", tmp_path / "unknown"))
    load_policy(tmp_path / "unknown", settings=[f"model.tokenizer={source / 'tokenizer'}"])


@pytest.mark.parametrize(
    ("family", "key", "name"),
    [
        ("fastwam", "text_encoder_model_id", "Wan-AI/Wan2.2-TI2V-5B-Diffusers"),
        ("lingbot_va", "wan_pretrained_path", "robbyant/lingbot-va-base"),
    ],
)
def test_frozen_encoders_of_another_machine(family, key, name, tmp_path, hub):
    for repository in {name, "Wan-AI/Wan2.2-TI2V-5B-Diffusers"}:
        hub.add(repository, PUBLISHED / "wan_encoders")
    folder = edited(PUBLISHED / family / "lerobot", tmp_path / "policy", **{key: f"/other/{name.replace('.', '___')}"})
    assert open_origin(folder, "policy").model["text_weights"] == f"{name}/text_encoder"


@pytest.mark.parametrize(("key", "kind"), [("type", "vqbet"), ("model_type", "gr00t_n1_5")])
def test_a_type_that_we_lack_is_named(key, kind, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({key: kind}))
    write_tensors(tmp_path, {"weight": np.zeros(2)})
    config = load_config(
        "pi05_tiny", dataset_format="dummy", pretrained_checkpoint=tmp_path, output_dir=tmp_path / "run"
    )
    for use in (lambda: load_policy(tmp_path), lambda: train(config)):
        with pytest.raises(UserError, match=f"of the type '{kind}', which is none of these: .*smolvla") as refusal:
            use()
        assert not any(advice in str(refusal.value) for advice in ("download", "--pretrained-checkpoint"))


def test_absent_weights_are_not_looked_for_among_the_steps(tmp_path):
    (edited(SMOLVLA, tmp_path / "policy", vlm_model_name=BACKBONE) / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        load_policy(tmp_path / "policy")


def test_lerobot_holds_out_the_last_episodes_of_each_task():
    record = EpisodeRecord("set", excluded=(0,), held_share=0.3)
    assert record.trained(range(10), lambda episode: "ab"[episode >= 3]) == {1, 3, 4, 5, 6}


@pytest.mark.parametrize("root", ["{data}", "/other/machine/cups", "data/cups"])
@pytest.mark.parametrize("left_out", [{"exclude_episodes": [2]}, {"eval_split": 0.2}])
def test_episodes_that_lerobot_left_out_may_validate(root, left_out, tmp_path, caplog):
    folder, data = edited(SMOLVLA, tmp_path / "policy", vlm_model_name=BACKBONE), dataset(tmp_path / "cups")
    used = {"repo_id": "someone/else", "root": root.format(data=data), "episodes": None, **left_out}
    (folder / "train_config.json").write_text(json.dumps({"dataset": used}))
    assert opened("smolvla", data, "data.validation_ids=[2]", pretrained_checkpoint=folder).held_out
    assert "Your settings replace" not in warnings_in(caplog)
    with pytest.raises(UserError, match="names 1 of cups"):
        opened("smolvla", data, "data.validation_ids=[1]", pretrained_checkpoint=folder)


def test_a_fine_tune_of_xvlas_base_is_scaled_by_its_data(tmp_path):
    def as_in_the_base(pipeline):
        step_named(pipeline, "unnormalizer_processor")["config"]["norm_map"] = {"ACTION": "MEAN_STD"}

    base = edited_copy(XVLA, tmp_path / "base", "policy_postprocessor.json", as_in_the_base)
    degrees = dataset(tmp_path / "set", lambda episode: tuple(90 * rows for rows in following(episode)))
    assert largest_target(opened("xvla", degrees, "model.action_mode=auto", pretrained_checkpoint=base)).max() < 3
    assert load_policy(base).family.config.scaling == "identity"  # as LeRobot serves it


def test_a_folders_joints_pair_up_with_the_datas_by_name(tmp_path, caplog):
    names = [*(f"joint_{index}.pos" for index in range(6)), "Gripper.pos"]
    columns = lambda episode: (following(episode, 8)[0], following(episode, 7)[1])  # noqa: E731
    data, flags = (
        dataset(tmp_path / "set", columns, names={"action": names[::-1]}),
        {"pretrained_checkpoint": PUBLISHED / "pi05/lerobot"},
    )
    with pytest.raises(UserError, match="in another order") as refusal:
        opened("pi05", data, **flags)
    with caplog.at_level(logging.INFO):
        reordered = opened("pi05", data, str(refusal.value).partition("Set ")[2], **flags)
    assert reordered.family.robots["arm"].action_names == tuple(names)
    assert "'arm' is taken by its shape for the checkpoint's robot" in caplog.text


def test_kept_offsets_are_checked_where_a_folder_has_no_figures_by_step(tmp_path, caplog):
    data = dataset(tmp_path / "set", lambda episode: (following(episode, 8)[0], following(episode, 7)[1]))
    statistics = opened("pi05", data, pretrained_checkpoint=PUBLISHED / "pi05/lerobot").statistics["arm"]
    assert re.search(r"goes outside.*action dimensions", warnings_in(caplog))
    assert 0 < statistics["action"].scale("q99").spread[1] < 1  # it never moved there


def test_offsets_are_compared_with_nvidias_range_of_offsets_and_not_of_positions():
    offsets = np.linspace(-1, 1, 50)[:, None]
    kept = {"action": Summary.of(10 + offsets), "action_by_step": Summary.of(np.stack([offsets, 2 * offsets], axis=1))}
    assert not ranges.outside_columns({"action": Summary.of(1.5 * offsets)}, kept)
    assert ranges.outside_columns({"action": Summary.of(3 * offsets)}, kept)

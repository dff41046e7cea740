import json
import shutil
import subprocess
import sys

import numpy as np
import paddle
import pytest

from paddle_embodied import export, load_config, load_policy, train
from paddle_embodied.api.policies import build_lazily
from paddle_embodied.backbones.sizes import Qwen3Size, SiglipSize
from paddle_embodied.checkpoint.reading import Checkpoint
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Robot, Sample
from paddle_embodied.models.smolvla import SmolVla, SmolVlaConfig
from paddle_embodied.models.smolvla.layouts import published_name
from paddle_embodied.ops.arrays import to_tensors
from paddle_embodied.transforms.images import resize
from unittests.models.pi05_robots import acting, largest_error, record, write_dataset
from unittests.named_values import named_rng, normal, pixels
from unittests.parity import Reference, assert_close, exported_shapes, total_loss
from unittests.published_folders import PUBLISHED, edited_copy, read_tensors
from unittests.reference_scripts import needs_reference, run_reference

CAMERAS = {"observation.images.top": (48, 64), "observation.images.hand": (90, 70)}
ROBOT = Robot("arm", CAMERAS, 8, 7, 10.0)
SIZES = {
    "vision": SiglipSize(layers=1, width=12, heads=2, mlp=16, patch=8, image_size=64),
    "language": Qwen3Size(4, 12, 4, 2, 4, 32, rope_base=1e4, qk_norm=False, epsilon=1e-5),
    "pixel_shuffle": 2,
    "image_size": 32,
    "vocab_size": 320,
    "action_horizon": 6,
    "expert_width_multiplier": 1.0,
}
FOLDER, BACKBONE = PUBLISHED / "smolvla" / "lerobot", PUBLISHED / "vlm" / "smolvlm"
FLAGS = {"train_iters": 2, "global_batch_size": 2, "num_workers": 0, "visualdl": False, "lr_warmup_iters": 0}


@pytest.fixture(autouse=True)
def beside_the_backbone(monkeypatch):
    monkeypatch.chdir(PUBLISHED)  # the stored folder names it by a relative path


def reference_batch(family):
    tokens, actions = named_rng("tokens").integers(1, 200, (2, 12)), normal("action", 2, 6, 7)
    frames = {name: pixels(name, 2, *size, 3) for name, size in CAMERAS.items()}
    samples = [
        Sample(
            {name: resize(frames[name][i : i + 1], *family.resize(ROBOT, name)) for name in CAMERAS},
            state=normal("state", 2, 8)[i : i + 1],
            actions=np.pad(actions[i], ((0, 0), (0, 25))),
            action_valid=np.arange(6) < steps,
            embodiment="arm",
            extras={"tokens": tokens[i, :words]},
        )
        for i, (words, steps) in enumerate([(12, 6), (7, 4)])
    ]
    return to_tensors(family.batch(samples, normal("noise", 2, 6, 32), np.array([0.3, 0.85], np.float32)))


def test_loss_gradients_and_actions_match_lerobot(form):
    reference = Reference("smolvla")
    family = SmolVla(SmolVlaConfig(**SIZES, freeze_vision_encoder=False, train_expert_only=False), [ROBOT])
    policy, batch = family.build_policy(), reference_batch(family)
    mapping = family.weight_map(policy)
    assert exported_shapes(mapping) == reference.facts["shapes"]
    reference.load_into(policy, mapping.tensors)
    loss = total_loss(policy(batch), batch.counts)
    loss.backward()
    assert_close(loss, reference["loss"])
    reference.check_gradients(policy, mapping.tensors)
    with paddle.no_grad():
        assert_close(policy.predict(batch.observations)[0][..., :7], reference["actions"])


def test_the_published_size_has_the_published_tensors():
    family = SmolVla(load_config("smolvla").model, [ROBOT])
    shapes = exported_shapes(family.weight_map(build_lazily(family)))
    assert (len(shapes), sum(np.prod(shape) for shape in shapes.values())) == (500, 450_046_176)
    assert published_name(family.config) == "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


def test_a_frozen_backbone_keeps_activations_only_for_the_state_token():
    family = SmolVla(SmolVlaConfig(**SIZES), [ROBOT])
    policy, batch, tracked = family.build_policy(), reference_batch(family), set()

    def note(layer, inputs, output):
        if not output.stop_gradient:
            tracked.add(output.shape[0])

    for name, layer in policy.named_sublayers():
        if name.startswith(("visual", "language")) and name.endswith(("proj", "fc1", "connector")):
            layer.register_forward_post_hook(note)
    policy(batch)["action"].backward()
    assert tracked == {2} and policy.state_proj.weight.grad.abs().sum() > 0


def test_lerobots_folder_gives_its_actions():
    """To 1e-4 of the largest action, as in the other comparisons. We round resized pixels to 1/256 of a grey level."""
    largest = np.abs([case["actions"] for case in json.loads(FOLDER.with_suffix(".json").read_text())["cases"]]).max()
    assert largest_error(FOLDER.with_suffix(".json"), acting(load_policy(FOLDER))) < 1e-4 * largest


@pytest.mark.parametrize(
    ("key", "value"),
    [("add_image_special_tokens", True), ("num_expert_layers", 2), ("resize_imgs_with_padding", None), ("new", 1)],
)
def test_a_setting_that_cannot_be_honoured_is_named(key, value, tmp_path):
    folder = edited_copy(FOLDER, tmp_path / "edited", "config.json", lambda config: config.update({key: value}))
    with pytest.raises(UserError, match=key):
        load_policy(folder)


@pytest.fixture(scope="module")
def from_backbone(tmp_path_factory):
    """A run that starts from SmolVLM2, with its first layer and with relative actions. Returns it, and some states."""
    folder = tmp_path_factory.mktemp("from_backbone")
    states = write_dataset(folder / "data", CAMERAS, 8, 7, frames=30)
    settings = ["model.action_horizon=6", "model.language.layers=1", "model.relative_action_dims=[0,1,2,3,4,5,6]"]
    flags = {"dataset_path": folder / "data", "pretrained_checkpoint": BACKBONE, "output_dir": folder / "run"}
    return train(load_config("smolvla", *settings, **FLAGS, **flags)).folder, states


def test_it_starts_from_smolvlm2_and_leaves_that_frozen(from_backbone):
    trained, stored = Checkpoint(from_backbone[0] / "checkpoints" / "step_2"), read_tensors(BACKBONE)
    wanted = stored["model.text_model.layers.0.self_attn.k_proj.weight"].astype(np.float32).T
    np.testing.assert_array_equal(trained.read("language.0.self_attn.k_proj.weight"), wanted)
    assert not any(name.startswith("language.1") for name in trained.shapes)


@pytest.fixture(scope="module")
def exported(from_backbone):
    run, states = from_backbone
    folder = export(run, run.with_name("export"), "lerobot")
    record(folder.with_suffix(".json"), CAMERAS, states, acting(load_policy(run)), (6, 32))
    return folder


def test_an_export_is_read_back_after_it_has_moved(exported, tmp_path):
    moved = edited_copy(exported, tmp_path / "moved", "config.json", lambda config: config.update(vlm_model_name="/x"))
    assert json.loads((exported / "config.json").read_text())["vlm_model_name"] == str(exported / "tokenizer")
    assert largest_error(exported.with_suffix(".json"), acting(load_policy(moved))) < 1e-4


def handed_over(folder, place):
    shutil.copytree(folder, place)
    subprocess.run([sys.executable, "-I", place / "after_moving.py"], check=True)
    return place


def test_an_export_corrects_its_own_paths_each_time_that_it_moves(exported, tmp_path):
    second = handed_over(handed_over(exported, tmp_path / 'it\'s "here"'), tmp_path / "别处")
    assert json.loads((second / "config.json").read_text("utf-8"))["vlm_model_name"] == str(second / "tokenizer")


@needs_reference
def test_lerobot_gives_an_exports_actions_also_after_it_is_handed_over(exported, tmp_path):
    moved = handed_over(exported, tmp_path / "别处's copy")
    shutil.copy(exported.with_suffix(".json"), moved.with_suffix(".json"))
    run_reference("smolvla.py", exported, moved)

"""The folders in unittests/published/pi0 were written by LeRobot 0.7.1, 0.4.4 and 0.3.3, and openpi themselves."""

import json
import operator
import shutil

import numpy as np
import paddle
import pytest

from paddle_embodied import UserError, api, load_config, load_policy
from paddle_embodied.core.chunking import Steering
from paddle_embodied.data.writer import DatasetWriter
from paddle_embodied.models.pi0 import Pi0, Pi0Config
from paddle_embodied.ops.arrays import to_tensors
from unittests.models.chunking_cases import DELAY, OVERLAP
from unittests.models.pi05_robots import acting, largest_error, record, robot_rows, write_dataset
from unittests.models.test_pi05 import ROBOT, SIZES, reference_batch
from unittests.models.test_pi05_layouts import TOKENIZER, fine_tune, shapes
from unittests.named_values import normal, pixels
from unittests.paligemma_tokenizer import write_tokenizer
from unittests.parity import Reference, assert_close, exported_shapes, total_loss
from unittests.published_folders import PUBLISHED, edited_copy

STORED = PUBLISHED / "pi0"
TINY = SIZES | {"max_state_dim": 12}
FOLDERS = {  # the recording -> its folder, and the settings that it is opened with
    "lerobot": ("lerobot", []),
    "lerobot_0_3": ("lerobot_0_3", [TOKENIZER]),
    "lerobot_0_4": ("lerobot_0_4", [TOKENIZER]),
    **{
        f"openpi_{name}": ("openpi", [TOKENIZER, f"robot.embodiment={name}"])
        for name in ("pi0_libero", "pi0_droid", "pi0_aloha")
    },
}


def error_of(policy, recording):
    return largest_error(STORED / f"{recording}.json", acting(policy))


@pytest.fixture(scope="module")
def reference():
    return Reference("pi0")


def loaded(reference, **settings):
    family = Pi0(Pi0Config(**TINY, **settings), [ROBOT])
    policy = family.build_policy()
    reference.load_into(policy, family.weight_map(policy).tensors)
    return family, policy


def test_loss_gradients_and_actions_match_lerobot(reference, form):
    family, policy = loaded(reference)
    batch = to_tensors(reference_batch(family))
    loss = total_loss(policy(batch), batch.counts)
    loss.backward()
    assert_close(loss, reference["loss"])
    reference.check_gradients(policy, family.weight_map(policy).tensors)
    with paddle.no_grad():
        assert_close(policy.predict(batch.observations)[0][..., :7], reference["actions"])


def test_a_chunk_is_continued_as_in_lerobot(reference):
    family, policy = loaded(reference)
    previous = np.pad(normal("previous", 2, OVERLAP, 7), ((0, 0), (0, 10 - OVERLAP), (0, 25)))
    steering = Steering.joined([family.config.rtc.steering(chunk, OVERLAP, DELAY, 10) for chunk in previous])
    with paddle.no_grad():
        actions, _ = policy.predict(to_tensors(reference_batch(family)).observations, None, steering)
    assert_close(actions[..., :7], reference["continued"])


@pytest.mark.parametrize(("sizes", "key"), [(TINY, "shapes"), ({}, "published")])
def test_every_name_and_shape_maps(reference, sizes, key):
    family = Pi0(Pi0Config(**sizes), [ROBOT])
    with paddle.LazyGuard():
        policy = family.build_policy()
    assert exported_shapes(family.weight_map(policy)) == reference.facts[key]


@pytest.mark.parametrize("recording", FOLDERS)
def test_an_upstream_folder_gives_its_own_loaders_actions(recording):
    name, settings = FOLDERS[recording]
    assert error_of(load_policy(STORED / name, settings=settings), recording) <= 1e-4


@pytest.mark.parametrize(("recording", "layout"), [("lerobot", "lerobot"), ("openpi_pi0_aloha", "openpi")])
def test_an_export_has_the_tensors_and_the_actions_of_the_upstreams_folder(recording, layout, tmp_path):
    name, settings = FOLDERS[recording]
    ours = api.export(STORED / name, tmp_path / "out", layout, settings=settings)
    assert error_of(load_policy(ours), recording) <= 1e-4
    assert shapes(ours) == shapes(STORED / name)
    if layout == "lerobot":
        our_config, their_config = (
            json.loads((folder / "config.json").read_text()) for folder in (ours, STORED / name)
        )
        assert our_config.keys() <= their_config.keys()


@pytest.mark.parametrize("layout", ["lerobot", "openpi"])
def test_an_export_of_our_own_run_reads_back_with_nothing_asked(layout, tmp_path, caplog):
    """The data has a flat and a rarely moving dimension, and neither project has the run's scaling by default."""
    states = write_dataset(tmp_path / "data", {"front": (48, 64)}, 7, 7, frames=12)
    settings = [f"model.tokenizer={write_tokenizer(tmp_path / 'tokenizer', 2048)}", "model.vision.image_size=224"]
    run = fine_tune(tmp_path / "run", None, tmp_path / "data", *settings, "model.scaling=q99", model="pi0_tiny")
    record(tmp_path / "actions.json", {"front": (48, 64)}, states + 0.3, acting(load_policy(run)), (10, 7))
    out = api.export(run, tmp_path / "out", layout)
    assert ("will be prompted in openpi's way" in caplog.text) == (layout == "openpi")
    assert largest_error(tmp_path / "actions.json", acting(load_policy(out))) <= 1e-4


def test_a_fine_tune_starts_where_the_folder_ended_and_needs_no_model_name(tmp_path):
    cameras = {"observation.images.top": (48, 64), "observation.images.hand": (90, 70)}
    states, actions = np.tile(robot_rows("state", 8)[2], (12, 1)), robot_rows("action", 7)[2:14]
    actions[:, :6] += states[:, :6]  # the folder's statistics are those of offsets
    with DatasetWriter(tmp_path / "data", 10, "arm") as writer:
        videos = {name: pixels(name, 12, *size, 3) for name, size in cameras.items()}
        writer.add_episode("go", {"observation.state": states, "action": actions}, videos)
    run = fine_tune(tmp_path / "run", STORED / "lerobot", tmp_path / "data", model=None)
    assert error_of(load_policy(run), "lerobot") <= 1e-4


def test_the_two_networks_are_not_taken_for_each_other(tmp_path):
    with pytest.raises(UserError, match="is a pi05 model, not pi0"):
        fine_tune(tmp_path / "run", PUBLISHED / "pi05" / "lerobot", None, model="pi0", dataset_format="dummy")
    for config, network in (("pi05_libero", r"π0\.5"), ("pi0_fast_droid", "π0-FAST")):
        with pytest.raises(UserError, match=f"config of a {network}, and these weights are a π0's.*pi0_libero"):
            load_policy(STORED / "openpi", settings=[f"robot.embodiment={config}"])
    folder = edited_copy(STORED / "lerobot", tmp_path / "copy", "config.json", lambda config: None)
    for name in ("pi0_fast", "pi0fast"):
        with pytest.raises(UserError, match="π0-FAST is not supported"):
            load_config(name)
        with pytest.raises(UserError, match=f"of the type '{name}'"):
            load_policy(edited_copy(folder, tmp_path / name, "config.json", operator.methodcaller("update", type=name)))
    shutil.copy(PUBLISHED / "pi05" / "lerobot" / "model.safetensors", folder)
    with pytest.raises(UserError, match=r"said to hold a π0, but has the tensors of a π0\.5"):
        load_policy(folder)


@pytest.mark.parametrize("has_state", [False, True])
def test_it_learns_to_continue_given_actions_with_several_noise_draws(has_state, tmp_path):
    states = {"observation.state": normal("states", 12, 8)} if has_state else {}
    with DatasetWriter(tmp_path / "data", 10, "arm") as writer:
        writer.add_episode("go", states | {"action": normal("moves", 12, 7)}, {"front": pixels("front", 12, 32, 48, 3)})
    settings = ["model.rtc.max_delay=3", "model.noise_draws=2"]
    run = fine_tune(tmp_path / "run", None, tmp_path / "data", *settings, model="pi0_tiny", global_batch_size=2)
    seen = {"images": {"front": pixels("front", 32, 48, 3)}, "prompt": "go"} | ({"state": np.ones(8)} if states else {})
    rest = normal("rest", 6, 7)
    actions = load_policy(run).infer(seen | {"previous_actions": rest, "delay": 2})["actions"]
    np.testing.assert_allclose(actions[:2], rest[:2], atol=1e-5)

"""Short runs on a small dataset, for the tests of FastWAM's and LingBot-VA's folders."""

import json

import pytest

from paddle_embodied import load_config, train
from paddle_embodied.data.writer import DatasetWriter
from unittests.models.wan_folder_cases import ENCODERS, FRAME_SIZE, HUB, recorded
from unittests.named_values import pixels
from unittests.published_folders import read_tensors


@pytest.fixture
def encoders_hub(hub):
    """A hub that has the stored encoders under their published names."""
    for name, folder in HUB.items():
        hub.add(name, folder)
    return hub


def local_encoders():
    """Settings that name the stored encoders and tokenizer."""
    parts = {"vae_weights": "vae", "text_weights": "text_encoder", "tokenizer": "tokenizer"}
    return [f"model.{key}={ENCODERS / name}" for key, name in parts.items()]


def write_dataset(path, cameras, state_dim=8, action_dim=7, still=None):
    """Its values are the first of those that the stored folders' statistics come from. With `still` as the action's
    dimension 1, dimensions 1 and 2 never move, so that those statistics can be kept."""
    states, actions = recorded("state", state_dim), recorded("action", action_dim)
    if still is not None:
        states[:, 2], actions[:, 1:3] = 0, (still, 0)
    with DatasetWriter(path, 10, "arm") as writer:
        for steps in (slice(0, 20), slice(20, 40)):
            frames = {camera: pixels(camera, 20, *FRAME_SIZE, 3) for camera in cameras}
            writer.add_episode("push the block", {"observation.state": states[steps], "action": actions[steps]}, frames)
    return path


def trained(folder, dataset, name, *settings, **flags):
    short = {"train_iters": 1, "per_device_batch_size": 1, "num_workers": 0, "lr_warmup_iters": 0, "dtype": "float32"}
    short |= {"gradient_accumulation_steps": 1, "loss_spike_threshold": 1e6, "visualdl": False}
    return train(load_config(name, *settings, dataset_path=dataset, output_dir=folder, **short | flags)).folder


def continued(folder, dataset, name, start, *settings):
    """A run at learning rate 0."""
    return trained(folder, dataset, name, *settings, pretrained_checkpoint=start, lr_base=0, min_lr=0)


def assert_same_form(ours, theirs):
    """A LeRobot folder of ours has only settings that LeRobot writes, and its steps and tensors."""

    def read(folder, name):
        return json.loads((folder / f"{name}.json").read_text())

    def steps(folder):
        return [[step["registry_name"] for step in read(folder, name)["steps"]] for name in pipelines]

    pipelines = ("policy_preprocessor", "policy_postprocessor")
    assert set(read(ours, "config")) <= set(read(theirs, "config"))
    assert steps(ours) == steps(theirs)
    assert tensor_shapes(ours) == tensor_shapes(theirs)


def tensor_shapes(folder):
    return {name: array.shape for name, array in read_tensors(folder).items()}

"""Stores how a release described each family's robots, with the actions that it gave. The weights follow from names.

python unittests/formats/store_robots.py unittests/formats/v3/robots    # with that release on PYTHONPATH
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import safetensors.numpy

from paddle_embodied import export, load_config, load_policy, train
from paddle_embodied.api.configs import family_class
from paddle_embodied.data.writer import DatasetWriter
from unittests.named_values import normal, pixels
from unittests.published_folders import PUBLISHED

RUNS = {  # each on the robots zebra, gr1 and libero
    "groot_n1_7_tiny": ["model.head.slots=32", "model.embodiments.zebra.horizon=3", "data.relative_actions=true"],
    "xvla_tiny": ["model.domains.zebra=5", "model.first_free_domain=1", "model.relative_action_dims=[1]"],
    "cosmos3_tiny": ["model.domain_ids.gr1=0", "model.flipped_dims=[2]", "model.view_description=Front."],
    "dreamzero_tiny": ["model.mosaics.gr1=gr1", "model.relative_action_dims=[0,1]"],
    "lingbot_va_tiny": ["model.image_sizes.gr1=[32,64]", "model.action_channels=[2,0,5]", "model.mirror_images=true"],
}
FOLDERS = {"pi05_from_lerobot": "pi05/lerobot", "groot_from_nvidia": "groot_n1_7/groot"}


def actions_of(described, scratch):
    """By robot, from a copy of the folder that has been given weights."""
    folder = Path(shutil.copytree(described, scratch / "whole"))
    shapes = json.loads((folder / "shapes.json").read_text())
    tensors = {name: 0.1 * normal(name, *shape) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    policy, actions = load_policy(folder), {}
    for name, robot in policy.metadata["robots"].items():
        images = {camera: pixels(camera, *size, 3) for camera, size in robot["cameras"].items()}
        observation = {"images": images, "state": normal(name, robot["state_dim"]), "prompt": "go", "embodiment": name}
        actions[name] = policy.session().infer(observation)["actions"][:3].tolist()
    return actions


def run_on_three_robots(name, settings, scratch):
    with DatasetWriter(scratch / "data", 10, "arm") as writer:
        state = normal("state", 40, 3).cumsum(0)
        columns = {"observation.state": state, "action": state + 0.1 * normal("action", 40, 3)}
        writer.add_episode("go", columns, {"top": pixels("top", 40, 32, 32, 3)})
    mixture = [{"path": str(scratch / "data"), "embodiment": robot} for robot in ("zebra", "gr1", "libero")]
    flags = {"train_iters": 1, "global_batch_size": 1, "visualdl": False, "output_dir": scratch / "run"}
    config = load_config(name, f"data.mixture={json.dumps(mixture)}", *settings, **flags)
    # The first release let a Cosmos3 robot count on into a domain that another had been given.
    with patch.object(family_class(config.model.model_type), "check_new_run", lambda self: None):
        return train(config).folder


def store(source, folder, scratch):
    export(source, folder)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shutil.rmtree(folder / "encoders", ignore_errors=True)
    (folder / "shapes.json").write_text(json.dumps({name: array.shape for name, array in tensors.items()}))
    (folder / "actions.json").write_text(json.dumps(actions_of(folder, scratch)))
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_text()))
        file.write_text(text.replace(str(scratch), "/data").replace(str(PUBLISHED), "/published") + "\n")


if __name__ == "__main__":
    for name in (*RUNS, *FOLDERS):
        with tempfile.TemporaryDirectory() as temporary:
            scratch = Path(temporary)
            source = PUBLISHED / FOLDERS[name] if name in FOLDERS else run_on_three_robots(name, RUNS[name], scratch)
            store(source, Path(sys.argv[1]).resolve() / name, scratch)

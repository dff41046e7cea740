"""LeRobot's tiny π0.5 folder with memory switched on, and an episode for it. Both environments import this."""

import json
import shutil
from pathlib import Path

from unittests.models.pi05_robots import robot_rows
from unittests.named_values import normal, pixels

SOURCE = Path(__file__).parents[1] / "published" / "pi05" / "lerobot"
CAMERAS = {"observation.images.top": (42, 56), "observation.images.hand": (56, 56)}
STEPS = 6  # the memory is empty at first, and full from step 4 on
CASES = {
    "images": {"use_visual_memory": True, "memory_temporal_attention_every": 1},
    "states": {"use_proprioceptive_memory": True},
    "both": {"use_visual_memory": True, "use_proprioceptive_memory": True, "memory_temporal_attention_every": 2},
}


def write_folder(case, destination, add_tensors):
    """`add_tensors(file, arrays)` puts more into a file of weights."""
    folder = Path(shutil.copytree(SOURCE, destination))
    config = json.loads((folder / "config.json").read_text()) | CASES[case] | {"memory_frames": 3, "memory_stride": 2}
    if config["use_proprioceptive_memory"]:
        config["use_relative_actions"] = False
        for file in folder.glob("policy_*processor.json"):
            file.write_text(file.read_text().replace('"enabled": true', '"enabled": false'))
        shapes = {"weight": (24, config["max_state_dim"]), "bias": (24,)}  # the language model is 24 wide
        added = {f"model.proprio_history_proj.{name}": normal(name, *shape) for name, shape in shapes.items()}
        add_tensors(folder / "model.safetensors", added)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def episode():
    """Each step's frames, state, prompt and noise."""
    for step, state in enumerate(robot_rows("state", 8)[:STEPS]):
        frames = {camera: pixels(f"{camera} {step}", *size, 3) for camera, size in CAMERAS.items()}
        yield frames, state, "pick up the cup", normal(f"noise {step}", 6, 32)

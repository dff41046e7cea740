"""The robots, raw samples, tokenizer and checkpoint files that the GR00T tests and their reference script share."""

import json
import string

import numpy as np

from unittests.named_values import normal, pixels

HORIZON, STATE_WIDTH, ACTION_WIDTH, VOCABULARY, EDGE = 6, 9, 8, 128, 24
MARKERS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
MARKERS += ["<|endoftext|>", "<IMG_CONTEXT>", "<img>", "</img>"]
ROBOTS = {
    "libero_sim": {
        "slot": 2,
        "cameras": {"observation.images.image": (24, 24), "observation.images.wrist_image": (24, 24)},
        "state": {"x": (0, 3), "gripper": (3, 5)},
        "action": {"x": (0, 3), "gripper": (3, 4)},
        "relative": [],
        "horizon": 6,
    },
    "new_embodiment": {
        "slot": 0,
        "cameras": {"observation.images.front": (37, 61)},
        "state": {"gripper": (0, 1), "arm": (1, 6)},
        "action": {"arm": (0, 5), "gripper": (5, 6)},
        "relative": ["arm"],
        "horizon": 4,
    },
}
# The robot, the instruction, the steps left in the episode, and the flow's time.
CASES = [
    ("libero_sim", "Put the BOWL on_the plate, please!", 4, 0.31),
    ("new_embodiment", "Stack it.", 4, 0.8765),
    ("libero_sim", "", 6, 0.0421),
]


def width(robot, kind):
    return max(end for _, end in ROBOTS[robot][kind].values())


def raw_sample(index):
    robot, instruction, steps_left, _ = CASES[index]
    cameras, horizon = ROBOTS[robot]["cameras"], ROBOTS[robot]["horizon"]
    return {
        "images": {name: pixels(f"{name}{index}", 1, *size, 3) for name, size in cameras.items()},
        "state": normal(f"state{index}", 1, width(robot, "state")),
        "actions": normal(f"actions{index}", horizon, width(robot, "action")),
        "instruction": instruction,
        "embodiment": robot,
        "action_valid": np.arange(horizon) < steps_left,
    }


def noise(index):
    return normal(f"noise{index}", HORIZON, ACTION_WIDTH)


def write_tokenizer(folder):
    """Letters, with merges that cross the places where a prompt could wrongly be cut."""
    import tokenizers

    merges = [("t", "h"), ("th", "e"), ("t", "<"), ("e", "<"), ("\n", "p"), ("\n", "s")]
    pieces = [*MARKERS, *string.printable, *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def _figures(name, *shape):
    centre, spread = 0.3 * normal(f"centre {name}", *shape), 0.5 + np.abs(normal(f"spread {name}", *shape))
    figures = {"mean": centre, "std": spread / 2, "min": centre - 2 * spread, "max": centre + 1.5 * spread}
    figures |= {"q01": centre - spread, "q99": centre + spread}
    if name == "libero_sim state gripper":  # one joint that hardly ever moves
        figures["q01"][0] = figures["q99"][0]
    return {key: values.tolist() for key, values in figures.items()}


def write_checkpoint_files(folder, use_percentiles):
    """What NVIDIA ships beside the weights."""
    statistics, modalities = {}, {}
    for tag, robot in ROBOTS.items():
        sizes = {kind: {name: b - a for name, (a, b) in robot[kind].items()} for kind in ("state", "action")}
        statistics[tag] = {
            kind: {name: _figures(f"{tag} {kind} {name}", size) for name, size in groups.items()}
            for kind, groups in sizes.items()
        }
        statistics[tag]["relative_action"] = {
            name: _figures(f"{tag} relative {name}", robot["horizon"], sizes["action"][name])
            for name in robot["relative"]
        }
        forms = [
            {"rep": "RELATIVE" if name in robot["relative"] else "ABSOLUTE", "type": "NON_EEF", "format": "DEFAULT"}
            for name in robot["action"]
        ]
        modalities[tag] = {
            "video": {"modality_keys": [name.rpartition(".")[2] for name in robot["cameras"]], "delta_indices": [0]},
            "state": {"modality_keys": list(robot["state"]), "delta_indices": [0]},
            "action": {
                "modality_keys": list(robot["action"]),
                "delta_indices": list(range(robot["horizon"])),
                "action_configs": forms,
            },
        }
    options = {
        "modality_configs": modalities,
        "use_percentiles": use_percentiles,
        "use_relative_action": True,
        "max_action_horizon": HORIZON,
        "use_albumentations": True,
        "image_target_size": [EDGE, EDGE],
        "shortest_image_edge": EDGE,
        "crop_fraction": 0.95,
    }
    files = {
        "config": {"model_type": "Gr00tN1d7"},
        "statistics": statistics,
        "processor_config": {"processor_kwargs": options},
        "embodiment_id": {tag: robot["slot"] for tag, robot in ROBOTS.items()},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))

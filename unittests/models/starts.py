"""A policy in each layout of each family, for tests that hold for all of them."""

import shutil

import pytest

from unittests.models import groot_folders, visuomotor_folders, wan_folder_cases
from unittests.models.wan_runs import local_encoders
from unittests.published_folders import PUBLISHED

PALIGEMMA = f"model.tokenizer={PUBLISHED / 'pi05' / 'lerobot' / 'tokenizer'}"
# Folder -> its family, the settings that it needs, and the folder that has its weights.
FOLDERS = {
    "pi05/lerobot": ("pi05", [], None),
    "pi05/openpi": ("pi05", [PALIGEMMA], None),
    "pi0/lerobot": ("pi0", [], None),
    "pi0/openpi": ("pi0", [PALIGEMMA], None),
    "smolvla/lerobot": ("smolvla", [], None),
    "groot_n1_6/groot": ("groot_n1_6", groot_folders.N16_SETTINGS, None),
    "groot_n1_7/groot": ("groot_n1_7", [], None),
    "groot_n1_7/lerobot_relative": ("groot_n1_7", [], "groot_n1_7/lerobot"),
    "xvla/finetuned": ("xvla", [], None),
    "xvla/authors": ("xvla", [], None),
    "cosmos3/lerobot": ("cosmos3", [], None),
    "cosmos3/lerobot_droid": (
        "cosmos3",
        [f"model.tokenizer={PUBLISHED / 'cosmos3/lerobot/tokenizer'}"],
        "cosmos3/lerobot",
    ),
    "cosmos3/diffusers": ("cosmos3", [], None),
    "fastwam/lerobot_relative": ("fastwam", [], "fastwam/lerobot"),
    "fastwam/authors/libero_uncond_2cam224.pt": ("fastwam", ["model.video.head_size=12", *local_encoders()], None),
    "lingbot_va/lerobot": ("lingbot_va", [], None),
    "lingbot_va/authors": ("lingbot_va", local_encoders(), None),
    "dreamzero/droid": ("dreamzero", [f"model.tokenizer={PUBLISHED / 'dreamzero/umt5-xxl'}"], None),
    "act/cameras": ("act", [], None),
    "diffusion/shared": ("diffusion", [], None),
    "vlm/smolvlm": ("vlm", [], None),
    "vlm/qwen3_vl": ("vlm", [], None),
}


@pytest.fixture
def published(hub, tmp_path):
    """Gives the whole folder of a name in `FOLDERS`. The hub has all that those refer to."""
    for name, folder in wan_folder_cases.HUB.items():
        hub.add(name, folder)
    hub.add("nvidia/GR00T-N1.7-3B", groot_folders.N17 / "groot")
    hub.add("nvidia/Cosmos-Reason2-2B", groot_folders.BACKBONE)
    hub.add("smolvla/backbone", PUBLISHED / "smolvla" / "backbone")

    def whole(name):
        if name.startswith("groot_n1_7/lerobot"):
            return groot_folders.lerobot_folder(name.partition("/")[2], tmp_path / "published")
        if name.startswith(("act/", "diffusion/")):
            return visuomotor_folders.whole_folder(name, tmp_path / "published")
        if FOLDERS[name][2] is None:
            return PUBLISHED / name
        folder = shutil.copytree(PUBLISHED / name, tmp_path / "published")
        shutil.copy(PUBLISHED / FOLDERS[name][2] / "model.safetensors", folder)
        return folder

    return whole

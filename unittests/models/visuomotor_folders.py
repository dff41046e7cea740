"""The stored folders of ACT and Diffusion Policy, with their weights."""

import shutil

from unittests.models.visuomotor_cases import weight_named
from unittests.parity import Reference
from unittests.published_folders import PUBLISHED, write_tensors


def reference_of(name):
    return Reference(name.replace("/", "_"))


def tensors_of(name):
    reference = reference_of(name)
    return {
        key: reference[f"kept/{key}"] if f"kept/{key}" in reference.arrays else weight_named(key, shape)
        for key, shape in reference.facts["shapes"].items()
    }


def whole_folder(name, destination):
    folder = shutil.copytree(PUBLISHED / name, destination)
    write_tensors(folder, tensors_of(name))
    return folder

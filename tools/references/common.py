"""Shared by the scripts that store reference outputs. They run in the environment of `setup_env.sh`."""

import json
import os
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

import numpy as np  # noqa: E402
import torch  # noqa: E402

from unittests.named_values import random_weight  # noqa: E402


@torch.no_grad()
def randomise(module: torch.nn.Module) -> dict[str, list]:
    """Overwrites every parameter from its name. Returns name -> [shape, centre], from which a test rebuilds them."""
    recipe = {}
    for name, parameter in module.named_parameters():
        centre = float(parameter.squeeze().ndim <= 1 and parameter.mean() > 0.6)  # norm gains stay near 1
        parameter.copy_(torch.from_numpy(random_weight(name, tuple(parameter.shape), centre)))
        recipe[name] = [list(parameter.shape), centre]
    return recipe


def gradients(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {f"grad/{name}": item.grad for name, item in module.named_parameters() if item.grad is not None}


def shapes(module: torch.nn.Module) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in module.state_dict().items()}


def store(name: str, arrays: dict, **facts: object) -> None:
    """Writes unittests/references/NAME.npz: the arrays, and the facts as JSON."""

    values = {key: item.detach().numpy() if torch.is_tensor(item) else np.asarray(item) for key, item in arrays.items()}
    path = ROOT / "unittests" / "references" / f"{name}.npz"
    np.savez_compressed(path, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **values)
    print(f"{path}: {path.stat().st_size / 1e3:.0f} kB")


def lerobot_features(
    cameras: list[str], size: tuple[int, int], state_dim: int, action_dim: int, environment_dim: int = 0
) -> dict:
    from lerobot.configs.types import FeatureType, PolicyFeature

    inputs = {camera: PolicyFeature(FeatureType.VISUAL, (3, *size)) for camera in cameras}
    inputs["observation.state"] = PolicyFeature(FeatureType.STATE, (state_dim,))
    if environment_dim:
        inputs["observation.environment_state"] = PolicyFeature(FeatureType.ENV, (environment_dim,))
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (action_dim,))}
    return {"input_features": inputs, "output_features": outputs, "device": "cpu"}

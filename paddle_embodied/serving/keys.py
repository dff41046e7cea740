"""Maps the observation keys of openpi's clients, or a user's own, to ours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core.config_files import parse_yaml
from paddle_embodied.core.errors import UserError, brief, require, unknown
from paddle_embodied.core.files import read_text
from paddle_embodied.core.settings import build

# Images, with the main view first, and the parts of the state. `a.b` looks for `b` inside `a`.
PRESETS = {
    "libero": (("observation/image", "observation/wrist_image"), ("observation/state",)),
    "droid": (
        ("observation/exterior_image_1_left", "observation/wrist_image_left"),
        ("observation/joint_position", "observation/gripper_position"),
    ),
    "aloha": (("images.cam_high", "images.cam_left_wrist", "images.cam_low", "images.cam_right_wrist"), ("state",)),
}


def pair_cameras(cameras: Sequence[str], views: Sequence[str], mend: str) -> dict[str, str]:
    """Each of a policy's cameras with a view: by whole or last name if that pairs them all, else in order."""

    def last(name: str) -> str:
        return name.replace("/", ".").rpartition(".")[2]

    if set(cameras) <= set(views):
        return {camera: camera for camera in cameras}
    by_name, wanted = {last(view): view for view in views}, set(map(last, cameras))
    if (len(by_name), len(wanted)) == (len(views), len(cameras)) and wanted <= set(by_name):
        return {camera: by_name[last(camera)] for camera in cameras}
    require(
        len(cameras) <= len(views),
        f"The policy needs the cameras {brief(cameras)}; there are only {brief(views)}. {mend}",
    )
    return dict(zip(cameras, views, strict=False))


@dataclass(frozen=True)
class KeyMap:
    images: dict[str, str]  # the policy's camera -> the client's key
    state: tuple[str, ...] = ("state",)  # joined in this order
    prompt: str = "prompt"

    def __call__(self, message: Mapping[str, Any]) -> dict[str, Any]:
        images = {camera: _channels_last(_find(message, key)) for camera, key in self.images.items()}
        try:
            parts = [np.asarray(_find(message, key), np.float32).ravel() for key in self.state]
        except (TypeError, ValueError, OverflowError):
            raise UserError(f"{brief(self.state)} must hold numbers.") from None
        return {
            "images": images,
            "state": np.concatenate(parts) if parts else None,
            "prompt": message.get(self.prompt),
            "embodiment": message.get("embodiment"),
        }


def _find(message: Any, key: str) -> Any:
    if key in message:
        return message[key]
    outer, _, inner = key.partition(".")
    require(inner and isinstance(message.get(outer), Mapping), f"The observation has no '{key}'.")
    return _find(message[outer], inner)


def _channels_last(image: Any) -> Any:
    is_planar = isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[0] == 3 and image.shape[2] != 3
    return image.transpose(1, 2, 0) if is_planar else image


def load_key_map(name: str, cameras: Sequence[str]) -> KeyMap:
    """A preset, or a YAML file with `images`, `state` and `prompt`."""
    if name in PRESETS:
        views, state = PRESETS[name]
        return KeyMap(pair_cameras(cameras, views, "Give --keys a YAML file."), state)
    if not Path(name).is_file():
        raise unknown("preset or file for --keys", name, PRESETS)
    keys = build(KeyMap, parse_yaml(read_text(Path(name)), name), "keys")
    require(set(keys.images) == set(cameras), f"`images` in {name} must map the policy's cameras: {brief(cameras)}.")
    return keys

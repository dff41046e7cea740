"""Which release of LeRobot wrote a folder. No file says so, but each release writes every key that it has."""

from collections.abc import Mapping
from typing import NamedTuple

from paddle_embodied.core.hub import Folder

Version = tuple[int, int, int]

# The release that added each key.
_POLICY_KEYS = {"pretrained_path": (0, 4, 0), "use_peft": (0, 4, 3), "pretrained_revision": (0, 6, 0)}
_TRAINING_KEYS = {"rename_map": (0, 4, 0), "peft": (0, 4, 3), "cudnn_deterministic": (0, 5, 0), "eval_steps": (0, 6, 0)}
_IN_EVERY_RELEASE = {"config.json": "use_amp", "train_config.json": "save_freq"}


class Releases(NamedTuple):
    """Those that may have trained a policy: from `first`, and before `end`."""

    first: Version = (0, 0, 0)
    end: Version = (99, 0, 0)

    def are_before(self, version: Version) -> bool:
        return self.end <= version

    def may_be_before(self, version: Version) -> bool:
        return self.first < version and self.end != Releases().end


def releases_of(folder: Folder, own_keys: Mapping[str, Version]) -> Releases:
    """`own_keys` are those that a release added to this policy's config. Training counts over a later saving."""
    for file, added in (("train_config.json", _TRAINING_KEYS), ("config.json", {**_POLICY_KEYS, **own_keys})):
        stored = folder.read_json(file) if folder.has(file) else None
        if isinstance(stored, dict) and _IN_EVERY_RELEASE[file] in stored:  # else LeRobot did not write it
            first = max((version for key, version in added.items() if key in stored), default=Releases().first)
            return Releases(first, min((later for later in added.values() if later > first), default=Releases().end))
    return Releases()

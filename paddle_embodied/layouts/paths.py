"""Finds what a policy's files name. They hold names as typed, on another machine or in another working directory."""

import logging
import os
import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from paddle_embodied.core.hub import Folder, HubName, LocalFolder

logger = logging.getLogger(__name__)

_IN_HUB_CACHE = re.compile(r"models--(?P<repo>[^/]+--[^/]+)/snapshots/(?P<commit>\w+)(?P<path>(/[^/]+)*)")
_OF_ANY_RUN = re.compile(r"checkpoints|last|\d+|pretrained_model")  # these tell no run from another


def find(folder: Folder, name: str, marker: str, published: Collection[str] = ()) -> str:
    """The location that `name` stands for, or `name` itself if there is no better one.

    `marker` is a pattern for a file that it must hold. A copy of a `published` model is known by its last name.
    """
    path = _as_path(name)
    if found := within(folder, name, marker) or (not path.is_absolute() and _near(folder, str(path), marker)):
        return found
    if os.path.exists(path):
        return os.path.abspath(path)
    on_hub = HubName.parse(name)
    if cached := _IN_HUB_CACHE.search(str(path)):
        on_hub = HubName(cached["repo"].replace("--", "/", 1), cached["path"].strip("/"), cached["commit"])
    if on_hub and on_hub.repo in published:
        return on_hub.repo if cached and not on_hub.path else str(on_hub)
    # `owner/name` is more likely on the hub than a folder that has moved, but a longer path is not.
    endings = [] if on_hub and not on_hub.path else _endings(path)
    moved = (_near(folder, ending, marker) for ending in endings if not _OF_ANY_RUN.fullmatch(ending.split("/")[0]))
    assumed = next(filter(None, moved), None) or original_of(name, published)
    if assumed:
        logger.warning(f"{folder} names {name}, which is not on this machine. It is assumed to be {assumed}.")
    return assumed or (str(on_hub) if on_hub else name)


def within(folder: Folder, name: str, marker: str) -> str | None:
    """The sub-folder that the path ends with, if there is one."""
    held = (ending for ending in _endings(_as_path(name)) if folder.glob(f"{ending}/{marker}"))
    return next(map(folder.location, held), None)


def original_of(name: str, published: Collection[str]) -> str | None:
    """Tools that download a model keep its name, but may change its case and marks, or put its owner before it."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text).lower()

    last = letters(_as_path(name.partition("@")[0]).name)
    return next((repo for repo in published if last in (letters(repo), letters(repo.partition("/")[2]))), None)


def _as_path(name: str) -> PurePosixPath:
    return PurePosixPath(os.path.expanduser(name.replace("\\", "/")))


def _endings(path: PurePosixPath) -> Iterator[str]:
    """The longest first."""
    for start in range(path.is_absolute(), len(path.parts)):
        if ".." not in path.parts[start:]:
            yield "/".join(path.parts[start:])


def _near(folder: Folder, relative: str, marker: str) -> str | None:
    """The run's working directory was usually one of the folders above its checkpoint."""
    for above in folder.root.parents if isinstance(folder, LocalFolder) else ():
        if os.path.isdir(above / relative) and any((above / relative).glob(marker)):
            return str((above / relative).resolve())
    return None

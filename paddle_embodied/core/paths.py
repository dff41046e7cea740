"""Matches dotted layer paths, such as `layers.3.mlp`, against patterns in which `*` stands for one segment."""

import fnmatch
from collections.abc import Iterable

from paddle_embodied.core.errors import unknown


def is_under(path: str, pattern: str) -> bool:
    """Whether `path` is what the pattern names, or inside it."""
    segments, wanted = path.split("."), pattern.split(".")
    return len(segments) >= len(wanted) and all(map(fnmatch.fnmatchcase, segments, wanted))


def is_named(path: str, pattern: str) -> bool:
    return path.count(".") == pattern.count(".") and is_under(path, pattern)


def ends_with(path: str, pattern: str) -> bool:
    return is_named(".".join(path.split(".")[-1 - pattern.count(".") :]), pattern)


def select(paths: Iterable[str], patterns: Iterable[str], setting: str) -> list[str]:
    """The paths under any pattern. A pattern that matches nothing is an error that names `setting`."""
    paths, patterns = list(paths), list(patterns)
    for pattern in patterns:
        if not any(is_under(path, pattern) for path in paths):
            depth = pattern.count(".") + 1
            raise unknown(f"layer in {setting}:", pattern, {".".join(path.split(".")[:depth]) for path in paths})
    return [path for path in paths if any(is_under(path, pattern) for pattern in patterns)]

"""The two kinds of row: a conversation, and a pack of them."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from paddle_embodied.packing.lines import BadRow

PLACEHOLDER = "<image>"
_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}


class Turn(NamedTuple):
    role: str  # system, user or assistant
    text: str

    @property
    def images(self) -> int:
        return self.text.count(PLACEHOLDER)


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    images: tuple[Any, ...] = ()  # for each placeholder in order, a path or a Pillow image


def image_paths(row: Mapping[str, Any], folder: str) -> list[str]:
    """Absolute. A relative path starts at `folder`, the one that holds the JSONL file."""
    given = row.get("image_path")
    paths = [] if given in (None, "") else [given] if isinstance(given, str) else given
    if not isinstance(paths, list) or not all(isinstance(path, str) and path and "\0" not in path for path in paths):
        raise BadRow("`image_path` must be a list of paths")
    return [os.path.join(folder, path) for path in paths]


def _turn(item: Any, number: int) -> Turn:
    if not isinstance(item, dict) or not isinstance(item.get("from"), str) or not isinstance(item.get("value"), str):
        raise BadRow(f"turn {number} needs `from` and `value`, both text")
    role, text = _ROLES.get(item["from"].lower()), item["value"]
    if role is None:
        raise BadRow(f"turn {number} is from '{item['from'][:40]}', not from human, gpt or system")
    if role != "user" and PLACEHOLDER in text:
        raise BadRow(f"turn {number} has {PLACEHOLDER}, which only human turns may")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow(f"turn {number} has half of a surrogate pair, which is no character") from None
    return Turn(role, text)


def parse_conversation(row: Any, folder: str) -> Conversation:
    if not isinstance(row, dict) or not isinstance(row.get("conversations"), list):
        is_pack = isinstance(row, dict) and "packed_samples" in row
        raise BadRow("it is a pack already, not a sample" if is_pack else "it needs `conversations`, a list of turns")
    turns = tuple(_turn(item, number) for number, item in enumerate(row["conversations"], start=1))
    roles = [turn.role for turn in turns]
    spoken = roles[1:] if roles[:1] == ["system"] else roles
    if not spoken or spoken != ["user", "assistant"] * (len(spoken) // 2):
        raise BadRow("its turns must go human, gpt, human, gpt and end with gpt, after at most one system turn")
    images, placeholders = image_paths(row, folder), sum(turn.images for turn in turns)
    if placeholders != len(images):
        raise BadRow(f"it has {placeholders} {PLACEHOLDER} placeholders for {len(images)} images in `image_path`")
    return Conversation(turns, tuple(images))


def parse_pack(row: Mapping[str, Any], folder: str) -> tuple[list[Conversation], list[int]]:
    """Its conversations, and the length that it states for each."""
    if row.get("format_version", 1) != 1:  # version 1 is HunyuanOCR's layout, which has no such key
        raise BadRow("it has a later `format_version` than this release reads: upgrade paddle-embodied")
    samples, edges = row.get("packed_samples"), row.get("cu_seqlens")
    if not isinstance(samples, list) or not samples:
        raise BadRow("it needs `packed_samples`, a list of at least one sample")
    if not isinstance(edges, list) or len(edges) != len(samples) + 1 or any(type(edge) is not int for edge in edges):
        raise BadRow(f"`cu_seqlens` must be {len(samples) + 1} whole numbers for its {len(samples)} samples")
    lengths = [end - start for start, end in itertools.pairwise(edges)]
    if edges[0] != 0 or min(lengths) < 1:
        raise BadRow("`cu_seqlens` must start at 0 and rise")
    if row.get("total_tokens") != edges[-1]:
        raise BadRow(f"`total_tokens` is {row.get('total_tokens')}, and `cu_seqlens` ends at {edges[-1]}")
    conversations = []
    for number, sample in enumerate(samples, start=1):
        try:
            conversations.append(parse_conversation(sample, folder))
        except BadRow as fault:
            raise BadRow(f"in sample {number}, {fault}") from None
    return conversations, lengths


def check_lengths(stated: Sequence[int], counted: Sequence[int]) -> None:
    for number, (theirs, ours) in enumerate(zip(stated, counted, strict=True), start=1):
        if theirs != ours:
            raise BadRow(
                f"sample {number} has {ours} tokens and `cu_seqlens` says {theirs}; "
                "pack again with this model and these image limits"
            )

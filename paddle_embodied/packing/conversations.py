"""The two kinds of row: a conversation, and a pack of them."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from paddle_embodied.packing.lines import BadRow
from paddle_embodied.packing.row_formats import PLACEHOLDER, ROLES, image_paths, standard_row


class Turn(NamedTuple):
    role: str  # system, tools, user or assistant
    text: str

    @property
    def images(self) -> int:
        return self.text.count(PLACEHOLDER)


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    images: tuple[Any, ...] = ()  # for each placeholder in order, a path or a Pillow image


def _turn(item: Any, number: int) -> Turn:
    if not isinstance(item, dict) or not isinstance(item.get("from"), str) or not isinstance(item.get("value"), str):
        raise BadRow(f"turn {number} needs `from` and `value`, both text")
    role, text = ROLES.get(item["from"].lower()), item["value"]
    if role is None:
        raise BadRow(f"turn {number} is from '{item['from'][:40]}', not from human, gpt or system")
    if role != "user" and PLACEHOLDER in text:
        raise BadRow(f"turn {number} has {PLACEHOLDER}, which only human turns may")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow(f"turn {number} has half of a surrogate pair, which is no character") from None
    if role == "tools" and not _is_json_list(text):
        raise BadRow(f"turn {number} must list its tools in JSON")
    return Turn(role, text)


def _is_json_list(text: str) -> bool:
    try:
        return isinstance(json.loads(text), list)
    except (ValueError, RecursionError):
        return False


def parse_conversation(row: Any, folder: str) -> Conversation:
    """From a row in any layout that `row_layouts` knows. Relative image paths start at `folder`."""
    return parse_standard(standard_row(row, folder), "")


def parse_standard(row: Any, folder: str) -> Conversation:
    """Reads `conversations` and `image_path` alone. A pack's lengths were counted from these, whatever else it has."""
    if not isinstance(row, dict) or not isinstance(row.get("conversations"), list):
        raise BadRow("it needs `conversations`, a list of turns")
    turns = tuple(_turn(item, number) for number, item in enumerate(row["conversations"], start=1))
    roles = [turn.role for turn in turns]
    for opening in ("system", "tools"):
        if roles[:1] == [opening]:
            del roles[0]
    if not roles or roles != ["user", "assistant"] * (len(roles) // 2):
        raise BadRow("its turns must go human, gpt, human, gpt and end with gpt, after at most one system turn")
    images, placeholders = image_paths(row, folder), sum(turn.images for turn in turns)
    if placeholders != len(images):
        raise BadRow(f"it has {placeholders} {PLACEHOLDER} placeholders for {len(images)} images")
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
            conversations.append(parse_standard(sample, folder))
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

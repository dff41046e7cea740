"""Rewrites a row of LLaVA, ShareGPT or OpenAI data in the one layout that packs hold: `conversations` and `image_path`.

Tool calls and their results become text, in the tags that Qwen's chat templates write for them.
"""

import json
import os
import urllib.parse
from collections.abc import Mapping
from typing import Any

from paddle_embodied.packing.lines import BadRow

PLACEHOLDER = "<image>"
ROLES = {
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "system": "system",
    "tools": "tools",  # a JSON list of the tools that the model may call
}
USED_KEYS = ("conversations", "image_path")

_TURN_LISTS = ("conversations", "messages", "conversation")
_IMAGE_LISTS = ("image_path", "images", "image")
_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "human"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "gpt"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("function_call", "tool_call"), "tool call"),
    **dict.fromkeys(("observation", "tool", "function", "tool_response"), "tool result"),
    "tools": "tools",
}
# Training without these would teach something that the row's author did not mean.
_UNSUPPORTED = ("video", "videos", "audio", "audios", "chosen", "rejected")


def _is_empty(value: Any) -> bool:
    return value in (None, "", [], {})


def _json_if_text(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRow(f"{what} must be JSON") from None


def _image_path(given: Any, folder: str, key: str) -> str:
    path = given.get("path") or given.get("url") if isinstance(given, dict) else given
    if not isinstance(path, str) or not path or "\0" in path:
        raise BadRow(f"`{key}` must be a list of paths")
    if path.startswith(("http://", "https://", "data:")):
        raise BadRow(f"its image {path[:40]} is not a file; save the image and give its path")
    if path.startswith("file://"):
        path = urllib.parse.unquote(path.removeprefix("file://"))
    return os.path.join(folder, path)


def image_paths(row: Mapping[str, Any], folder: str, key: str = "image_path") -> list[str]:
    """A relative path starts at `folder`."""
    given = row.get(key)
    if _is_empty(given):
        return []
    return [_image_path(item, folder, key) for item in (given if isinstance(given, list) else [given])]


class _Images:
    """A row's images in the order of their placeholders. The row lists them, or a turn's parts name them."""

    def __init__(self, listed: list[str], folder: str) -> None:
        self.listed, self.folder = listed, folder
        self.named: list[str] = []

    def note(self, part: Mapping[str, Any]) -> None:
        key = next((key for key in ("image", "image_url", "path", "url") if not _is_empty(part.get(key))), None)
        index = part.get("index")
        if key:
            self.named.append(_image_path(part[key], self.folder, key))
        elif index is not None:
            if type(index) is not int or not 0 <= index < len(self.listed):
                raise BadRow(f"a turn asks for image {index!r:.20}, and the row lists {len(self.listed)}")
            self.named.append(self.listed[index])

    def in_order(self) -> list[str]:
        if self.named and not set(self.listed) <= set(self.named):
            raise BadRow("it lists other images than its turns name")
        return self.named or self.listed


def _text(content: Any, number: int, images: _Images) -> str:
    """`content` is text, or a list of parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadRow(f"turn {number} needs `from` and `value`, or `role` and `content`")
    pieces = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
            pieces.append(part["text"])
        elif kind in ("image", "image_url", "input_image"):
            images.note(part)
            pieces.append(PLACEHOLDER)
        else:
            raise BadRow(f"turn {number} has a part of type {kind!r:.40}; only text and images are read")
    return "".join(pieces)


def _tool_calls(given: Any, number: int) -> list[str]:
    given, texts = _json_if_text(given, f"the tool call of turn {number}"), []
    for item in given if isinstance(given, list) else [given]:
        call = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise BadRow(f"the tool call of turn {number} needs a `name`")
        arguments = _json_if_text(call.get("arguments") or {}, f"the arguments of turn {number}'s tool call")
        body = json.dumps({"name": call["name"], "arguments": arguments}, ensure_ascii=False)
        texts.append(f"<tool_call>\n{body}\n</tool_call>")
    return texts


def _speaker_and_text(item: Any, number: int, images: _Images) -> tuple[str, str]:
    name = item.get("from", item.get("role")) if isinstance(item, dict) else None
    if not isinstance(name, str):
        raise BadRow(f"turn {number} needs `from` and `value`, or `role` and `content`")
    speaker, content = _SPEAKERS.get(name.lower()), item.get("value", item.get("content"))
    if speaker is None:
        raise BadRow(f"turn {number} is from '{name[:40]}', not from human, gpt, system or a tool")
    if speaker == "gpt" and (item.get("weight") == 0 or item.get("loss") is False):
        raise BadRow(f"turn {number} asks not to be trained on, and here every answer is")
    if item.get("reasoning_content"):
        raise BadRow(f"turn {number} has `reasoning_content`; put it into the answer's text, or remove it")
    if speaker == "tool call":
        return speaker, "\n".join(_tool_calls(content, number))
    if speaker == "tool result":
        result = json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else content
        return speaker, f"<tool_response>\n{_text(result, number, images)}\n</tool_response>"
    if calls := item.get("tool_calls") or item.get("function_call"):
        spoken = [_text(content, number, images)] if content else []
        return speaker, "\n".join([*spoken, *_tool_calls(calls, number)])
    return speaker, _text(content, number, images)


def _turns(items: list[Any], images: _Images) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    previous = None
    for number, item in enumerate(items, start=1):
        speaker, text = _speaker_and_text(item, number, images)
        continues_answer = speaker == "tool call" and previous in ("gpt", "tool call")
        if continues_answer or speaker == previous == "tool result":
            turns[-1] = {**turns[-1], "value": f"{turns[-1]['value']}\n{text}".lstrip("\n")}
        elif str(item.get("from")).lower() in ROLES and item.get("value") == text:
            turns.append(item)  # already in our layout, so it stays as it was written
        else:
            turns.append({"from": {"tool call": "gpt", "tool result": "human"}.get(speaker, speaker), "value": text})
        previous = speaker
    return turns


def _role(turn: Mapping[str, Any]) -> str:
    return ROLES[turn["from"].lower()]


def _with_system_and_tools(turns: list[dict[str, Any]], system: Any, tools: Any) -> list[dict[str, Any]]:
    has_system_turn = bool(turns) and _role(turns[0]) == "system"
    opening, rest = (turns[:1], turns[1:]) if has_system_turn else ([], turns)
    if not _is_empty(system):
        if not isinstance(system, str):
            raise BadRow("`system` must be text")
        if has_system_turn and turns[0]["value"] != system:
            raise BadRow("its `system` and its system turn differ; keep one")
        opening = [{"from": "system", "value": system}]
    tools = None if _is_empty(tools) else _json_if_text(tools, "`tools`")
    if not _is_empty(tools):
        tools = tools if isinstance(tools, list) else [tools]
        if not all(isinstance(tool, dict) for tool in tools):
            raise BadRow("`tools` must be a list of JSON objects")
        wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        opening.append({"from": "tools", "value": json.dumps(wrapped, ensure_ascii=False)})
    return [*opening, *rest]


def _with_placeholders(turns: list[dict[str, Any]], images: int) -> list[dict[str, Any]]:
    """A row that names images but does not place them has them before its first question."""
    first = next((index for index, turn in enumerate(turns) if _role(turn) == "user"), None)
    if first is None or any(PLACEHOLDER in turn["value"] for turn in turns):
        return turns
    question = {**turns[first], "value": f"{PLACEHOLDER}\n" * images + turns[first]["value"]}
    return [*turns[:first], question, *turns[first + 1 :]]


def standard_row(row: Any, folder: str) -> dict[str, Any]:
    """The keys that it reads are replaced by `USED_KEYS`, and all others stay. Image paths become absolute."""
    if not isinstance(row, dict):
        raise BadRow("it is not a JSON object")
    turns_key = next((key for key in _TURN_LISTS if isinstance(row.get(key), list)), None)
    if turns_key is None:
        is_pack = "packed_samples" in row
        raise BadRow("it is a pack already, not a sample" if is_pack else "it needs `conversations` or `messages`")
    for key in _UNSUPPORTED:
        if key in row and not _is_empty(row[key]):
            raise BadRow(f"it has `{key}`, which cannot be trained on; only text and images are read")
    images_key = next((key for key in _IMAGE_LISTS if not _is_empty(row.get(key))), "image_path")
    images = _Images(image_paths(row, folder, images_key), folder)
    turns = _turns(row[turns_key], images)
    turns = _with_system_and_tools(turns, row.get("system"), row.get("tools") or row.get("functions"))
    paths = images.in_order()
    if images_key != "image_path":
        turns = _with_placeholders(turns, len(paths))
    replaced = {turns_key, images_key, "system", "tools", "functions"}.difference(USED_KEYS)
    standard = {key: value for key, value in row.items() if key not in replaced}
    standard["conversations"] = turns
    if paths:
        standard["image_path"] = paths
    return standard

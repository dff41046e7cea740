"""Copies a JSON array, indented objects or lines in another encoding to UTF-8 JSONL in the cache, an item at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import cache_root, digest, replacing, stamp

BLOCK_CHARACTERS = 1 << 20
_BETWEEN_ITEMS = re.compile(r"[\s,\ufeff\x1a]*")


class _Reader:
    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._position = file, "", 0
        self._decoder = json.JSONDecoder()

    def _read_more(self) -> bool:
        unread = self._text[self._position :]
        more = self._file.read(
            max(BLOCK_CHARACTERS, len(unread))
        )  # doubling, so a long item is parsed only a few times
        self._text, self._position = unread + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not a separator, or an empty string at the end."""
        while True:
            self._position = _BETWEEN_ITEMS.match(self._text, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        is_there = self.peek() == character
        if is_there:
            self._position += 1
        return is_there

    def value(self, longest: int) -> Any:
        while True:
            try:
                value, self._position = self._decoder.raw_decode(self._text, self._position)
                return value
            except json.JSONDecodeError:  # it may only be cut off by the end of the block
                if len(self._text) - self._position > longest or not self._read_more():
                    raise


def _items(file: TextIO, path: Path, longest: int) -> Iterator[Any]:
    reader, number = _Reader(file), 1
    try:
        is_array = reader.skip("[")
        while reader.peek() not in ("]", ""):
            yield reader.value(longest)
            number += 1
        require(
            reader.skip("]") == is_array, f"{path} has no matching bracket after item {number - 1}. Is it cut short?"
        )
        require(not reader.peek(), f"{path} goes on after its JSON array. Keep one array, or one object on each line.")
    except UnicodeDecodeError:
        raise
    except (ValueError, RecursionError) as error:
        reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "too deep or too long"
        raise UserError(f"{path}, item {number}: it is not valid JSON ({reason}). Mend the file.") from None


def jsonl_copy(path: Path, encoding: str, longest_item: int | None = None) -> Path:
    """Its line n is item n, or without `longest_item` line n. It is made again when the file changes."""
    copy = cache_root() / "jsonl" / f"{digest(stamp(path.resolve()), path.stat().st_ctime_ns)}.jsonl"
    if not copy.exists():
        with path.open(encoding=encoding) as file, replacing(copy) as temporary, temporary.open("wb") as written:
            items = _items(file, path, longest_item) if longest_item else None
            try:
                for line in file if items is None else (json.dumps(item, ensure_ascii=False) + "\n" for item in items):
                    written.write(line.encode(errors="backslashreplace"))
            except UnicodeDecodeError:
                raise UserError(f"{path} is not {encoding.upper()} text throughout. Save it again as UTF-8.") from None
    return copy

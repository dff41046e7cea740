"""JSONL and list files as editors save them, read in pieces by byte offset."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Self

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import read_text, text_encoding
from paddle_embodied.packing.json_arrays import jsonl_copy

logger = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 18
MAX_LINE_BYTES = 1 << 28
_NOT_TEXT = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"PAR1": "Parquet"}
_BLANK = " \t\r\n\ufeff\x1a"  # joined files have a byte-order mark in the middle; DOS ends a file with 0x1A
_ARRAY_OR_INDENTED = re.compile(r'\[\s*[\{\]]|\{\s*\n\s*"')
_QUOTED = re.compile(r"""["'“‘](.*?)["'”’]\s*(#.*)?""")


class BadRow(UserError):
    """What is wrong with one row. Whoever knows its file and line adds them."""


@dataclass(frozen=True)
class JsonLines:
    path: Path
    image_folder: Path | None = None
    copy: Path | None = None  # read in place of a file that is a JSON array, or is not UTF-8 with line feeds
    unit: str = "line"

    @classmethod
    def open(cls, path: Path, image_folder: Path | None = None) -> Self:
        require(path.is_file(), f"{path} is not a file. Give the path of a JSONL file.")
        with path.open("rb") as file:
            head = file.read(CHUNK_BYTES)
        for mark, kind in _NOT_TEXT.items():
            require(not head.startswith(mark), f"{path} is a {kind} file. Unpack or convert it to JSONL first.")
        encoding = text_encoding(head)
        text = head.decode(encoding, errors="replace")
        if _ARRAY_OR_INDENTED.match(text.lstrip(_BLANK)):
            return cls(path, image_folder, jsonl_copy(path, encoding, MAX_LINE_BYTES), "item")
        is_usual = encoding == "utf-8" and ("\n" in text or "\r" not in text[:-1])
        return cls(path, image_folder, None if is_usual else jsonl_copy(path, encoding))

    @property
    def _source(self) -> Path:
        return self.copy or self.path

    @property
    def folder(self) -> str:
        """Where relative image paths start."""
        return str(self.image_folder or self.path.parent)

    def where(self, line: int) -> str:
        return f"{self.path}, {self.unit} {line}"

    def chunks(self) -> Iterator[tuple[int, int]]:
        """Byte ranges of whole lines. They depend on the content alone, so any number of workers shares a cache."""
        start, size = 0, self._source.stat().st_size
        with self._source.open("rb") as file:
            while start < size:
                file.seek(start + CHUNK_BYTES)
                rest = file.readline(MAX_LINE_BYTES)
                require(len(rest) < MAX_LINE_BYTES, f"{self.path} has a line of over 256 MiB. Is it JSONL?")
                end = min(size, file.tell())
                yield start, end
                start = end

    def read(self, start: int, end: int) -> bytes:
        with self._source.open("rb", buffering=0) as file:
            file.seek(start)
            return file.read(end - start)

    def split(self, data: bytes) -> Iterator[tuple[int, int]]:
        """The byte range of each line of a chunk, blank ones included."""
        start = 0
        while start < len(data):
            end = data.find(b"\n", start) + 1 or len(data)
            yield start, end
            start = end

    def parse(self, line: bytes) -> dict[str, Any] | None:
        """None for a blank line."""
        try:
            text = line.decode().strip(_BLANK)
            row = json.loads(text) if text else None
        except UnicodeDecodeError:
            raise BadRow("it is not UTF-8 text; save the file as UTF-8") from None
        except json.JSONDecodeError as error:
            raise BadRow(f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})") from None
        except (ValueError, RecursionError):
            raise BadRow("its JSON is nested too deeply or has too long a number") from None
        if text and not isinstance(row, dict):
            raise BadRow("it is not a JSON object")
        return row

    def row(self, start: int, end: int) -> dict[str, Any]:
        """Reads a row that was good when it was counted."""
        try:
            row = self.parse(self.read(start, end))
        except BadRow:
            row = None
        if row is None:
            raise UserError(f"{self.path} changed while it was in use. Start again.")
        return row

    def holds_packs(self) -> bool:
        """Whether the first good row is a pack."""
        for start, end in self.chunks():
            data = self.read(start, end)
            for first, last in self.split(data):
                try:
                    if row := self.parse(data[first:last]):
                        return "packed_samples" in row
                except BadRow:
                    continue
        return False


def _listed_path(entry: str, folder: Path, where: str) -> Path:
    quoted = _QUOTED.fullmatch(entry)
    spellings = [quoted[1]] if quoted else [entry, re.sub(r"\s+#.*", "", entry)]
    paths = [Path(name).expanduser() for name in (*spellings, spellings[-1].replace("\\", "/"))]
    for base in (folder, Path.cwd()):
        for path in paths:
            if (base / path).is_file():
                if base != folder:
                    logger.warning(f"{where}: {path} is not beside the list, so it is taken from the working folder.")
                return (base / path).absolute()
    raise UserError(f"{where}: {folder / paths[-1]} is not a file. Mend the path, or put # before it.")


def read_list(path: Path) -> list[Path]:
    """One JSONL file a line. `#` starts a comment, quotes are dropped, and relative paths start at the list."""
    files: list[Path] = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        entry, where = line.strip().strip(_BLANK), f"{path}, line {number}"
        require(not entry.startswith("{"), f"{path} holds JSON. --input-list takes a text file of JSONL files' paths.")
        require("\0" not in entry, f"{path} is not UTF-8 text. Save it again as UTF-8.")
        if entry and not entry.startswith("#"):
            files.append(_listed_path(entry, path.absolute().parent, where))
            if files[-1] in files[:-1]:
                logger.warning(f"{where}: {files[-1]} is listed again, so its samples are packed again.")
    require(files, f"{path} lists no files. Put the path of one JSONL file on each line.")
    return files

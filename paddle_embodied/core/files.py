"""Reading text as editors save it, and writing files whole or not at all."""

import codecs
import contextlib
import hashlib
import json
import os
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paddle_embodied.core.errors import UserError

_LFS_HEADER = b"version https://git-lfs"


def text_encoding(start: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, told from a file's first bytes. The codec named can decode any part of the file."""
    encoding = json.detect_encoding(start).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):  # these two look for a byte-order mark at the start of every part
        return encoding + ("-le" if start.startswith(codecs.BOM_LE) else "-be")
    return encoding


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with any line ending."""
    try:
        raw = path.read_bytes()
        text = raw.decode(text_encoding(raw)).removeprefix("\ufeff")
        return text.replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def _parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not valid JSON: {error}.") from None


def read_json(path: Path) -> Any:
    return _parse_json(read_text(path), str(path))


def read_json_lines(path: Path) -> list[Any]:
    lines = enumerate(read_text(path).split("\n"), start=1)
    return [_parse_json(line, f"{path}, line {number},") for number, line in lines if line.strip()]


def why_unreadable(path: Path, error: Exception) -> str:
    """Explains a binary file that its library would not open."""
    if not path.exists():
        return f"{path} is missing"
    if not os.access(path, os.R_OK):
        return f"{path} may not be read by this user: change its permissions"
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_HEADER)) == _LFS_HEADER:
            return f"{path} is a Git LFS pointer, not the file: run `git lfs pull`"
    return f"{path} is damaged or unfinished ({str(error).splitlines()[0][:120]})"


def is_free(path: Path) -> bool:
    """Whether a new folder may go there: nothing is there yet, or an empty folder."""
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary path that becomes `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        if durable:
            sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """The same for an empty folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
        (folder := Path(scratch) / "new").mkdir()  # with the usual permissions, which a temporary folder lacks
        yield folder
        folder.replace(path)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def check_version(found: object, supported: int, path: Path) -> None:
    if not isinstance(found, int) or not 1 <= found <= supported:
        raise UserError(
            f"{path} has format version {found}, and this release reads up to {supported}. Upgrade paddle-embodied."
        )


def digest(*parts: object) -> str:
    """A short cache key for values whose `repr` is stable."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def stamp(path: Path) -> tuple[str, int, int]:
    """Changes when the file does."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return str(path), -1, -1
    return str(path), status.st_size, status.st_mtime_ns


def short_name(checkpoint: str) -> str:
    """Such as RUN/checkpoints/step_9. Clients and reports need not know the folders above."""
    return "/".join(Path(checkpoint).parts[-3:])


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddle_embodied"
    return Path(os.environ.get("PADDLE_EMBODIED_CACHE") or default).expanduser()


def as_json(value: Any) -> Any:
    """As JSON gives it back, so that a tuple equals a list."""
    return json.loads(json.dumps(value))


def _checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value).encode())


def write_cached(path: Path, value: Any) -> None:
    # Escaped to ASCII first, since a dataset's text may hold a lone surrogate.
    write_json(path, {"checksum": _checksum(value), "json": json.dumps(value)})


def read_cached(path: Path) -> Any:
    try:
        stored = json.loads(path.read_bytes())
        value = json.loads(stored["json"])
        return value if _checksum(value) == stored["checksum"] else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None

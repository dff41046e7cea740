"""Folders on this machine or on the Hugging Face hub. From the hub, a file is downloaded only when it is asked for."""

import abc
import contextlib
import copy
import fnmatch
import functools
import glob
import logging
import os
import posixpath
import re
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from typing_extensions import Self

from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.files import read_json, why_unreadable

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?P<path>(?:/[^/@]+)*)/?(?:@(?P<revision>\S+))?")
_BUCKET = re.compile(r"(?P<scheme>gs|s3)://?(?P<path>.+?)/*")  # a `Path` keeps only one of the two slashes
_COPY = {"gs": "gcloud storage cp --recursive", "s3": "aws s3 cp --recursive"}
_ANNOUNCED_BYTES = 10**8  # smaller downloads pass without a word


LISTING_SECONDS = 10.0
RETRY_PAUSES = (1.0, 3.0)  # seconds before each further try, while the hub is busy


class HubBusy(UserError):  # noqa: N818
    """The hub may well have what was asked for."""


@dataclass(frozen=True)
class HubName:
    """`owner/name[/path][@revision]`."""

    repo: str
    path: str = ""
    revision: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _HUB_NAME.fullmatch(text)
        if match is None or ".." in text.split("/"):
            return None
        return cls(match["repo"], match["path"].strip("/"), match["revision"])

    def __str__(self) -> str:
        return "/".join(filter(None, (self.repo, self.path))) + (f"@{self.revision}" if self.revision else "")


def is_hub_name(name: str | os.PathLike[str]) -> bool:
    """Whether it reads as a hub name, and neither it nor its `owner/name` exists here."""
    parsed = HubName.parse(str(name))
    return parsed is not None and not Path(name).exists() and not Path(parsed.repo).exists()


class Folder(abc.ABC):
    """Files are named by their path inside the folder, with `/` between its parts."""

    @property
    @abc.abstractmethod
    def files(self) -> Sequence[str]:
        """All of them, sorted. Hidden ones, such as `.git/` and macOS's `._*`, are left out."""

    @abc.abstractmethod
    def fetch(self, names: Iterable[str]) -> Path:
        """The local folder, once these files are in it."""

    @abc.abstractmethod
    def location(self, name: str = "") -> str:
        """A local path or a hub name that leads to a file or sub-folder, for a setting or a message."""

    @abc.abstractmethod
    def relative(self, name: str) -> "Folder":
        """A sub-folder, or with `..` the folder around it."""

    def __str__(self) -> str:
        return self.location()

    def has(self, name: str) -> bool:
        """Whether there is such a file or sub-folder."""
        return any(file == name or file.startswith(f"{name}/") for file in self.files)

    def glob(self, pattern: str) -> list[str]:
        """`*` does not cross a `/`."""
        depth = pattern.count("/")
        return [file for file in self.files if file.count("/") == depth and fnmatch.fnmatchcase(file, pattern)]

    def path(self, name: str) -> Path:
        """One file, on this machine."""
        require(name in self.files, f"{self} has no {name}. Is the download complete?")
        return self.fetch([name]) / name

    def read_json(self, name: str) -> Any:
        return read_json(self.path(name))

    def tensor_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        """Of a safetensors file, from its header alone."""
        import safetensors

        path = self.path(name)
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, OSError) as error:
            raise UserError(f"{why_unreadable(path, error)}.") from None


def _is_visible(name: str) -> bool:
    """Zarr describes its arrays in files that only look hidden."""
    return not any(part.startswith(".") and part not in (".zarray", ".zgroup") for part in name.split("/"))


class LocalFolder(Folder):
    # A folder may be a user's home, or hold a dataset, so it is searched by name and walked only if it must be.
    def __init__(self, root: Path) -> None:
        self.root = root

    @functools.cached_property
    def files(self) -> Sequence[str]:
        found = []
        for folder, subfolders, names in os.walk(self.root):
            subfolders[:] = filter(_is_visible, subfolders)
            found += [(Path(folder) / name).relative_to(self.root).as_posix() for name in filter(_is_visible, names)]
        return sorted(found)

    def has(self, name: str) -> bool:
        return (self.root / name).exists()

    def glob(self, pattern: str) -> list[str]:
        names = (path.relative_to(self.root).as_posix() for path in self.root.glob(pattern) if path.is_file())
        return sorted(filter(_is_visible, names))

    def path(self, name: str) -> Path:
        require(self.has(name), f"{self} has no {name}. Is the download complete?")
        return self.root / name

    def fetch(self, names: Iterable[str]) -> Path:
        return self.root

    def location(self, name: str = "") -> str:
        return str(self.root / name)

    def relative(self, name: str) -> Folder:
        return LocalFolder(Path(os.path.normpath(self.root / name)))


class HubFolder(Folder):
    """All its files come from one commit. Offline, it holds what earlier downloads left in the hub's cache."""

    def __init__(self, name: HubName, what: str, repo_type: str = "model") -> None:
        self.name, self.what, self.repo_type = name, what, repo_type
        for client in ("httpx", "httpx2"):  # Paddle sets the root logger to INFO, at which these print every request
            logging.getLogger(client).setLevel(logging.WARNING)
        with self._explained():
            self._commit, self._repo_sizes = self._list()

    def _list(self) -> tuple[str, dict[str, int]]:
        import huggingface_hub as hub

        repo, revision = self.name.repo, self.name.revision
        options: dict[str, Any] = {"repo_type": self.repo_type, "files_metadata": True, "timeout": LISTING_SECONDS}
        try:
            info: Any = _patiently(lambda: hub.HfApi().repo_info(repo, revision=revision, **options))
        except Exception as error:  # offline mode, or no connection: the library has no common class for these
            if _status(error) and not _is_busy(error):
                raise
            try:
                snapshot = self._download([], revision, local_files_only=True)
            except hub.errors.LocalEntryNotFoundError:
                raise error from None
            files = LocalFolder(snapshot).files
            if self.name.path and not any(f"{file}/".startswith(f"{self.name.path}/") for file in files):
                raise
            cause = _status(error) or type(error).__name__
            logger.warning(f"The hub is out of reach ({cause}), so {repo} is read from its cache.")
            return snapshot.name, dict.fromkeys(files, 0)
        return str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()}

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.RevisionNotFoundError:
            raise UserError(f"{self.name.repo} has no revision '{self.name.revision}' on the hub.") from None
        except errors.GatedRepoError:
            raise UserError(
                f"{self.name.repo} is gated. Accept its terms on the Hugging Face hub, and run `hf auth login`."
            ) from None
        except Exception as error:  # the hub library raises many kinds, from several HTTP stacks
            if isinstance(error, OSError) and error.filename:  # a full disk, say
                raise
            if _is_busy(error):
                raise HubBusy(
                    f"The Hugging Face hub is busy ({_status(error) or 'no answer'}), and the cache lacks what is "
                    f"needed of {self.name}. Try again later."
                ) from None
            raise UserError(
                f"The {self.what} '{self.name}' does not exist here, and the Hugging Face hub did not serve it "
                f"({type(error).__name__}). Check the path, or the name and your login."
            ) from None

    def _in_repo(self, name: str) -> str:
        return "/".join(filter(None, (self.name.path, name)))

    @property
    def files(self) -> Sequence[str]:
        start = f"{self.name.path}/" if self.name.path else ""
        inside = (name.removeprefix(start) for name in self._repo_sizes if name.startswith(start))
        return sorted(filter(_is_visible, inside))

    def enclose_file(self) -> str:
        """If the name leads to a file, this becomes the folder around it, and the file's name is returned."""
        if self.name.path not in self._repo_sizes:
            tops = sorted({name.partition("/")[0] for name in self._repo_sizes if _is_visible(name)})
            require(self.files, f"{self.name.repo} has no {self.name.path or 'files'}. It has: {brief(tops, 12)}.")
            return ""
        folder, _, file = self.name.path.rpartition("/")
        self.name = replace(self.name, path=folder)
        return file

    def location(self, name: str = "") -> str:
        return str(replace(self.name, path=self._in_repo(name)))

    def relative(self, name: str) -> Folder:
        other = copy.copy(self)
        other.name = replace(self.name, path=posixpath.normpath(f"/{self._in_repo(name)}").lstrip("/"))
        return other

    def _download(self, names: Sequence[str], revision: str | None, **options: Any) -> Path:
        import huggingface_hub as hub

        with _quiet_bars():
            patterns = list(map(glob.escape, names))
            return Path(
                hub.snapshot_download(
                    self.name.repo, repo_type=self.repo_type, revision=revision, allow_patterns=patterns, **options
                )
            )

    def _snapshot(self) -> Path:
        return _repo_cache(self.name, self.repo_type) / "snapshots" / self._commit

    def fetch(self, names: Iterable[str]) -> Path:
        absent = [name for name in map(self._in_repo, names) if not (self._snapshot() / name).exists()]
        size = sum(self._repo_sizes.get(name, 0) for name in absent)
        if size >= _ANNOUNCED_BYTES:
            logger.info(f"Downloading {size / 1e9:.1f} GB of {self}.")
        if absent:
            with self._explained():
                _patiently(lambda: self._download(absent, self._commit))
        if absent and self.name.revision != self._commit:  # so that the name is found offline too
            reference = _repo_cache(self.name, self.repo_type) / "refs" / (self.name.revision or "main")
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(self._commit)
        return self._snapshot() / self.name.path

    def tensor_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        import huggingface_hub as hub

        if name not in self.files or (self._snapshot() / self._in_repo(name)).exists():
            return super().tensor_shapes(name)
        with self._explained():
            header = hub.HfApi().parse_safetensors_file_metadata(
                self.name.repo, self._in_repo(name), repo_type=self.repo_type, revision=self._commit
            )
        return {key: tuple(tensor.shape) for key, tensor in header.tensors.items()}


def _status(error: BaseException | None) -> int:
    """Of the answer that caused the error, or 0 if none came."""
    if error is None:
        return 0
    return getattr(getattr(error, "response", None), "status_code", 0) or _status(error.__cause__)


def _is_busy(error: BaseException) -> bool:
    return _status(error) == 429 or _status(error) >= 500 or "Timeout" in type(error).__name__


def _patiently(request: Callable[[], Any]) -> Any:
    for pause in RETRY_PAUSES:
        try:
            return request()
        except Exception as error:
            if not _is_busy(error):
                raise
        time.sleep(pause)
    return request()


def _repo_cache(name: HubName, repo_type: str) -> Path:
    from huggingface_hub import constants, file_download

    return Path(constants.HF_HUB_CACHE) / file_download.repo_folder_name(repo_id=name.repo, repo_type=repo_type)


def is_cached(name: HubName, repo_type: str) -> bool:
    return (_repo_cache(name, repo_type) / "refs" / (name.revision or "main")).exists()


def _quiet_bars() -> contextlib.AbstractContextManager:
    """The library draws a bar for each file, on each rank. One line of ours announces a large download instead."""
    from huggingface_hub import utils

    stack = contextlib.ExitStack()
    if not utils.are_progress_bars_disabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        utils.disable_progress_bars()
        stack.callback(utils.enable_progress_bars)
    return stack


def _local_copy(scheme: str, path: str, what: str) -> Path:
    """openpi's checkpoints are known by their address in a bucket, and it keeps what it has downloaded."""
    address = f"{scheme}://{path}"
    kept = Path(os.environ.get("OPENPI_DATA_HOME", "~/.cache/openpi")).expanduser() / path
    name = posixpath.basename(path)
    require(
        kept.exists(),
        f"The {what} {address} is in a bucket, and only local folders and the Hugging Face hub are read. Download it "
        f"with `{_COPY[scheme]} {shlex.join([address, '.' if scheme == 'gs' else name])}`, and give ./{name}.",
    )
    return kept


def open_folder(name: str | os.PathLike[str], what: str, repo_type: str = "model") -> tuple[Folder, str]:
    """The folder that a path or hub name leads to. If it leads to a file: the folder around it, and the file's name."""
    bucket = _BUCKET.fullmatch(str(name))
    path = _local_copy(bucket["scheme"], bucket["path"], what) if bucket else Path(name).expanduser()
    if path.is_dir():
        return LocalFolder(path.resolve()), ""
    if path.exists():
        return LocalFolder(path.parent.resolve()), path.name
    parsed = HubName.parse(str(name))
    if parsed is None or not is_hub_name(name):
        raise UserError(f"The {what} {path} does not exist. Check the path.")
    folder = HubFolder(parsed, what, repo_type)
    return folder, folder.enclose_file()


def locate(name: str | os.PathLike[str], what: str, patterns: Sequence[str] | None = None, repo: str = "model") -> Path:
    """A local path, or the download of a hub name. With `patterns`, only matching files at its top are fetched."""
    folder, file = open_folder(name, what, repo)
    if file or isinstance(folder, LocalFolder):
        return folder.fetch([file]) / file
    wanted = [item for pattern in patterns for item in folder.glob(pattern)] if patterns else folder.files
    require(wanted, f"{folder} has none of the files of a {what}. Check the name.")
    return folder.fetch(dict.fromkeys(wanted))


def inside(folder: Folder, name: object) -> str:
    """A path that one of the folder's files gives, such as a shard in an index. It may not lead out of the folder."""
    path = PurePosixPath(str(name))
    require(not path.is_absolute() and ".." not in path.parts, f"{folder} refers to {name}, which is outside it.")
    return path.as_posix()

"""Checks and counts the rows of JSONL files, a chunk at a time, in worker processes and through a cache."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import json
import multiprocessing
import os
import signal
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from paddle_embodied.core.errors import UserError
from paddle_embodied.core.files import cache_root, digest, replacing
from paddle_embodied.core.processes import die_with_parent
from paddle_embodied.packing.conversations import Conversation, check_lengths, parse_pack, parse_standard
from paddle_embodied.packing.image_rules import ImagePlan
from paddle_embodied.packing.images import image_size
from paddle_embodied.packing.lines import BadRow, JsonLines
from paddle_embodied.packing.processor import ChatProcessor, FarTooLong
from paddle_embodied.packing.row_formats import USED_KEYS, standard_row

_CACHE_VERSION = 2  # raise it when the same input would be counted differently


def default_cache() -> Path:
    return cache_root() / "counts"


class Chunk(NamedTuple):
    file: JsonLines
    start: int
    end: int


@dataclass
class Counts:
    """Of one chunk. Lines count from 1 and bytes from 0, both within the chunk."""

    lines: int = 0
    rows: list[tuple[int, int, int, int, int]] = field(default_factory=list)  # line, start, end, tokens, samples
    faults: list[tuple[int, int, int, str]] = field(default_factory=list)  # line, start, end, reason
    images: list[str] = field(default_factory=list)
    image_stamps: str = ""
    unused_keys: list[str] = field(default_factory=list)
    depends_on_limit: bool = False  # the cache serves every limit, so it does not keep such counts
    is_cached: bool = False


def _stamps(paths: Iterable[str]) -> str:
    def stamp(path: str) -> tuple[int, int, int] | None:
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path)
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None

    return digest(*map(stamp, paths))


@dataclass(frozen=True)
class Counter:
    processor: ChatProcessor | None  # without one, packs are checked but their lengths are believed
    reads_packs: bool = False
    cache: Path | None = None
    threads: int = 1  # that read image headers, which helps on network storage
    limit: int | None = None  # of a row's tokens. Counting may give up on a row that is far over it

    @functools.cached_property
    def _settings(self) -> str:
        return digest(_CACHE_VERSION, self.reads_packs, self.processor and self.processor.fingerprint())

    def __call__(self, chunk: Chunk) -> Counts:
        data = chunk.file.read(chunk.start, chunk.end)
        if self.cache is None:
            return self._count(chunk.file, data)
        key = digest(self._settings, chunk.file.folder, hashlib.sha256(data).digest())
        entry = self.cache / f"{key}.jsonl"
        with contextlib.suppress(OSError, ValueError, TypeError):  # an absent or damaged entry is made again
            counts = Counts(**json.loads(entry.read_bytes()))
            if counts.image_stamps == _stamps(counts.images):
                return dataclasses.replace(counts, images=[], is_cached=True)
        counts = self._count(chunk.file, data)
        if not counts.depends_on_limit:
            with replacing(entry, durable=False) as temporary:
                temporary.write_text(json.dumps(vars(counts), separators=(",", ":")) + "\n")
        return dataclasses.replace(counts, images=[])

    def _count(self, file: JsonLines, data: bytes) -> Counts:
        counts, folder = Counts(), file.folder
        parsed: list[tuple[tuple[int, int, int], Sequence[Conversation], Sequence[int] | None]] = []
        keys: set[str] = set()
        for start, end in file.split(data):
            counts.lines += 1
            place = counts.lines, start, end
            try:
                row = file.parse(data[start:end])
                if row is not None and self.reads_packs:
                    parsed.append((place, *parse_pack(row, folder)))
                elif row is not None:
                    row = standard_row(row, folder)
                    parsed.append((place, [parse_standard(row, "")], None))
                    keys.update(row)
            except BadRow as fault:
                counts.faults.append((*place, str(fault)))
        counts.unused_keys = sorted(keys.difference(USED_KEYS))
        counts.images = list({path: None for _, samples, _ in parsed for sample in samples for path in sample.images})
        counts.image_stamps = _stamps(counts.images)
        plans = dict(zip(counts.images, self._plans(counts.images), strict=True))
        for place, samples, stated in parsed:
            try:
                for plan in (plans[path] for sample in samples for path in sample.images):
                    if isinstance(plan, str):
                        raise BadRow(plan)
                counts.rows.append((*place, self.count(samples, stated, plans), len(samples)))
            except BadRow as fault:
                counts.depends_on_limit |= isinstance(fault, FarTooLong)
                counts.faults.append((*place, str(fault)))
        return counts

    def _plan(self, path: str) -> ImagePlan | str | None:
        """The image's plan, or a text that says what is wrong with it."""
        try:
            size = image_size(path)
            return self.processor.rule.plan(*size) if self.processor else None
        except BadRow as fault:
            return str(fault)

    def _plans(self, paths: Sequence[str]) -> list[ImagePlan | str | None]:
        if self.threads == 1:
            return list(map(self._plan, paths))
        with concurrent.futures.ThreadPoolExecutor(self.threads) as pool:
            return list(pool.map(self._plan, paths))

    def count(self, samples: Sequence[Conversation], stated: Sequence[int] | None, plans: dict[str, Any]) -> int:
        """The tokens of one row, whose images are sound."""
        if self.processor is None:
            return sum(stated or ())
        limit = self.limit or (max(stated) if stated else None)
        counted = [
            self.processor.count(sample.turns, [plans[path] for path in sample.images], limit) for sample in samples
        ]
        check_lengths(stated or counted, counted)
        return sum(counted)


def count_chunks(counter: Counter, chunks: Sequence[Chunk], workers: int) -> Generator[Counts, None, None]:
    """In the order of `chunks`. Closing the iterator stops the workers."""
    workers = min(workers, len(chunks))
    if workers <= 1:
        yield from map(counter, chunks)
        return
    context = multiprocessing.get_context("spawn")
    pool = concurrent.futures.ProcessPoolExecutor(workers, context, initializer=_start_worker, initargs=(counter,))
    ahead: collections.deque[concurrent.futures.Future] = collections.deque()
    try:
        for chunk in chunks:
            ahead.append(pool.submit(_count_in_worker, chunk))
            if len(ahead) > 4 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    except concurrent.futures.process.BrokenProcessPool:
        raise UserError(
            "A counting worker died. It may have run out of memory: run again with fewer processes, and counting goes "
            'on from the cache. A script that packs needs the `if __name__ == "__main__":` guard.'
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(counter: Counter) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    die_with_parent()
    worker: Any = multiprocessing.current_process()
    worker.counter = counter


def _count_in_worker(chunk: Chunk) -> Counts:
    worker: Any = multiprocessing.current_process()
    return worker.counter(chunk)

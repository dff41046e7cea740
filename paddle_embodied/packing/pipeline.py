"""From a list of JSONL files to one packed file, and the check of such a file."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.files import replacing, stamp
from paddle_embodied.core.ranges import offsets
from paddle_embodied.core.settings import setting
from paddle_embodied.packing.bins import Method, Packs, lower_bound, pack_lengths
from paddle_embodied.packing.counting import Counter, default_cache
from paddle_embodied.packing.index import Fault, Index, build_index, progress, stop_at
from paddle_embodied.packing.lines import JsonLines, read_list
from paddle_embodied.packing.processor import ChatProcessor
from paddle_embodied.packing.row_formats import standard_row

logger = logging.getLogger(__name__)
_BARS, _BAR_WIDTH = 10, 40


def histogram(lengths: np.ndarray) -> list[str]:
    least, most = int(lengths.min()), int(lengths.max())
    step = (most - least) // _BARS + 1
    counts = np.bincount((lengths - least) // step)
    return [
        f"  {least + bar * step:>7,} - {min(most, least + (bar + 1) * step - 1):<7,} {count:>10,} "
        + "#" * int(np.ceil(_BAR_WIDTH * count / counts.max()))
        for bar, count in enumerate(counts)
    ]


@dataclass(frozen=True)
class Report:
    lengths: np.ndarray  # of the samples
    packs: int
    limit: int
    cached: int  # samples whose count came from the cache
    rejected: int
    unused_keys: tuple[str, ...] = ()

    def __str__(self) -> str:
        samples, tokens, bound = len(self.lengths), int(self.lengths.sum()), lower_bound(self.lengths, self.limit)
        padded, left = samples * int(self.lengths.max()) - tokens, self.packs * self.limit - tokens
        unused = f"Carried along, but not trained on: {brief(ascii(key[:40]) for key in self.unused_keys)}"
        return "\n".join(
            [
                f"{samples:,} samples ({self.cached:,} counts from the cache, {self.rejected:,} bad rows skipped), "
                f"{tokens:,} tokens, {self.packs:,} packs of up to {self.limit:,}",
                f"Fill: {tokens / (self.packs * self.limit):.2%}, with {left:,} tokens unused; "
                f"{bound / self.packs:.2%} of the lower bound of {bound:,} packs",
                f"Padding saved: {padded:,} tokens, or {padded / (padded + tokens):.1%}, against padding all alike",
                *([unused] if self.unused_keys else []),
                "Sample lengths:",
                *histogram(self.lengths),
            ]
        )


@dataclass(frozen=True)
class PackSettings:
    pack_length: int = setting(20480, "Most tokens in a pack.", least=1, most=1 << 24)
    method: Method = setting("best", "`ffd` is first-fit-decreasing. `best` also tries slower methods.")
    seed: int = setting(0, "Seeds the shuffle of packs and samples.", least=0)
    num_processes: int = setting(1, "Counting processes.", least=1)
    threads_per_process: int = setting(1, "Threads that read image headers.", least=1)
    count_output_dir: str | None = setting(None, "The count cache. Unset: in the user's cache folder.")
    image_folder: str | None = setting(None, "Where relative image paths start. Unset: at each file's own folder.")
    skip_bad_rows: bool = setting(False, "List bad rows in a rejects file, instead of stopping.")


def rejects_path(output: Path) -> Path:
    return output.with_name(f"{output.stem}.rejects.jsonl")


def _write_line(file: BinaryIO, value: Any) -> None:
    file.write(json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")


class _Rejects:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.count = file, 0

    def __call__(self, faults: Sequence[Fault]) -> None:
        for (source, start, end), line, reason in faults:
            text = source.read(start, end).decode(errors="replace").strip("\ufeff\r\n")
            _write_line(self.file, {"file": str(source.path), "line": line, "reason": reason, "text": text})
        if not self.count:
            logger.warning(f"Skipping bad rows. The first is {faults[0]}")
        self.count += len(faults)


def _sample(index: Index, number: int) -> dict[str, Any]:
    """With absolute image paths, so that it holds wherever the packs are."""
    row, file = index.read(number)
    return standard_row(row, file.folder)


def _write_packs(index: Index, packs: Packs, file: BinaryIO) -> None:
    lengths = index.rows["tokens"]
    for number in progress(range(len(packs)), len(packs), "Writing", "packs"):
        edges = offsets(lengths[packs[number]].tolist())
        samples = [_sample(index, member) for member in packs[number].tolist()]
        _write_line(file, {"packed_samples": samples, "cu_seqlens": edges, "total_tokens": edges[-1]})


def _count(
    files: Sequence[JsonLines], processor: ChatProcessor, output: Path, settings: PackSettings
) -> tuple[Index, int]:
    """The good rows, and how many were skipped."""
    cache = Path(settings.count_output_dir).expanduser() if settings.count_output_dir else default_cache()
    counter = Counter(processor, cache=cache, threads=settings.threads_per_process)
    arguments = files, counter, settings.num_processes, settings.pack_length
    if not settings.skip_bad_rows:
        return build_index(*arguments, stop_at("Mend these rows, or leave them out with --skip-bad-rows.")), 0
    with replacing(rejects_path(output)) as temporary, temporary.open("wb") as file:
        rejects = _Rejects(file)
        return build_index(*arguments, rejects), rejects.count


def pack(processor: ChatProcessor, input_list: Path, output: Path, settings: PackSettings) -> Report:
    """`output` appears whole or not at all, and is the same for any number of processes."""
    paths = read_list(input_list)
    require(not output.is_dir(), f"--output {output} is a folder. Give the name of a file.")
    inputs = {path.resolve() for path in (input_list, *paths)}
    for path in (output, rejects_path(output)):
        require(path.resolve() not in inputs, f"{path} is one of the inputs. Choose another --output.")
    stamps = list(map(stamp, paths))
    image_folder = Path(settings.image_folder).expanduser().absolute() if settings.image_folder else None
    require(image_folder is None or image_folder.is_dir(), f"--image-folder {image_folder} is not a folder.")
    # The output is opened first, so that a bad path fails before the counting.
    with replacing(output) as temporary, temporary.open("wb") as file:
        sources = [JsonLines.open(path, image_folder) for path in paths]
        index, rejected = _count(sources, processor, output, settings)
        skipped = f" {rejects_path(output)} says why." if rejected else ""
        require(len(index), f"The files of {input_list} hold no usable sample.{skipped}")
        lengths = index.rows["tokens"].astype(np.int64)
        packs = pack_lengths(lengths, settings.pack_length, settings.seed, settings.method)
        _write_packs(index, packs, file)
        for path, before in zip(paths, stamps, strict=True):
            require(stamp(path) == before, f"{path} changed while it was being packed. Run again.")
    if not rejected:
        rejects_path(output).unlink(missing_ok=True)  # or an earlier run's would pass for this one's
    return Report(lengths, len(packs), settings.pack_length, index.cached_rows, rejected, index.unused_keys)


def verify(path: Path, processor: ChatProcessor | None, limit: int | None, settings: PackSettings) -> Index:
    """Checks every pack and image, and with a processor counts every sample again. It uses no cache."""
    counter = Counter(processor, reads_packs=True, threads=settings.threads_per_process)
    stop = stop_at("Make the file again with `paddle-embodied pack`.")
    index = build_index([JsonLines.open(path.absolute())], counter, settings.num_processes, limit, stop)
    require(len(index), f"{path} holds no packs.")
    return index

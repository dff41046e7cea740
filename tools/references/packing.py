"""Counts 200 varied samples with transformers' processors and with ours, times both, and stores their counts.

SmolVLM2's files come from the hub. The other two models are stand-ins, and so is a second SmolVLM2 for the tests.
"""

import tempfile
import time
import zlib
from pathlib import Path

from chat_inputs import SMOLVLM2, inputs, open_processor
from huggingface_hub import snapshot_download

# isort: split
# `common` puts the hub offline, which only counts before the hub's library is imported.
from common import store

from paddle_embodied.packing.counting import Counter
from paddle_embodied.packing.index import build_index, stop_at
from paddle_embodied.packing.lines import JsonLines
from paddle_embodied.packing.processor import ChatProcessor
from unittests.packing.cases import STAND_INS, varied_samples, write_model, write_rows


def compare(name: str, model: Path, samples: list[dict], files: list[Path]) -> dict[str, list[int]]:
    """Each of `files` holds one sample, so that we read every header as often as they do."""
    theirs, ours = open_processor(model, "torchvision"), ChatProcessor.load(model)
    started = time.process_time()
    tokens = [inputs(theirs, row)["input_ids"][0].numpy() for row in samples]
    slow, started = time.process_time() - started, time.process_time()
    counts = build_index(list(map(JsonLines.open, files)), Counter(ours), 1, None, stop_at("")).rows["tokens"]
    fast = time.process_time() - started
    equal = sum(len(ids) == count for ids, count in zip(tokens, counts, strict=True))
    print(f"{name}: {equal} of {len(samples)} equal; {slow:.1f} against {fast:.2f} CPU s, {slow / fast:.0f} times")
    assert equal == len(samples)
    return {f"{name}/counts": list(map(len, tokens)), f"{name}/checksums": [zlib.crc32(ids) for ids in tokens]}


def main(folder: Path) -> None:
    samples, arrays = varied_samples(folder), {}
    files = [write_rows(folder / f"{number}.jsonl", [row]) for number, row in enumerate(samples)]
    compare(SMOLVLM2, Path(snapshot_download(SMOLVLM2, allow_patterns=["*.json", "*.txt"])), samples, files)
    # A quarter of the side everywhere gives the same tiles at a sixteenth of the work.
    small = {"smolvlm": {"size": {"longest_edge": 512}, "max_image_size": {"longest_edge": 128}}}
    for model in STAND_INS:
        arrays |= compare(model, write_model(folder / model, model, **small.get(model, {})), samples, files)
    store("packing", arrays, changes=small)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

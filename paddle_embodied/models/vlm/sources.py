"""The rows that a run trains on: those of a file, or made-up ones."""

import functools
from dataclasses import dataclass

import numpy as np
from PIL import Image

from paddle_embodied.core.config import DummyConfig, RunConfig
from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Draw, Sample, SampleSource, seeded
from paddle_embodied.models.vlm.config import VlmDataConfig
from paddle_embodied.packing.conversations import Conversation, Turn
from paddle_embodied.packing.counting import Counter, default_cache
from paddle_embodied.packing.processor import ChatProcessor
from paddle_embodied.packing.row_formats import PLACEHOLDER
from paddle_embodied.packing.rows import FileRows, Row, hold_out_rows, open_rows

_COLOURS = ("red", "green", "blue", "yellow", "black", "white")
_WORDS = ("what", "colour", "is", "this", "tell", "me", "please", "now")


@dataclass(frozen=True)
class DummyRows:
    """Packs of one to three conversations that ask for the colours of plain images. Some have no image."""

    numbers: range
    shape: DummyConfig

    def __len__(self) -> int:
        return len(self.numbers)

    def cost(self, index: int, draw: Draw) -> float:
        return 1.0 + self.numbers[index] % 3

    def _conversation(self, rng: np.random.Generator) -> Conversation:
        colours = rng.choice(_COLOURS, rng.integers(self.shape.cameras + 1)).tolist()
        question = " ".join(rng.choice(_WORDS, rng.integers(min(self.shape.words), max(self.shape.words) + 1)))
        answer = f"I see {' and '.join(colours) or 'nothing'}."
        images = tuple(Image.new("RGB", self.shape.image_size[::-1], colour) for colour in colours)
        return Conversation((Turn("user", PLACEHOLDER * len(images) + question), Turn("assistant", answer)), images)

    def load(self, index: int, draw: Draw) -> Sample:
        number = self.numbers[index]
        conversations = [self._conversation(seeded(number, place, "dummy")) for place in range(1 + number % 3)]
        return Sample(extras={"row": Row(conversations, f"Dummy row {number}")})

    def part(self, rows: slice) -> "DummyRows":
        return DummyRows(self.numbers[rows], self.shape)


def open_sources(config: RunConfig, processor: ChatProcessor) -> tuple[SampleSource, SampleSource | None]:
    training, data, held = config.training, config.data, config.training.validation_episodes
    assert isinstance(data, VlmDataConfig)
    require(
        training.dataset_format in ("auto", "jsonl", "dummy"),
        f"vlm trains on conversation JSONL, not {training.dataset_format}. Leave --dataset-format out.",
    )
    require(not (held and data.validation_path), "Give --validation-episodes or data.validation_path, not both.")
    require(
        training.dataset_format != "dummy" or not training.dataset_path,
        "--dataset-format dummy makes its own rows. Leave it or --dataset-path out.",
    )
    counter = functools.partial(Counter, processor, cache=default_cache())
    options = counter, training.num_workers, data.max_row_tokens, "data.max_row_tokens"
    rows: DummyRows | FileRows = DummyRows(range(training.num_samples), data.dummy)
    if training.dataset_format != "dummy":
        require(training.dataset_path, "Give a packed or raw JSONL file as --dataset-path, or --dataset-format dummy.")
        rows = open_rows(str(training.dataset_path), *options)
    if data.validation_path:
        return rows, open_rows(data.validation_path, *options)
    return hold_out_rows(rows, held)

"""The FAST tokenizer (arXiv 2501.09747): a chunk's cosine coefficients, rounded, and merged by byte-level BPE.

It reads and writes the files of `physical-intelligence/fast`, and runs none of the code that lies beside them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import read_json, write_json
from paddle_embodied.core.hub import locate

_CODES, _SETTINGS = "tokenizer.json", "processor_config.json"
_BYTES = 256
_LAST_VALUE = 0xD7FF  # values are read as code points, and the ones after this are no characters
_MARGIN = 64  # room below the lowest value that fitting has seen


def _coefficients(chunk: np.ndarray, scale: float) -> np.ndarray:
    """All columns' lowest frequency comes first."""
    from scipy import fft

    return np.rint(fft.dct(chunk, axis=0, norm="ortho") * scale).ravel()


def _as_text(coefficients: np.ndarray, lowest: int) -> str:
    return "".join(map(chr, np.clip(coefficients - lowest, 0, _LAST_VALUE).astype(int).tolist()))


@dataclass(frozen=True)
class FastTokenizer:
    """A chunk is [steps, columns], scaled to about -1..1."""

    merges: Any  # a `tokenizers.Tokenizer`
    scale: float
    lowest: int  # the rounded coefficient that becomes code point 0

    @property
    def vocab_size(self) -> int:
        return int(self.merges.get_vocab_size())

    def encode(self, chunk: np.ndarray) -> list[int]:
        return list(self.merges.encode(_as_text(_coefficients(chunk, self.scale), self.lowest)).ids)

    def decode(self, codes: Sequence[int], steps: int, columns: int) -> np.ndarray:
        from scipy import fft

        values = np.array(list(map(ord, self.merges.decode(list(codes))))) + self.lowest
        require(len(values) == steps * columns, f"These FAST codes hold {len(values)} values, not {steps * columns}.")
        return fft.idct(values.reshape(steps, columns) / self.scale, axis=0, norm="ortho")

    @classmethod
    def fit(cls, chunks: Sequence[np.ndarray], vocab_size: int = 1024, scale: float = 10.0) -> Self:
        """Every byte is in the vocabulary, so a value that the chunks lack is still encoded."""
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

        require(vocab_size >= _BYTES, f"A FAST vocabulary needs at least {_BYTES} codes, not {vocab_size}.")
        require(0 < scale < np.inf, f"The FAST scale must be above 0, not {scale}.")
        rounded = [_coefficients(chunk, scale) for chunk in chunks]
        lowest = int(min(values.min() for values in rounded)) - _MARGIN
        merges = Tokenizer(models.BPE())
        merges.pre_tokenizer, merges.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size, min_frequency=2, initial_alphabet=alphabet, show_progress=False
        )
        merges.train_from_iterator([_as_text(values, lowest) for values in rounded], trainer)
        return cls(merges, scale, lowest)

    @classmethod
    def load(cls, source: str) -> Self:
        """A folder or hub name."""
        from tokenizers import Tokenizer

        folder = locate(source, "FAST tokenizer", (_CODES, _SETTINGS))
        for name in (_CODES, _SETTINGS):
            require((folder / name).is_file(), f"{source} has no {name}. Make one with `paddle-embodied fit-fast`.")
        settings = read_json(folder / _SETTINGS)
        try:
            return cls(Tokenizer.from_file(str(folder / _CODES)), float(settings["scale"]), int(settings["min_token"]))
        except Exception as error:  # the library raises the bare class
            raise UserError(f"{source} is not a FAST tokenizer ({error!r}).") from None

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.merges.save(str(folder / _CODES))
        write_json(folder / _SETTINGS, {"scale": self.scale, "min_token": self.lowest, "vocab_size": self.vocab_size})
        write_json(folder / "tokenizer_config.json", {"clean_up_tokenization_spaces": False})

"""Tokenizers behind one small interface."""

import re
import zlib
from pathlib import Path
from typing import Any, Protocol

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import locate, read_json

TOKENIZER_FILES = ("tokenizer*", "*.model", "vocab.*", "merges.txt", "*_map.json", "added_tokens.json", "chat_templ*")


class Tokenizer(Protocol):
    def encode(self, text: str, special_tokens: bool = True) -> list[int]: ...

    def save(self, folder: Path) -> None:
        """Writes what `load_tokenizer(folder)` needs, if anything."""


class BuiltinTokenizer:
    """For models trained from scratch. The numbers 0-255 have their own ids; other words and marks are hashed."""

    START = 1
    FIRST_NUMBER = 16  # ids below are left to the families' special tokens
    FIRST_WORD = FIRST_NUMBER + 256
    _PIECES = re.compile(r"-?\d+|[a-z']+|\S")

    def __init__(self, vocab_size: int) -> None:
        require(vocab_size >= 512, f"The builtin tokenizer needs a vocabulary of 512 or more, not {vocab_size}.")
        self.vocab_size = vocab_size

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return [self.START] * special_tokens + [self._id(piece) for piece in self._PIECES.findall(text.lower())]

    def _id(self, piece: str) -> int:
        if piece.isdecimal() and len(piece) <= 3 and int(piece) < 256:
            return self.FIRST_NUMBER + int(piece)
        return self.FIRST_WORD + zlib.crc32(piece.encode(errors="replace")) % (self.vocab_size - self.FIRST_WORD)

    def save(self, folder: Path) -> None:
        """It has no files."""


class FileTokenizer:
    """A Hugging Face `tokenizer.json`."""

    def __init__(self, path: Path) -> None:
        import tokenizers

        try:
            self.backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises the bare class
            raise UserError(f"{path} is not a tokenizer: {error}") from None
        self.backend.no_padding()
        self.backend.no_truncation()
        self.vocab_size = self.backend.get_vocab_size()

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=special_tokens).ids)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.backend.save(str(folder / "tokenizer.json"))


class PaddleNLPTokenizer:
    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.vocab_size = len(backend)

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return list(self.backend(text, add_special_tokens=special_tokens)["input_ids"])

    def save(self, folder: Path) -> None:
        self.backend.save_pretrained(str(folder))


def load_tokenizer(source: Any, vocab_size: int) -> Tokenizer:
    """`builtin`, a folder, a file, a hub name or a PaddleNLP tokenizer, for a model with `vocab_size` embeddings."""
    if source == "builtin":
        return BuiltinTokenizer(vocab_size)
    tokenizer: FileTokenizer | PaddleNLPTokenizer
    if hasattr(source, "save_pretrained"):
        tokenizer = PaddleNLPTokenizer(source)
    else:
        path = locate(source, "tokenizer", TOKENIZER_FILES)
        file = path if path.is_file() else path / "tokenizer.json"
        tokenizer = FileTokenizer(file) if file.exists() else _from_paddlenlp_folder(path)
    require(
        tokenizer.vocab_size <= vocab_size,
        f"The tokenizer has {tokenizer.vocab_size} tokens and the model only {vocab_size}. "
        "Set --tokenizer-path to this model's tokenizer.",
    )
    return tokenizer


def _from_paddlenlp_folder(folder: Path) -> PaddleNLPTokenizer:
    missing = f"{folder} has no tokenizer.json. Give a folder that has, or a PaddleNLP one with the [paddlenlp] extra."
    require((folder / "tokenizer_config.json").exists(), missing)
    try:
        from paddlenlp import transformers
    except ImportError:
        raise UserError(missing) from None
    # Looked up by name: AutoTokenizer would follow the folder's `auto_map` to code.
    name = str(read_json(folder / "tokenizer_config.json").get("tokenizer_class"))
    require("Tokenizer" in name and hasattr(transformers, name), f"{folder} asks for {name}, which PaddleNLP lacks.")
    return PaddleNLPTokenizer(getattr(transformers, name).from_pretrained(str(folder)))

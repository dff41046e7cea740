"""Tokenizers behind one small interface."""

import abc
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import read_json
from paddle_embodied.core.hub import locate

TOKENIZER_FILES = ("tokenizer*", "*.model", "vocab.*", "merges.txt", "*_map.json", "added_tokens.json", "chat_templ*")
CANNOT_WRITE = "model.tokenizer=builtin hashes words, so its model cannot write text. Train with model.tokenizer=bytes."


class Tokenizer(Protocol):
    def encode(self, text: str, special_tokens: bool = True) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def save(self, folder: Path) -> None:
        """Writes what `load_tokenizer(folder)` needs, if anything."""


class BuiltinTokenizer:
    """For models trained from scratch. The numbers 0-255 have their own ids; other words and marks are hashed."""

    START, END = 1, 2
    FIRST_NUMBER = 16  # ids below are left to the families' special tokens
    FIRST_WORD = FIRST_NUMBER + 256
    _PIECES = re.compile(r"-?\d+|[a-z']+|\S")

    def __init__(self, vocab_size: int) -> None:
        require(vocab_size >= 512, f"The builtin tokenizer needs a vocabulary of 512 or more, not {vocab_size}.")
        self.vocab_size = vocab_size

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        tokens = [self._id(piece) for piece in self._PIECES.findall(text.lower())]
        return [self.START, *tokens] if special_tokens else tokens

    def _id(self, piece: str) -> int:
        if piece.isdecimal() and len(piece) <= 3 and int(piece) < 256:
            return self.FIRST_NUMBER + int(piece)
        return self.FIRST_WORD + zlib.crc32(piece.encode(errors="replace")) % (self.vocab_size - self.FIRST_WORD)

    def decode(self, tokens: Sequence[int]) -> str:
        raise UserError(CANNOT_WRITE)

    def save(self, folder: Path) -> None:
        """It has no files."""


class ByteTokenizer(BuiltinTokenizer):
    """For models that are trained from scratch and write text. Each byte of UTF-8 has the id of that number."""

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        tokens = [self.FIRST_NUMBER + byte for byte in text.encode(errors="replace")]
        return [self.START, *tokens] if special_tokens else tokens

    def decode(self, tokens: Sequence[int]) -> str:
        data = bytes(token - self.FIRST_NUMBER for token in tokens if self.FIRST_NUMBER <= token < self.FIRST_WORD)
        return data.decode(errors="replace")


class _LibraryTokenizer(abc.ABC):
    """A tokenizer whose ids are checked against the rows of a model's embedding.

    Added tokens may lie past the last row, as PaliGemma's `<image>` does. Only a text that has one is refused.
    """

    def __init__(self, size: int, added: Mapping[int, str], embedding_rows: int) -> None:
        self.vocab_size, self._added, self._embedding_rows = size, added, embedding_rows
        require(
            all(token in added for token in range(embedding_rows, size)),
            f"The tokenizer has {size} tokens and the model only {embedding_rows}. "
            "Set --tokenizer-path to this model's tokenizer.",
        )

    @abc.abstractmethod
    def _ids(self, text: str, special_tokens: bool) -> list[int]: ...

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        tokens = self._ids(text, special_tokens)
        highest = max(tokens, default=0)
        if highest >= self._embedding_rows:
            raise UserError(
                f"The text {text[:80]!r} yields the token {self._added.get(highest, highest)!r}, and the model has no "
                f"embedding for it (id {highest}, of {self._embedding_rows} rows). Take it out of the instruction, or "
                "set --tokenizer-path to this model's tokenizer."
            )
        return tokens


class FileTokenizer(_LibraryTokenizer):
    """A Hugging Face `tokenizer.json`."""

    def __init__(self, path: Path, embedding_rows: int) -> None:
        import tokenizers

        try:
            self.backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises the bare class
            raise UserError(f"{path} is not a tokenizer: {error}") from None
        self.backend.no_padding()
        self.backend.no_truncation()
        added = {index: token.content for index, token in self.backend.get_added_tokens_decoder().items()}
        super().__init__(self.backend.get_vocab_size(), added, embedding_rows)

    def _ids(self, text: str, special_tokens: bool) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=special_tokens).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend.decode(list(tokens)))

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.backend.save(str(folder / "tokenizer.json"))


class PaddleNLPTokenizer(_LibraryTokenizer):
    def __init__(self, backend: Any, embedding_rows: int) -> None:
        self.backend = backend
        added = {index: token for token, index in backend.get_added_vocab().items()}
        super().__init__(len(backend), added, embedding_rows)

    def _ids(self, text: str, special_tokens: bool) -> list[int]:
        return list(self.backend(text, add_special_tokens=special_tokens)["input_ids"])

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend.decode(list(tokens), skip_special_tokens=True))

    def save(self, folder: Path) -> None:
        self.backend.save_pretrained(str(folder))


def end_token(tokenizer: Tokenizer) -> int:
    """The one that ends an answer."""
    if isinstance(tokenizer, FileTokenizer):
        names = ("<eos>", "<end_of_utterance>", "<|im_end|>", "</s>", "<|endoftext|>")
        found = [token for token in map(tokenizer.backend.token_to_id, names) if token is not None]
        require(found, f"The tokenizer has no token to end an answer with. It needs one of: {', '.join(names)}.")
        return int(found[0])
    return int(tokenizer.backend.eos_token_id) if isinstance(tokenizer, PaddleNLPTokenizer) else BuiltinTokenizer.END


def load_tokenizer(source: Any, vocab_size: int) -> Tokenizer:
    """`builtin`, `bytes`, a path, a hub name or a PaddleNLP tokenizer, for a model with `vocab_size` embeddings."""
    if source == "bytes":
        return ByteTokenizer(vocab_size)
    if source == "builtin":
        return BuiltinTokenizer(vocab_size)
    if hasattr(source, "save_pretrained"):
        return PaddleNLPTokenizer(source, vocab_size)
    try:
        path = locate(source, "tokenizer", TOKENIZER_FILES)
    except UserError as error:  # a policy's folder may have named it
        raise type(error)(f"{error} model.tokenizer sets another place for it.") from None
    file = path if path.is_file() else path / "tokenizer.json"
    if file.exists():
        return FileTokenizer(file, vocab_size)
    return PaddleNLPTokenizer(_from_paddlenlp_folder(path), vocab_size)


def _from_paddlenlp_folder(folder: Path) -> Any:
    missing = f"{folder} has no tokenizer.json. Give a folder that has, or a PaddleNLP one with the [paddlenlp] extra."
    require((folder / "tokenizer_config.json").exists(), missing)
    try:
        from paddlenlp import transformers
    except ImportError:
        raise UserError(missing) from None
    # Looked up by name: AutoTokenizer would follow the folder's `auto_map` to code.
    name = str(read_json(folder / "tokenizer_config.json").get("tokenizer_class"))
    require("Tokenizer" in name and hasattr(transformers, name), f"{folder} asks for {name}, which PaddleNLP lacks.")
    return getattr(transformers, name).from_pretrained(str(folder))

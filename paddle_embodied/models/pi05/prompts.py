"""The text that π0.5 reads: the instruction, and the state written as numbers."""

import abc
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from paddle_embodied.core import advantage
from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.core.text import FileTokenizer, Tokenizer
from paddle_embodied.models.pi05.config import Pi05Config, PiConfig
from paddle_embodied.transforms.vectors import pad_columns

Config = TypeVar("Config", bound=PiConfig)
_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


def _clean(instruction: str) -> str:
    return instruction.strip().replace("_", " ").replace("\n", " ")


def _bins(state: np.ndarray) -> str:
    """Each number of the scaled state is written as one of 256 bins between -1 and 1. Below -1 it is written as -1."""
    return " ".join(str(cell) for cell in np.digitize(state, _BIN_EDGES) - 1)


def prompt(instruction: str, state: np.ndarray | None) -> str:
    if state is None:
        return f"Task: {_clean(instruction)};\nAction: "
    return f"Task: {_clean(instruction)}, State: {_bins(state)};\nAction: "


def dialogue_prompt(instruction: str, state: np.ndarray | None) -> str:
    return f"User: {instruction}\n" if state is None else f"User: {instruction}, State: {_bins(state)};\n"


def _require_start_token(tokenizer: Tokenizer) -> None:
    """Gemma has seen no text without `<bos>`, and we rely on the tokenizer's own file to put it first."""
    if not isinstance(tokenizer, FileTokenizer):
        return
    start = tokenizer.backend.token_to_id("<bos>")
    require(
        start is None or tokenizer.encode("Task")[:1] == [start],
        "The tokenizer has a <bos> token but does not start a text with it, which Gemma needs. Its tokenizer.json was "
        "probably saved with add_bos_token off. Set --tokenizer-path to an unchanged google/paligemma-3b-pt-224.",
    )


def bare_tokens(tokenizer: Tokenizer, instruction: str) -> list[int]:
    """openpi's prompt without a state. The newline is encoded apart, so that it cannot merge with the last word."""
    return tokenizer.encode(_clean(instruction)) + tokenizer.encode("\n", special_tokens=False)


@dataclass(frozen=True)
class Prompting(Transform, Generic[Config]):
    tokenizer: Tokenizer
    config: Config

    def __post_init__(self) -> None:
        _require_start_token(self.tokenizer)

    @abc.abstractmethod
    def tokens(self, instruction: str, sample: Sample) -> list[int]: ...

    def tokens_of(self, sample: Sample) -> list[int]:
        task, label = advantage.split(sample.instruction)
        return self.tokens((sample.extras.get("subtask") or task) + label, sample)

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        tokens = self.tokens_of(sample)
        require(
            len(tokens) <= self.config.max_text_tokens,
            f"The prompt for '{sample.instruction[:60]}' has {len(tokens)} tokens. Raise model.max_text_tokens "
            f"({self.config.max_text_tokens}), which costs nothing for shorter prompts.",
        )
        return sample.with_extras(tokens=tokens)


class Tokenize(Prompting[Pi05Config]):
    def tokens(self, instruction: str, sample: Sample) -> list[int]:
        state = None
        if self.config.state_in_prompt and sample.state is not None:
            state = pad_columns(sample.present_state, max(sample.state.shape[1], self.config.prompt_state_dim))
        if self.config.prompt_format == "dialogue":
            return self.tokenizer.encode(dialogue_prompt(instruction, state))
        if self.config.prompt_format == "openpi" and state is None:
            return bare_tokens(self.tokenizer, instruction)
        return self.tokenizer.encode(prompt(instruction, state))

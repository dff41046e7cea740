"""From a raw sample to what GR00T sees: the prompt's tokens, and the padded state and actions."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.core.text import BuiltinTokenizer, Tokenizer
from paddle_embodied.models._groot.config import GrootConfig
from paddle_embodied.transforms.vectors import pad_columns

IMAGE = -1  # stands for an image token among a prompt's ids
_MARKER = re.compile(r"<\|(\w+)\|>")

# Takes the instruction and each view's number of tokens. Returns the prompt, as pieces of text and lists of ids.
Template = Callable[[str, Sequence[int]], Sequence[str | list[int]]]


def token_grids(sample: Sample, token_side: int) -> list[tuple[int, int]]:
    return [(view.shape[1] // token_side, view.shape[2] // token_side) for view in sample.images.values()]


@dataclass(frozen=True)
class WritePrompt(Transform):
    tokenizer: Tokenizer
    template: Template
    config: GrootConfig
    token_side: int

    def __post_init__(self) -> None:
        texts = [piece for piece in self.template("", [1]) if isinstance(piece, str)]
        for marker in _MARKER.finditer("".join(texts)):
            require(
                len(self._ids(marker[0])) == 1,
                f"The tokenizer has no token {marker[0]}. Set --tokenizer-path to a Qwen3 tokenizer.",
            )

    def _ids(self, piece: str | list[int]) -> list[int]:
        if not isinstance(piece, str):
            return piece
        if isinstance(self.tokenizer, BuiltinTokenizer):  # it would make a token of each sign in a marker
            piece = _MARKER.sub(lambda marker: f" {marker[1].replace('_', '')} ", piece)
        return self.tokenizer.encode(piece, special_tokens=False)

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        text = sample.instruction or self.config.default_instruction
        if self.config.formalize_language:
            text = re.sub(r"[^\w\s]", "", text.lower())
        pieces = self.template(text, [rows * columns for rows, columns in token_grids(sample, self.token_side)])
        return sample.with_extras(tokens=np.array([token for piece in pieces for token in self._ids(piece)]))


@dataclass(frozen=True)
class PadChunk(Transform):
    """Pads the state and the actions with zeros. Afterwards, `action_valid` marks the steps that the loss counts."""

    real: tuple[int, int]  # the robot's steps and columns
    padded: tuple[int, int]  # the model's
    state_width: int
    mask_past_end: bool

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        state = np.zeros((1, 0), np.float32) if sample.state is None else sample.state
        return sample.replace(state=pad_columns(state, self.state_width))

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        steps, columns = self.real
        valid, actions = np.zeros(self.padded[0], bool), np.zeros(self.padded, np.float32)
        valid[:steps] = sample.action_valid if self.mask_past_end else True
        actions[valid, :columns] = sample.targets[valid[:steps]]
        return sample.replace(actions=actions, action_valid=valid)

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        return actions[: self.real[0], : self.real[1]]

"""Conversations as tokens, in the form of LeRobot's `fineart_vla`: "User: QUESTION\\nAssistant: ANSWER<eos>\\n".

A conversation's images come before all of its text. What is given is seen both ways, and what is learnt is causal.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from paddle_embodied.core.ranges import Span
from paddle_embodied.core.settings import setting
from paddle_embodied.core.text import Tokenizer, end_token
from paddle_embodied.packing.conversations import Turn
from paddle_embodied.packing.row_formats import PLACEHOLDER


@dataclass(frozen=True)
class TextSettings:
    head: bool = setting(False, "Keep the language model's output layer. Conversations and subtasks turn it on.")
    weight: float = setting(1.0, "Of the text loss.", least=0, inherit=False)
    z_loss: float = setting(1e-4, "Of the square of the logits' log-sum-exp, inside that loss.", least=0, inherit=False)
    logit_rows: int = setting(256, "Tokens whose logits are held at one time.", least=1, inherit=False)
    max_row_tokens: int = setting(32_768, "A longer pack or conversation is an error.", least=1, inherit=False)


class Transcript(NamedTuple):
    tokens: list[int]
    is_answer: list[bool]


def transcribe(turns: Sequence[Turn], tokenizer: Tokenizer) -> Transcript:
    """If the user speaks last, it ends where the answer is to start."""
    tokens: list[int] = []
    is_answer: list[bool] = []

    def append(new: list[int], is_learnt: bool) -> None:
        tokens.extend(new)
        is_answer.extend([is_learnt] * len(new))

    given = ""
    for turn in turns:
        if turn.role != "assistant":
            given += f"{turn.role.capitalize()}: {turn.text.replace(PLACEHOLDER, '').strip()}\n"
            continue
        append(tokenizer.encode(f"{given}Assistant:", special_tokens=not tokens), False)
        append([*tokenizer.encode(f" {turn.text}", special_tokens=False), end_token(tokenizer)], True)
        given = "\n"
    if turns[-1].role != "assistant":
        append(tokenizer.encode(f"{given}Assistant:", special_tokens=not tokens), False)
    return Transcript(tokens, is_answer)


def attention_spans(is_causal: Sequence[bool] | np.ndarray, start: int) -> list[Span]:
    """For one sequence that begins at row `start`. Each causal token opens a block, which the tokens after it join.
    A block sees itself and all before it."""
    edges = sorted({0, *np.flatnonzero(is_causal).tolist(), len(is_causal)})
    spans: list[Span] = []
    for first, end in zip(edges, edges[1:], strict=False):
        is_single = end - first == 1
        if is_single and spans and spans[-1].causal:
            spans[-1] = spans[-1]._replace(q_end=start + end, k_end=start + end)
        else:
            spans.append(Span(start + first, start + end, start, start + end, is_single))
    return spans


@dataclass(frozen=True)
class TokenTargets:
    rows: Any  # those that come just before a token that is learnt
    tokens: Any
    weights: Any

    @classmethod
    def of(cls, pieces: Iterable[tuple[np.ndarray, np.ndarray, float]]) -> Self | None:
        """Each piece has the rows of some learnt tokens, those tokens, and the weight of each. None without any."""
        listed = [piece for piece in pieces if len(piece[0])]
        if not listed:
            return None
        rows, tokens = (np.concatenate([piece[index] for piece in listed]).astype(np.int64) for index in (0, 1))
        return cls(
            rows - 1, tokens, np.concatenate([np.full(len(own), weight, np.float32) for own, _, weight in listed])
        )


def answer_targets(extras: Iterable[Any], text_starts: Iterable[int], weight: float) -> TokenTargets | None:
    """`extras` are those of each sequence's sample, and `text_starts` the rows where their texts begin."""
    pieces = []
    for own, start in zip(extras, text_starts, strict=True):
        places = np.flatnonzero(own.get("is_answer", ()))
        pieces.append((start + places, np.array(own["tokens"])[places], weight))
    return TokenTargets.of(pieces)

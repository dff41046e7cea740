"""The base of the families that can learn conversations beside robot episodes."""

import abc
import dataclasses
import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.family import Family
from paddle_embodied.core.model import Config
from paddle_embodied.core.processors import CONVERSATIONS, EPISODES, CoTrainingProcessor
from paddle_embodied.core.sample import Draw, Sample
from paddle_embodied.core.text import Tokenizer, end_token
from paddle_embodied.models._text.transcripts import TextSettings, transcribe
from paddle_embodied.packing.conversations import Conversation, Turn
from paddle_embodied.packing.counting import Counter
from paddle_embodied.packing.images import load_image
from paddle_embodied.packing.lines import BadRow
from paddle_embodied.packing.rows import FileRows, open_rows
from paddle_embodied.transforms.images import fit_inside, resize


@dataclass(frozen=True)
class _TranscriptCounter(Counter):
    """A pack may have been counted for any model. Tokens lie end to end here, so its stated lengths do not matter."""

    tokenizer: Tokenizer | None = None
    image_tokens: int = 0

    def count(self, samples: Sequence[Conversation], stated: Sequence[int] | None, plans: dict[str, Any]) -> int:
        assert self.tokenizer is not None
        try:
            text = sum(len(transcribe(sample.turns, self.tokenizer).tokens) for sample in samples)
        except UserError as error:
            raise BadRow(str(error).rstrip(".")) from None
        return text + self.image_tokens * sum(len(sample.images) for sample in samples)


class TextFamily(Family[Config], CoTrainingProcessor):
    """Its config has `text` settings. Its policy has `greedy_tokens(observations, barred)`."""

    sample_kinds = (EPISODES, CONVERSATIONS)

    @property
    def text(self) -> TextSettings:
        return self.config.text  # type: ignore[attr-defined]

    @property
    @abc.abstractmethod
    def image_side(self) -> int:
        """Each image is fitted into a square of this many pixels."""

    @property
    @abc.abstractmethod
    def image_tokens(self) -> int: ...

    @abc.abstractmethod
    def text_batch(self, sample: Sample) -> Any:
        """The observation batch of one sequence that has no actions."""

    @property
    def barred_tokens(self) -> range:
        """The ids that an answer never has."""
        return range(0)

    @classmethod
    def settings_for_text(cls, config: Config, subtasks: bool) -> Mapping[str, Any]:
        if subtasks:
            return super().settings_for_text(config, subtasks)
        require(
            not getattr(config, "train_expert_only", False),
            "Text trains the language model, and model.train_expert_only freezes that. Set it to false.",
        )
        return {"text": {"head": True}}

    def idle_settings(self) -> dict[str, bool]:
        """Warnings about settings that may do nothing, and whether each applies."""
        return {"model.text does nothing without a token loss.": not self.text.head and self.text != TextSettings()}

    def check_new_run(self) -> None:
        for warning, applies in self.idle_settings().items():
            if applies:
                logging.getLogger(__name__).warning(warning)

    def open_conversations(self, path: str, workers: int) -> FileRows:
        counter = functools.partial(_TranscriptCounter, None, tokenizer=self.tokenizer, image_tokens=self.image_tokens)
        rows = open_rows(path, counter, workers, self.text.max_row_tokens, "model.text.max_row_tokens")
        return dataclasses.replace(rows, cost_of_a_token=1 / self.image_tokens)  # an episode costs 1 for each view

    def as_text(self, turns: Sequence[Turn], images: Mapping[str, np.ndarray]) -> Sample:
        tokens, is_answer = transcribe(turns, self.tokenizer)
        return Sample(images, extras={"tokens": tokens, "is_answer": is_answer})

    def _as_sample(self, conversation: Conversation, where: str) -> Sample:
        images = {}
        for number, source in enumerate(conversation.images):
            try:
                pixels = np.asarray(load_image(source) if isinstance(source, str) else source)[None]
            except BadRow as fault:
                raise UserError(f"{where}: {fault}.") from None
            size = fit_inside(pixels.shape[1:3], self.image_side, self.image_side)  # type: ignore[arg-type]
            images[str(number)] = resize(pixels, *size, "bilinear_antialias")
        return self.as_text(conversation.turns, images)

    def sequences(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> list[tuple[Sample, Draw]]:
        """Each row becomes its conversations. A sequence that has `is_answer` among its extras has no actions."""
        found = []
        for sample, draw in zip(samples, draws, strict=True):
            row = sample.extras.get("row")
            own = [sample] if row is None else [self._as_sample(item, row.where) for item in row.conversations]
            found += [(sequence, draw) for sequence in own]
        return found

    def write(self, policy: Any, prompt: Sample, max_new_tokens: int) -> tuple[str, bool]:
        """The greedy text that follows the prompt, and whether it came to its end."""
        require(self.text.head, "This policy has learnt no text. Train it with conversations in data.mixture.")
        end, written = end_token(self.tokenizer), policy.greedy_tokens(self.text_batch(prompt), self.barred_tokens)
        tokens = list(itertools.takewhile(end.__ne__, itertools.islice(written, max_new_tokens)))
        return self.tokenizer.decode(tokens).strip(), len(tokens) < max_new_tokens

    def answer(self, policy: Any, conversation: Conversation, max_new_tokens: int) -> tuple[str, bool]:
        return self.write(policy, self._as_sample(conversation, "The prompt"), max_new_tokens)


def acts(sequence: Sample) -> bool:
    return "is_answer" not in sequence.extras

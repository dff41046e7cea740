"""A vision-language model as the trainer sees it. It learns from conversations, and has no robots."""

import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any

from paddle_embodied.core.config import RunConfig
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.model import Model
from paddle_embodied.core.processors import CONVERSATIONS, ConversationProcessor, Sources
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Draw, Sample
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models.vlm.config import VlmConfig, VlmDataConfig
from paddle_embodied.models.vlm.layouts import TransformersLayout
from paddle_embodied.models.vlm.processing import Prepared, VlmBatch, lay_out, prepare
from paddle_embodied.models.vlm.sources import open_sources
from paddle_embodied.packing.conversations import Conversation, check_lengths
from paddle_embodied.packing.image_rules import TileRule
from paddle_embodied.packing.lines import BadRow
from paddle_embodied.packing.processor import ChatProcessor
from paddle_embodied.packing.rows import Row


def _check_fit(processor: ChatProcessor, config: VlmConfig) -> None:
    where, rule, mend = processor.where, processor.rule, "Set --tokenizer-path to this model's folder."
    require(
        processor.model == config.architecture,
        f"{where} is the processor of {processor.model}, and the model is {config.architecture}. {mend}",
    )
    tokens = processor.tokenizer.get_vocab_size()
    require(tokens <= config.vocab_size, f"{where} has {tokens} tokens and the model only {config.vocab_size}. {mend}")
    if isinstance(rule, TileRule):
        what, theirs = "tile side and tokens", (rule.tile, rule.tokens_per_tile)
        ours = config.vision.image_size, config.vision.tokens // config.pixel_shuffle**2
    else:
        what, theirs = "patch and merge sizes", (rule.patch, rule.merge)
        ours = config.qwen_vision.patch, config.qwen_vision.merge
    require(theirs == ours, f"{where} has the {what} {theirs}, and the model {ours}. {mend}")


@register_model("vlm")
class Vlm(Model[VlmConfig], ConversationProcessor):
    sample_kinds = (CONVERSATIONS,)
    config_class = VlmConfig
    data_config_class = VlmDataConfig
    layouts = (TransformersLayout(),)

    @functools.cached_property
    def tokenizer(self) -> ChatProcessor:
        """The whole processor, so that a checkpoint also carries the chat template and the image settings."""
        source = self.tokenizer_source
        require(
            isinstance(source, str | os.PathLike),
            "vlm needs a chat template and image settings too. Set model.tokenizer to the model's folder.",
        )
        processor = ChatProcessor.load(source, self.config.images)
        _check_fit(processor, self.config)
        return processor

    def processor(self, kind: str) -> ConversationProcessor:
        return self

    def open_sources(self, config: RunConfig) -> Sources:
        try:
            self.tokenizer.end_of_answer()
        except BadRow as fault:
            raise UserError(f"{self.tokenizer.where} cannot be trained with: {fault}.") from None
        return open_sources(config, self.tokenizer)

    def build_policy(self) -> Any:
        from paddle_embodied.models.vlm.policy import VlmPolicy

        return VlmPolicy(self.config)

    def weight_map(self, policy: Any) -> WeightMap:
        from paddle_embodied.models.vlm.policy import weight_map

        return weight_map(policy)

    def _prepare_row(self, row: Row) -> list[Prepared]:
        try:
            prepared = [prepare(conversation, self.tokenizer, self.config) for conversation in row.conversations]
            if row.lengths is not None:
                check_lengths(row.lengths, [len(item.tokens) for item in prepared])
        except BadRow as fault:
            raise UserError(f"{row.where}: {fault}.") from None
        return prepared

    def collate(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> VlmBatch:
        return lay_out([item for sample in samples for item in self._prepare_row(sample.extras["row"])], self.config)

    def answer(self, policy: Any, conversation: Conversation, max_new_tokens: int) -> list[int]:
        """The greedy answer to a conversation in which the user speaks last, with its end token if that is reached."""
        (prompt,) = self._prepare_row(Row([conversation], "The prompt"))
        end, tokens = self.tokenizer.end_of_answer(), []
        for token in itertools.islice(policy.greedy_tokens(prompt), max_new_tokens):
            tokens.append(token)
            if token == end:
                break
        return tokens

"""Packs conversations, and talks to a model that was trained on them."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from paddle_embodied.api import policies
from paddle_embodied.core.errors import require
from paddle_embodied.core.layouts import RobotSettings
from paddle_embodied.core.processors import CoTrainingProcessor
from paddle_embodied.packing.conversations import Conversation, Turn
from paddle_embodied.packing.image_rules import ImageLimits
from paddle_embodied.packing.pipeline import PackSettings, pack, rejects_path, verify
from paddle_embodied.packing.processor import ChatProcessor
from paddle_embodied.packing.row_formats import PLACEHOLDER

__all__ = ["Chat", "ChatProcessor", "ImageLimits", "PackSettings", "pack", "rejects_path", "verify"]


class Chat:
    """Answers questions with a `vlm` or a co-trained policy: a run, checkpoint or export, or a transformers folder."""

    def __init__(self, source: policies.PathLike, settings: Sequence[str] = ()) -> None:
        """`settings` are such as `model.images.longest_edge=1024`."""
        origin, model = policies.open_stored(source, settings)
        kind = model.config.model_type
        writes = kind == "vlm" or getattr(getattr(model.config, "text", None), "head", False)
        require(writes, f"{source} is a {kind} model, which predicts actions. Use `paddle-embodied serve`.")
        require(origin.request.robot == RobotSettings(), "Text needs no robot. Leave the robot.* settings out.")
        self.family: Any = model
        self.processor: Any = self.family.tokenizer  # read before the weights, so that its faults show at once
        self.policy = policies.load_network(origin, model)

    def ask(
        self,
        prompt: str,
        images: Sequence[policies.PathLike] = (),
        system: str | None = None,
        max_new_tokens: int = 256,
    ) -> str:
        """The greedy answer. The images go where the prompt has `<image>`, or else before it."""
        require(max_new_tokens > 0, f"--max-new-tokens must be at least 1, not {max_new_tokens}.")
        if PLACEHOLDER not in prompt:
            prompt = f"{PLACEHOLDER}\n" * len(images) + prompt
        asked = Turn("user", prompt)
        require(
            asked.images == len(images),
            f"The prompt has {asked.images} {PLACEHOLDER} placeholders for {len(images)} images. Give one for each.",
        )
        turns = (asked,) if system is None else (Turn("system", system), asked)
        paths = tuple(os.path.expanduser(image) for image in images)
        text, is_finished = self._answer(Conversation(turns, paths), max_new_tokens)
        if not is_finished:
            logging.getLogger(__name__).warning(f"The answer is cut at --max-new-tokens {max_new_tokens}.")
        return text

    def _answer(self, conversation: Conversation, max_new_tokens: int) -> tuple[str, bool]:
        import paddle

        with paddle.no_grad():
            if isinstance(self.family, CoTrainingProcessor):
                return self.family.answer(self.policy, conversation, max_new_tokens)
            tokens = self.family.answer(self.policy, conversation, max_new_tokens)
        return self.processor.decode(tokens).strip(), tokens[-1] == self.processor.end_of_answer()

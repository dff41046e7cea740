"""The network: a vision tower, a decoder, and an output layer that never holds all logits."""

import functools
from collections.abc import Iterator

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied.backbones.patch_grids import Splice
from paddle_embodied.backbones.qwen3 import Qwen3Model
from paddle_embodied.backbones.qwen3_inputs import rotary_angles
from paddle_embodied.backbones.qwen3_vl import VISION_RENAMES, Qwen3Vision
from paddle_embodied.backbones.siglip import SmolVision
from paddle_embodied.core.family import ParallelPlan
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.layouts import transformers
from paddle_embodied.models.vlm.config import VlmConfig
from paddle_embodied.models.vlm.processing import Prepared, VlmBatch, lay_out
from paddle_embodied.nn.layers import Linear, freeze
from paddle_embodied.nn.naming import Renames, upstream_names
from paddle_embodied.nn.token_loss import summed_in_pieces
from paddle_embodied.ops.arrays import to_tensors


class Head(nn.Layer):
    """Computes the logits of `logit_rows` tokens at a time. They are not kept: the backward pass recomputes them."""

    def __init__(self, config: VlmConfig) -> None:
        super().__init__()
        self.rows = config.logit_rows
        self.lm_head = None if config.tie_embeddings else Linear(config.language.width, config.vocab_size, bias=False)

    def logits(self, x: Tensor, embedding: Tensor) -> Tensor:
        return paddle.matmul(x, embedding, transpose_y=True) if self.lm_head is None else self.lm_head(x)

    def _loss(self, x: Tensor, targets: Tensor, embedding: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.logits(x, embedding).astype("float32"), targets, reduction="sum")

    def forward(self, x: Tensor, targets: Tensor, embedding: Tensor | None) -> Tensor:
        """The summed cross-entropy. `embedding` is given if it is also the output layer."""
        return summed_in_pieces(functools.partial(self._loss, embedding=embedding), self.rows, x, targets)


class VlmPolicy(nn.Layer):
    def __init__(self, config: VlmConfig) -> None:
        super().__init__()
        self.config = config
        if config.architecture == "smolvlm":
            self.visual = SmolVision(config.vision, config.pixel_shuffle, config.language.width)
            tower, blocks = [self.visual.tower], ("visual.tower.layers.*", "language.layers.*")
        else:
            self.visual = Qwen3Vision(config.qwen_vision, config.language.width)
            tower = [self.visual.patch_embed, self.visual.pos_embed, self.visual.blocks]
            blocks = ("visual.blocks.*", "language.layers.*")
        self.language = Qwen3Model(config.language, config.vocab_size)
        self.head = Head(config)
        if config.freeze_vision_encoder:
            freeze(*tower)
        self.plan = ParallelPlan(
            # A tied embedding is used at both ends, so it stays whole through the step.
            units=blocks if config.tie_embeddings else (*blocks, "language.embed_tokens", "head"),
            recompute=blocks,
            lora_targets=tuple(
                f"language.layers.*.*.{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")
            ),
        )

    @property
    def tied_weight(self) -> Tensor | None:
        return self.language.embed_tokens.weight if self.config.tie_embeddings else None

    def hidden(self, batch: VlmBatch, cache: list | None = None) -> Tensor:
        images = () if batch.images is None else self.visual(batch.images)
        return self.language(batch.splice, batch.angles, batch.ranges, images, cache)

    def forward(self, batch: VlmBatch) -> dict[str, Tensor]:
        return {"text": self.head(paddle.gather(self.hidden(batch), batch.rows), batch.targets, self.tied_weight)}

    def greedy_tokens(self, prompt: Prepared) -> Iterator[int]:
        """Yields the likeliest next token without end. Earlier tokens stay in a cache of keys and values."""
        cache: list = []
        seen, position = len(prompt.tokens), int(prompt.positions.max()) + 1
        with paddle.no_grad():
            x = self.hidden(to_tensors(lay_out([prompt], self.config)), cache)
        while True:
            with paddle.no_grad():
                token = int(self.head.logits(x[-1:], self.tied_weight).argmax())
            yield token
            splice = Splice.of(np.array([token]), np.array([False]))
            angles = rotary_angles(np.array([position]), self.config.language)
            seen, position = seen + 1, position + 1
            with paddle.no_grad():
                x = self.language(*to_tensors((splice, angles)), Ranges([(0, 1, 0, seen)]), (), cache)


_LAYOUTS: dict[str, Renames] = {
    "smolvlm": [*transformers.VISION_RENAMES, (r"^language", "model.text_model")],
    "qwen3_vl": [*VISION_RENAMES, (r"^visual", "model.visual"), (r"^language", "model.language_model")],
}


def weight_map(policy: VlmPolicy) -> WeightMap:
    tensors = upstream_names(policy, [*_LAYOUTS[policy.config.architecture], (r"^head\.", "")])
    embedding = tensors["language.embed_tokens.weight"].names[0]
    return WeightMap(tensors, tied={"lm_head.weight": embedding} if policy.config.tie_embeddings else {})

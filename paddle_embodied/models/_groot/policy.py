"""GR00T's network: a vision tower, the first layers of Qwen3, and the action head."""

from typing import Any

import numpy as np
from paddle import Tensor, nn

from paddle_embodied.backbones.qwen3 import Qwen3Model
from paddle_embodied.core.family import ParallelPlan
from paddle_embodied.models._groot.config import GrootConfig
from paddle_embodied.models._groot.head import ActionHead
from paddle_embodied.models._groot.processing import TIME_BUCKETS, GrootBatch, Time
from paddle_embodied.nn.layers import freeze, squared_error
from paddle_embodied.ops.arrays import to_tensors

_PER_ROBOT = ("action_head.state_encoder", "action_head.action_encoder", "action_head.action_decoder")


class GrootPolicy(nn.Layer):
    def __init__(self, config: GrootConfig, visual: nn.Layer, language_model: Qwen3Model, head: ActionHead) -> None:
        super().__init__()
        self.config = config
        self.visual, self.language_model, self.action_head = visual, language_model, head
        # Autograd records nothing until it meets a parameter that trains, so frozen layers keep no activations.
        if not config.tune_visual:
            freeze(visual)
        if not config.tune_llm:
            early = list(language_model.layers)[: config.language.layers - config.tune_top_llm_layers]
            freeze(language_model.embed_tokens, *early, *([language_model.norm] if language_model.norm else []))
        blocks: tuple[str, ...] = ("visual.blocks.*", "language_model.layers.*", "action_head.blocks.*")
        blocks += ("action_head.context_blocks.*",) * bool(config.head.context_layers)
        self.plan = ParallelPlan(
            units=("language_model.embed_tokens", *blocks, *_PER_ROBOT),
            recompute=blocks,
            float32=_PER_ROBOT,
            lora_targets=("to_q", "to_k", "to_v", "to_out"),
            lora_trained=_PER_ROBOT if config.tune_projector else (),
        )

    def features(self, batch: GrootBatch) -> Tensor:
        return self.language_model(batch.splice, batch.angles, batch.causal_ranges, self.visual(batch.images))

    def _observed(self, batch: GrootBatch) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        head, features = self.action_head, self.features(batch)
        return head.state_tokens(batch.state, batch.state_draws, batch.head), head.sources(features, batch.head)

    def forward(self, batch: GrootBatch) -> dict[str, Tensor]:
        velocity = self.action_head(batch.noisy, batch.time, *self._observed(batch), batch.head)
        return {"action": squared_error(velocity, batch.target, batch.weights)}

    def predict(self, batch: GrootBatch, memory: Any = None) -> tuple[Tensor, None]:
        observed, x = self._observed(batch), batch.noisy
        steps, samples = self.config.inference_steps, batch.state.shape[0]
        kept: list[list[Tensor]] = [[] for _ in self.action_head.blocks]
        for step in range(steps):
            time = Time.of(np.full(samples, int(step / steps * TIME_BUCKETS)), self.config.head.width)
            x = x + self.action_head(x, to_tensors(time), *observed, batch.head, kept) / steps
        return x.reshape([samples, self.config.action_horizon, -1]), None

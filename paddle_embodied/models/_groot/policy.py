"""GR00T's network: a vision tower, the first layers of Qwen3, and the action head."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied.backbones.qwen3 import Qwen3Model
from paddle_embodied.core.family import ParallelPlan, TrainingBatch
from paddle_embodied.core.trees import map_leaves
from paddle_embodied.models._groot.batches import TIME_BUCKETS, Observations, StateDraws, Targets, Time
from paddle_embodied.models._groot.config import GrootConfig
from paddle_embodied.models._groot.head import ActionHead
from paddle_embodied.nn.flow_policy import FlowPolicy
from paddle_embodied.nn.layers import freeze, squared_error
from paddle_embodied.nn.time_cache import recurring, time_input

_PER_ROBOT = ("action_head.state_encoder", "action_head.action_encoder", "action_head.action_decoder")


@dataclass(frozen=True)
class Context:
    observations: Observations
    states: Tensor  # one token for each sample
    sources: tuple[Tensor, Tensor]  # the backbone's text and image tokens


class GrootPolicy(FlowPolicy):
    def __init__(self, config: GrootConfig, visual: nn.Layer, language_model: Qwen3Model, head: ActionHead) -> None:
        super().__init__(config.inference_steps, chunking=config.rtc)
        self.config = config
        self.visual, self.language_model, self.action_head = visual, language_model, head
        # Autograd records nothing until it meets a parameter that trains, so frozen layers keep no activations.
        if not config.tune_visual:
            freeze(visual)
        if not config.tune_llm:
            early = list(language_model.layers)[: config.language.layers - config.tune_top_llm_layers]
            freeze(language_model.embed_tokens, *early)
            if language_model.norm is not None:
                freeze(language_model.norm)
        blocks: tuple[str, ...] = ("visual.blocks.*", "language_model.layers.*", "action_head.blocks.*")
        if config.head.context_layers:
            blocks += ("action_head.context_blocks.*",)
        self.plan = ParallelPlan(
            units=("language_model.embed_tokens", *blocks, *_PER_ROBOT),
            recompute=blocks,
            float32=_PER_ROBOT,
            lora_targets=("to_q", "to_k", "to_v", "to_out"),
            lora_trained=_PER_ROBOT if config.tune_projector else (),
        )

    def features(self, batch: Observations) -> Tensor:
        return self.language_model(batch.splice, batch.angles, batch.causal_ranges, self.visual(batch.images))

    def forward(self, batch: TrainingBatch[Observations, Targets]) -> dict[str, Tensor]:
        seen, targets, head = batch.observations, batch.targets, self.action_head
        features = self.features(seen)
        states = head.state_tokens(seen.state, targets.state_draws, seen.head)
        sources = head.sources(features, seen.head)
        velocity = head(targets.noisy, targets.time, states, sources, seen.head, targets.readout)
        return {"action": squared_error(velocity, targets.velocity, targets.weights)}

    def observe(self, batch: Observations) -> Context:
        head = self.action_head
        states = head.state_tokens(batch.state, StateDraws(), batch.head)
        sources = recurring(head.sources(self.features(batch), batch.head))
        rows, readout, first = batch.head, batch.readout, paddle.zeros_like  # all samples share one row of the time
        rows = dataclasses.replace(rows, owners=first(rows.owners), action_owners=first(rows.action_owners))
        readout = dataclasses.replace(readout, owners=first(readout.owners))
        return Context(dataclasses.replace(batch, head=rows, readout=readout), states, sources)

    def velocity(self, x: Tensor, t: float, context: Context) -> Tensor:
        # The head's time runs the other way, so its velocity has the other sign. Rounding first keeps a time such as
        # 1 - 0.9 from falling into the bucket below.
        bucket = int(round((1 - t) * TIME_BUCKETS, 6))
        time = map_leaves(time_input, Time.of(np.array([bucket]), self.config.head.width))
        seen = context.observations
        towards_data = self.action_head(x.flatten(0, 1), time, context.states, context.sources, seen.head, seen.readout)
        return -towards_data.reshape(x.shape)

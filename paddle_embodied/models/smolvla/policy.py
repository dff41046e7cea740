"""SmolVLA's network. The backbone runs first and alone, and the expert reads each layer's keys and values."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones.qwen3 import Qwen3Layer
from paddle_embodied.backbones.siglip import SmolVision
from paddle_embodied.backbones.sizes import Qwen3Size
from paddle_embodied.core.family import ParallelPlan, TrainingBatch
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.layouts.transformers import VISION_RENAMES
from paddle_embodied.models._text.decoding import greedy_tokens
from paddle_embodied.models.smolvla.config import SmolVlaConfig
from paddle_embodied.models.smolvla.processing import Observations, Stream, Targets
from paddle_embodied.nn.flow_policy import FlowPolicy
from paddle_embodied.nn.layers import (
    Embedding,
    Linear,
    RMSNorm,
    feed_forward,
    freeze,
    join_heads,
    project,
    squared_error,
)
from paddle_embodied.nn.naming import upstream_names
from paddle_embodied.nn.positions import Angles, time_features
from paddle_embodied.nn.time_cache import kept, recurring, time_input
from paddle_embodied.nn.token_loss import TokenHead
from paddle_embodied.ops.arrays import to_tensors

_BLOCKS = ("visual.tower.layers.*", "language.*", "expert.*")
_PROJECTIONS = ("state_proj", "action_in_proj", "action_out_proj", "action_time_mlp_in", "action_time_mlp_out")

KeyValues = tuple[Tensor, Tensor]


class BackboneLayer(Qwen3Layer):
    @ops.whole_block()
    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        prefix: Stream,
        states: Tensor | None = None,
        state_tokens: Stream | None = None,
        keys_only: bool = False,
        past: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> tuple[Tensor, ...]:
        """The keys and values of the prefix and the states together. Then, unless `keys_only`, the output of each."""
        keys, values, *output = super().forward(x, prefix.angles, prefix.ranges, *past, keys_only=keys_only)
        if states is None or state_tokens is None:
            return keys, values, *output
        angles, ranges = state_tokens.angles, state_tokens.ranges
        keys, values, *state_output = super().forward(states, angles, ranges, keys, values, keys_only=keys_only)
        return keys, values, *output, *state_output


class SelfAttentionLayer(Qwen3Layer):
    """The actions attend to the backbone's keys and values, and causally to their own."""

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, stream: Stream) -> Tensor:  # type: ignore[override]
        return super().forward(x, stream.angles, stream.ranges, keys, values)[2]


class CrossAttentionLayer(Qwen3Layer):
    """The actions attend only to the backbone's keys and values, which are projected again but not rotated again."""

    def __init__(self, size: Qwen3Size) -> None:
        super().__init__(size)
        width = size.key_heads * size.head_size
        self.self_attn.k_proj, self.self_attn.v_proj = (Linear(width, width, bias=False) for _ in range(2))

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, stream: Stream) -> Tensor:  # type: ignore[override]
        return self._transform(x, (kept(self._keys, keys), kept(self._values, values)), stream)

    @ops.whole_block()
    def _transform(self, x: Tensor, seen: KeyValues, stream: Stream) -> Tensor:
        attention = self.self_attn
        (queries,) = project(self.input_layernorm(x), attention.q_proj, head_size=attention.head_size)
        x = attention.mix(queries, stream.angles, seen, stream.ranges, residual=x)
        return self.mlp(self.post_attention_layernorm(x), residual=x)

    def _keys(self, keys: Tensor) -> Tensor:
        return project(join_heads(keys), self.self_attn.k_proj, head_size=self.self_attn.head_size)[0]

    def _values(self, values: Tensor) -> Tensor:
        return project(join_heads(values), self.self_attn.v_proj, head_size=self.self_attn.head_size)[0]


@ops.whole_stack
def _through_expert(layers: nn.LayerList, x: Tensor, cache: list[KeyValues], own: Stream, cross: Stream) -> Tensor:
    for layer, (keys, values) in zip(layers, cache, strict=True):
        x = layer(x, keys, values, own if isinstance(layer, SelfAttentionLayer) else cross)
    return x


@dataclass(frozen=True)
class Context:
    batch: Observations
    cache: list[KeyValues]  # of each backbone layer


class SmolVlaPolicy(FlowPolicy):
    plan = ParallelPlan(
        units=("embed_tokens", *_BLOCKS),
        recompute=_BLOCKS,
        float32=("expert_norm", *_PROJECTIONS),
        lora_targets=("expert.*.self_attn.q_proj", "expert.*.self_attn.v_proj"),
        lora_trained=_PROJECTIONS,
    )

    def __init__(self, config: SmolVlaConfig) -> None:
        super().__init__(config.inference_steps, chunking=config.rtc)
        self.config = config
        language, expert = config.language, config.expert
        self.visual = SmolVision(config.vision, config.pixel_shuffle, language.width)
        self.embed_tokens = Embedding(config.vocab_size, language.width)
        self.language = nn.LayerList(BackboneLayer(language) for _ in range(language.layers))
        self.state_proj = Linear(config.max_state_dim, language.width)
        self.action_in_proj = Linear(config.max_action_dim, expert.width)
        self.action_time_mlp_in = Linear(2 * expert.width, expert.width)
        self.action_time_mlp_out = Linear(expert.width, expert.width)
        self.expert = nn.LayerList(
            (SelfAttentionLayer if config.attends_to_actions(index) else CrossAttentionLayer)(expert)
            for index in range(language.layers)
        )
        self.expert_norm = RMSNorm(expert.width, expert.epsilon)
        self.action_out_proj = Linear(expert.width, config.max_action_dim)

        backbone = [self.visual, self.embed_tokens, self.language]
        if config.text.head:
            norm = RMSNorm(language.width, language.epsilon)
            self.head = TokenHead(norm, language.width, config.vocab_size, config.text.logit_rows)
            self.plan = dataclasses.replace(self.plan, units=("embed_tokens", "head", *_BLOCKS))
            backbone.append(self.head)
        else:
            freeze(self.language[-1])  # as in LeRobot, since only its keys and values are read
        if config.train_expert_only:
            freeze(*backbone)
        if config.freeze_vision_encoder:
            freeze(self.visual.tower)
        if not config.train_state_proj:
            freeze(self.state_proj)

    def _run_backbone(self, batch: Observations, needs_output: bool) -> tuple[list[KeyValues], Tensor]:
        """Each layer's keys and values, and the last layer's output for the prefix if that is needed."""
        x = self.embed_tokens(batch.tokens)
        if batch.images is not None:
            (images,) = self.visual(batch.images)
            x = paddle.gather(paddle.concat([images.astype(x.dtype), x]), batch.prefix_order)
        x = x * self.config.language.width**0.5
        states = None if batch.state is None else self.state_proj(batch.state)
        cache = []
        for layer in self.language:
            keys_only = layer is self.language[-1] and not needs_output
            keys, values, *outputs = layer(x, batch.prefix, states, batch.state_tokens, keys_only)
            cache.append((keys, values))
            if outputs:
                x, states = outputs[0], None if states is None else outputs[1]
        return cache, x

    def observe(self, batch: Observations) -> Context:
        return Context(batch, recurring(self._run_backbone(batch, needs_output=False)[0]))

    def _run_expert(self, noisy: Tensor, time: Tensor, context: Context) -> Tensor:
        """`time` has a row of features for each action."""
        x = paddle.concat([self.action_in_proj(noisy.reshape([-1, noisy.shape[-1]])), time], axis=1)
        x = feed_forward(x, [self.action_time_mlp_in], "silu", self.action_time_mlp_out)
        x = _through_expert(self.expert, x, context.cache, context.batch.self_attention, context.batch.cross_attention)
        return self.action_out_proj(self.expert_norm(x)).reshape(noisy.shape)

    def velocity(self, x: Tensor, t: float, context: Context) -> Tensor:
        features = time_features(np.array([t], np.float32), self.config.expert.width)
        return self._run_expert(x, time_input(features).expand([x.shape[0] * x.shape[1], -1]), context)

    def forward(self, batch: TrainingBatch[Observations, Targets]) -> dict[str, Tensor]:
        seen, targets, text = batch.observations, batch.targets, batch.targets.text
        cache, output = self._run_backbone(seen, needs_output=text is not None)
        sums = {}
        if text is not None:
            sums["text"] = self.head(
                paddle.gather(output, text.rows), text.tokens, text.weights, self.config.text.z_loss
            )
        if seen.state is not None:
            velocity = seen.noise - targets.actions
            noisy = targets.actions + targets.time * velocity
            predicted = self._run_expert(noisy, targets.time_features, Context(seen, cache))
            sums["action"] = squared_error(predicted, velocity, targets.weights)
        return sums

    def greedy_tokens(self, batch: Observations, barred: range) -> Iterator[int]:
        """For one sequence, whose batch still holds arrays."""
        cache, output = self._run_backbone(to_tensors(batch), needs_output=True)

        def advance(token: Tensor, angles: Angles, ranges: Ranges) -> Tensor:
            x = self.embed_tokens(token) * self.config.language.width**0.5
            for index, layer in enumerate(self.language):
                keys, values, x = layer(x, Stream(angles, ranges), past=cache[index])
                cache[index] = keys, values
            return x

        return greedy_tokens(output, advance, self.head, self.config.language.head_size, barred)


_VLM = "model.vlm_with_expert.vlm."
_BACKBONE = [
    *VISION_RENAMES,
    (r"^embed_tokens", "model.text_model.embed_tokens"),
    (r"^language", "model.text_model.layers"),
    (r"^head\.norm", "model.text_model.norm"),
    (r"^head\.lm_head", "lm_head"),
]
_EXPERT = [
    (r"^expert_norm", "model.vlm_with_expert.lm_expert.norm"),
    (r"^expert", "model.vlm_with_expert.lm_expert.layers"),
    (r"^(state_proj|action_)", r"model.\1"),
]
_HEAD = r"head\..*"  # one of our runs that learnt no text has none


def weight_map(policy: SmolVlaPolicy, config: SmolVlaConfig) -> WeightMap:
    tensors = upstream_names(policy, [*_BACKBONE, (r"^(model\.|lm_head)", rf"{_VLM}\1"), *_EXPERT])
    if config.text.head:
        return WeightMap(tensors, optional=(_HEAD,))
    width = config.language.width
    unused = {f"{_VLM}model.text_model.norm.weight": (width,), f"{_VLM}lm_head.weight": (config.vocab_size, width)}
    return WeightMap(tensors, unused=unused)


def backbone_map(policy: SmolVlaPolicy) -> WeightMap:
    """Layers past those that the config keeps are left out."""
    return WeightMap(
        upstream_names(policy, _BACKBONE),
        ignored=(
            r"model\.(text_model|vision_model\.encoder)\.layers\..*",
            r"(model\.text_model\.norm|lm_head)\.weight",
        ),
        optional=(r"(expert|state_proj|action_).*", _HEAD),
    )

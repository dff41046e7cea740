"""π0.5's network, and the base that π0 shares: all but the action expert.

The prefix never looks at the actions, so it runs first and alone, and the expert reads its keys and values.
Training and sampling are then the same code, and sampling runs the prefix once.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones.gemma import AdaptiveNorm, ExpertLayer, GemmaLayer, KeyValues
from paddle_embodied.backbones.siglip import SiglipVision
from paddle_embodied.backbones.siglip_video import SiglipVideo
from paddle_embodied.core.family import ParallelPlan, TrainingBatch
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.core.weights import Derived, WeightMap
from paddle_embodied.models._text.decoding import greedy_tokens
from paddle_embodied.models.pi05.config import Pi05Config, PiConfig
from paddle_embodied.models.pi05.processing import Pi05Observations, Pi05Targets, time_table
from paddle_embodied.nn.flow_policy import FlowPolicy
from paddle_embodied.nn.layers import Embedding, Linear, RMSNorm, feed_forward, freeze, squared_error
from paddle_embodied.nn.naming import Renames, upstream_names
from paddle_embodied.nn.positions import Angles
from paddle_embodied.nn.time_cache import kept, time_input
from paddle_embodied.nn.token_loss import TokenHead
from paddle_embodied.ops.arrays import to_tensors
from paddle_embodied.ops.attention import takes_masks
from paddle_embodied.ops.gpu.attention import MaskedRanges

_BLOCKS = ("vision.layers.*", "language.*", "expert.*")
_LENGTH_STEP = 64  # tokens


@dataclass(frozen=True)
class Prefix:
    batch: Pi05Observations
    cache: list[KeyValues]  # of each language layer


def _with_fillers(batch: Pi05Observations, count: int) -> Pi05Observations:
    """The prefix ends in so many more tokens, which only see each other."""
    end, order = batch.prefix_order.shape[0], batch.prefix_order

    def longer(x: Tensor) -> Tensor:
        return paddle.concat([x, paddle.zeros([count, *x.shape[1:]], x.dtype)]) if count else x

    if batch.remembered_states is not None:  # whose rows come after the text's
        order = paddle.where(order >= end - batch.remembered_states.shape[0], order + count, order)
    suffix_spans = [
        span._replace(k_start=span.k_start + count, k_end=span.k_end + count) if span.k_start >= end else span
        for span in batch.suffix_ranges.spans
    ]
    return dataclasses.replace(
        batch,
        tokens=longer(batch.tokens),
        prefix_order=longer(order),
        prefix_angles=Angles(longer(batch.prefix_angles.cos), longer(batch.prefix_angles.sin)),
        prefix_ranges=MaskedRanges.of(Ranges([*batch.prefix_ranges.spans, (end, end + count, end, end + count)])),
        suffix_ranges=MaskedRanges.of(Ranges(suffix_spans)),
    )


def plan_with(*heads: str) -> ParallelPlan:
    """`heads` are the layers that lead into the expert and out of it."""
    return ParallelPlan(
        units=("embed_tokens", *_BLOCKS),
        recompute=_BLOCKS,
        float32=("expert_norm", *heads),
        lora_targets=("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
        lora_trained=heads,
    )


class PiPolicy(FlowPolicy):
    plan: ParallelPlan

    def __init__(self, config: PiConfig, action_width: int) -> None:
        super().__init__(config.inference_steps, chunking=config.rtc)
        self.config = config
        language = config.language
        every = config.mixes_frames_every
        self.vision = SiglipVideo(config.vision, every) if every else SiglipVision(config.vision)
        self.projector = Linear(config.vision.width, language.width)
        self.embed_tokens = Embedding(config.vocab_size, language.width, std=0.5 * language.width**-0.5)
        self.language = nn.LayerList(GemmaLayer(language) for _ in range(language.layers))
        self._build_expert(action_width)

        if config.has_head:
            norm = RMSNorm(language.width, plus_one=True)
            self.head = TokenHead(norm, language.width, config.vocab_size, config.text.logit_rows)
            self.plan = dataclasses.replace(self.plan, units=("embed_tokens", "head", *_BLOCKS))
        else:  # the expert reads only the last layer's keys and values, so its other weights need no optimizer state
            last = self.language[-1]
            freeze(last.self_attn.q_proj, last.self_attn.o_proj, last.post_attention_layernorm, last.mlp)
        if config.freeze_vision_encoder:
            freeze(self.vision)
        if config.train_expert_only:
            freeze(self.vision, self.projector, self.embed_tokens, self.language)
        if config.train_expert_only and config.has_head:
            freeze(self.head)

    @abc.abstractmethod
    def _build_expert(self, action_width: int) -> None: ...

    def _embed_text(self, tokens: Tensor) -> Tensor:
        return self.embed_tokens(tokens) * self.config.language.width**0.5

    def _run_prefix(self, batch: Pi05Observations, needs_output: bool) -> tuple[list[KeyValues], Tensor]:
        """Each layer's keys and values, and the last layer's output if that is needed."""
        if batch.patches is None:
            x = self._embed_text(batch.tokens)
        else:
            images = self.projector(self.vision(batch.patches, batch.patch_positions, batch.image_ranges))
            parts = [images, self._embed_text(batch.tokens).astype(images.dtype)]
            if batch.remembered_states is not None:
                parts.append(self.proprio_history_proj(batch.remembered_states).astype(images.dtype))
            x = paddle.gather(paddle.concat(parts), batch.prefix_order)
        cache = []
        for layer in self.language:
            keys_only = layer is self.language[-1] and not needs_output
            keys, values, *output = layer(x, batch.prefix_angles, batch.prefix_ranges, keys_only)
            cache.append((keys, values))
            x = output[0] if output else x
        return cache, x

    def observe(self, batch: Pi05Observations) -> Prefix:
        # All samples are at one time, so they share its row of the table. Given actions keep a row of their own.
        shared = (batch.suffix_owners >= batch.noise.shape[0]).astype("int32")
        return Prefix(dataclasses.replace(batch, suffix_owners=shared), self._run_prefix(batch, needs_output=False)[0])

    def at_shared_lengths(self, batch: Pi05Observations) -> Iterator[Pi05Observations]:
        """The prompt spells out the state, so its length changes as the arm moves."""
        if not takes_masks(batch.noise):
            yield batch
            return
        count, most = batch.tokens.shape[0], batch.noise.shape[0] * self.config.max_text_tokens
        for length in range(-(-count // _LENGTH_STEP) * _LENGTH_STEP, max(count, most) + _LENGTH_STEP, _LENGTH_STEP):
            yield _with_fillers(batch, length - count)

    @abc.abstractmethod
    def _run_expert(self, noisy: Tensor, time: Tensor, prefix: Prefix) -> Tensor:
        """`time` has the rows of features that the batch's `suffix_owners` point to."""

    def times(self) -> Sequence[float]:
        if not self.config.float32_times:
            return super().times()
        # openpi reaches each time by adding a step in float32. The time features magnify that rounding.
        steps = [1, *[-1 / self.inference_steps] * self.inference_steps]
        return np.cumsum(steps, dtype=np.float32).tolist()

    def velocity(self, x: Tensor, t: float, context: Prefix) -> Tensor:
        time = time_table(np.array([t], np.float32), self.config)
        return self._run_expert(x, time_input(time), context)

    def forward(self, batch: TrainingBatch[Pi05Observations, Pi05Targets]) -> dict[str, Tensor]:
        config, seen, flow, tokens = self.config, batch.observations, batch.targets.flow, batch.targets.tokens
        with paddle.no_grad() if config.knowledge_insulation and not tokens else contextlib.nullcontext():
            cache, output = self._run_prefix(seen, needs_output=bool(tokens))
        sums = {}
        for term, wanted in tokens.items():
            z_loss = config.text.z_loss if term == "text" else 0.0
            sums[term] = self.head(paddle.gather(output, wanted.rows), wanted.tokens, wanted.weights, z_loss)
        if flow is not None:
            if config.knowledge_insulation:
                cache = [(keys.detach(), values.detach()) for keys, values in cache]
            velocity = seen.noise - flow.actions
            predicted = self._run_expert(flow.actions + flow.time * velocity, flow.time_features, Prefix(seen, cache))
            error = squared_error(predicted, velocity, flow.weights)
            sums["action"] = error if config.flow_weight == 1 else error * config.flow_weight
        return sums

    def greedy_tokens(self, batch: Pi05Observations, barred: range) -> Iterator[int]:
        """For one sequence, whose batch still holds arrays."""
        cache, output = self._run_prefix(to_tensors(batch), needs_output=True)

        def advance(token: Tensor, angles: Angles, ranges: Ranges) -> Tensor:
            x = self._embed_text(token)
            for index, layer in enumerate(self.language):
                keys, values, x = layer(x, angles, ranges, past=cache[index])
                cache[index] = keys, values
            return x

        return greedy_tokens(output, advance, self.head, self.config.language.head_size, barred)


@ops.whole_stack
def _through_expert(
    layers: nn.LayerList, x: Tensor, condition: Tensor, cache: list[KeyValues], layout: tuple
) -> Tensor:
    for layer, (keys, values) in zip(layers, cache, strict=True):
        x = layer(x, condition, keys, values, *layout)
    return x


class Pi05Policy(PiPolicy):
    """The time reaches each of the expert's norms."""

    plan = plan_with("action_in_proj", "action_out_proj", "time_mlp_in", "time_mlp_out")

    def __init__(self, config: Pi05Config, action_width: int) -> None:
        super().__init__(config, action_width)
        if config.memory.states:
            self.proprio_history_proj = Linear(config.memory.state_width, config.language.width)
            self.plan = dataclasses.replace(self.plan, lora_trained=(*self.plan.lora_trained, "proprio_history_proj"))

    def _build_expert(self, action_width: int) -> None:
        size, width = self.config.expert, self.config.expert_width
        self.action_in_proj = Linear(action_width, width)
        self.time_mlp_in = Linear(width, width)
        self.time_mlp_out = Linear(width, width)
        self.expert = nn.LayerList(ExpertLayer(size) for _ in range(size.layers))
        self.expert_norm = AdaptiveNorm(width)
        self.action_out_proj = Linear(width, action_width)

    def _condition(self, time: Tensor) -> Tensor:
        return ops.activation(feed_forward(time, [self.time_mlp_in], "silu", self.time_mlp_out), "silu")

    def _run_expert(self, noisy: Tensor, time: Tensor, prefix: Prefix) -> Tensor:
        batch = prefix.batch
        condition = kept(self._condition, time)
        x = self.action_in_proj(noisy.reshape([-1, noisy.shape[-1]]))
        layout = batch.suffix_owners, batch.suffix_angles, batch.suffix_ranges
        x = _through_expert(self.expert, x, condition, prefix.cache, layout)
        normed, _ = self.expert_norm(x, self.expert_norm.tables(condition), batch.suffix_owners)
        return self.action_out_proj(normed).reshape(noisy.shape)


_VLM = "paligemma_with_expert.paligemma"
_EXPERT = "paligemma_with_expert.gemma_expert"


def _layout(prefix: str, tower: str, embedding: str, head: str, time: str) -> Renames:
    return [
        (r"^head\.lm_head", f"{_VLM}.{head}"),
        (r"^head\.norm", f"{_VLM}.model.language_model.norm"),
        (r"^vision\.(patch|position)_embedding", r"vision.embeddings.\1_embedding"),
        (r"^vision\.layers", "vision.encoder.layers"),
        (r"^vision\.", f"{_VLM}.model.{tower}."),
        (r"^projector", f"{_VLM}.model.multi_modal_projector.linear"),
        (r"^embed_tokens", f"{_VLM}.{embedding}"),
        (r"^language\.", f"{_VLM}.model.language_model.layers."),
        (r"^expert\.", f"{_EXPERT}.model.layers."),
        (r"^expert_norm", f"{_EXPERT}.model.norm"),
        (r"^(action_)?time_mlp", time),
        (r"^", prefix),
    ]


def weight_map(policy: PiPolicy, config: PiConfig) -> WeightMap:
    embedding = "model.language_model.embed_tokens"
    time, alias = ("action_time_mlp", "time_mlp") if config.state_tokens else ("time_mlp", "action_time_mlp")
    layouts = [
        _layout(prefix, *names)
        for prefix in ("model.", "")  # LeRobot's saves, and the hub's files
        for names in (
            ("vision_tower", embedding, "lm_head", time),
            ("vision_tower.vision_model", "lm_head", embedding, alias),
        )
    ]
    tensors = upstream_names(policy, *layouts)
    ignored: tuple[str, ...] = (r".*\.lm_head\.weight", r".*language_model\.norm\.weight")
    ignored += () if config.state_tokens else (r"(model\.)?state_proj\..*",)
    unused = {f"model.{_EXPERT}.lm_head.weight": (config.vocab_size, config.expert_width)}
    new = (r"proprio_history_proj\..*",)  # the base model has no memory
    if config.has_head:
        # One of our runs that had no head kept only the embedding, to which PaliGemma's output layer is tied.
        derived = {"head.lm_head.weight": Derived("embed_tokens.weight", lambda embedding, _: embedding.T)}
        return WeightMap(tensors, ignored, optional=(r"head\.norm\.weight", *new), unused=unused, derived=derived)
    return WeightMap(
        tensors,
        ignored,
        optional=new,
        tied={f"model.{_VLM}.lm_head.weight": f"model.{_VLM}.{embedding}.weight"},
        unused={f"model.{_VLM}.model.language_model.norm.weight": (config.language.width,), **unused},
    )

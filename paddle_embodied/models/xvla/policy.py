"""X-VLA's network. It predicts clean actions from noisy ones; sampling adds less and less noise to its last answer."""

import dataclasses
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_embodied import ops
from paddle_embodied.backbones.bart import BartEncoder
from paddle_embodied.backbones.davit import Davit, Projector
from paddle_embodied.core.family import ParallelPlan
from paddle_embodied.core.model import Offers
from paddle_embodied.core.ranges import Slots
from paddle_embodied.core.weights import Upstream, WeightMap
from paddle_embodied.models.xvla.actions import ActionSpace
from paddle_embodied.models.xvla.config import HeadSize, XvlaConfig
from paddle_embodied.models.xvla.processing import XvlaBatch, XvlaObservations, time_code
from paddle_embodied.models.xvla.sampling import Renoising
from paddle_embodied.nn.dropout import added_mlp, attention_within_samples, drops_attention
from paddle_embodied.nn.embodiment import DomainLinear
from paddle_embodied.nn.layers import Embedding, LayerNorm, Linear, project, squared_error, through
from paddle_embodied.nn.naming import Renames, upstream_names
from paddle_embodied.nn.time_cache import time_input

_EPSILON = 1e-5
_BLOCKS = ("vision.blocks.*.*", "language.layers.*", "blocks.*")
DOMAIN_LAYERS = ("action_encoder", "action_decoder", "soft_prompt_hub")


class HeadBlock(nn.Layer):
    """A pre-norm block. If `kept` is set, it computes only that many leading tokens of each sample."""

    def __init__(self, size: HeadSize, kept: int | None) -> None:
        super().__init__()
        self.size, self.kept = size, kept
        self.norm1, self.norm2 = (LayerNorm(size.width, _EPSILON) for _ in range(2))
        self.qkv = Linear(size.width, 3 * size.width)
        self.proj = Linear(size.width, size.width)
        self.fc1 = Linear(size.width, size.mlp)
        self.fc2 = Linear(size.mlp, size.width)

    @ops.whole_block(unless=drops_attention)
    def forward(self, x: Tensor) -> Tensor:
        rate, samples, head_size = self.size.dropout * self.training, x.shape[0], self.size.width // self.size.heads
        q, k, v = project(self.norm1(x), self.qkv, parts=3, head_size=head_size)
        if self.kept:
            x, q = (ops.part(tokens, 0, self.kept, axis=1) for tokens in (x, q.reshape(x.shape)))
            q = q.reshape([-1, self.size.heads, head_size])
        x = self.proj.added_to(x, attention_within_samples(q, k, v, samples, rate))
        return added_mlp(x, self.fc1, "gelu_tanh", self.fc2, self.norm2(x), rate)


def _by_domain(layer: nn.Layer, x: Tensor, slots: Slots) -> Tensor:
    """Applies a `Linear` or a `DomainLinear` to [samples, tokens, width]."""
    if not isinstance(layer, DomainLinear):
        return layer(x)
    return layer(x.reshape([-1, x.shape[2]]), slots).reshape([*x.shape[:2], -1])


class XvlaPolicy(nn.Layer):
    """The head reads [actions, encoded first view and text, other views, soft prompts]."""

    offers = Offers(samples_on_device=True)

    def __init__(self, config: XvlaConfig, space: ActionSpace, state_width: int) -> None:
        super().__init__()
        self.config, self.space = config, space
        head, domains, encoded = config.head, config.num_domains, config.language.width
        self.vision = Davit(config.vision)
        self.projector = Projector(config.vision.widths[-1], encoded)
        self.language = BartEncoder(config.language)
        self.vlm_proj, self.aux_visual_proj = (
            DomainLinear(domains, encoded, head.width) if config.domain_projections else Linear(encoded, head.width)
            for _ in range(2)
        )
        self.pos_emb = Embedding(head.positions, head.width)
        self.soft_prompt_hub = Embedding(domains, head.soft_prompts * head.width) if head.soft_prompts else None
        self.action_encoder = DomainLinear(domains, space.width + state_width + head.time_width, head.width)
        # Only the action tokens of the last block are read, so it skips the others.
        self.blocks = nn.LayerList(
            HeadBlock(head, config.action_horizon if i == head.layers - 1 else None) for i in range(head.layers)
        )
        self.norm = LayerNorm(head.width, _EPSILON)
        self.action_decoder = DomainLinear(domains, head.width, space.width, std=0.1 * head.width**-0.5)
        self.plan = ParallelPlan(
            units=("vision.convs.*", "language.embed_tokens", *_BLOCKS),
            recompute=_BLOCKS,
            lora_targets=("qkv", "proj", "q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"),
            lora_trained=tuple(name for name in DOMAIN_LAYERS if getattr(self, name) is not None),
        )

    def _encode(self, batch: XvlaObservations) -> Tensor:
        """The head's tokens after the actions. They do not depend on the noise, so sampling makes them once."""
        samples, horizon = batch.noise.shape[:2]
        images = self.projector(self.vision(batch.pixels))
        _, per_image, width = images.shape
        with_blank = paddle.concat([images, paddle.zeros([1, per_image, width], images.dtype)])
        views = paddle.gather(with_blank, batch.view_images).reshape([samples, -1, width])
        encoded = self.language(views[:, :per_image], batch.tokens, batch.is_padding)
        x = _by_domain(self.vlm_proj, encoded, batch.feature_slots[0])
        if views.shape[1] > per_image:
            others = _by_domain(self.aux_visual_proj, views[:, per_image:], batch.feature_slots[1])
            x = paddle.concat([x, others], axis=1)
        x = x + self.pos_emb(paddle.arange(horizon, horizon + x.shape[1]))
        if self.soft_prompt_hub is None:
            return x
        return paddle.concat([x, self.soft_prompt_hub(batch.domains).reshape([samples, -1, x.shape[2]])], axis=1)

    def _clean_actions(self, noisy: Tensor, time: Tensor, context: Tensor, batch: XvlaObservations) -> Tensor:
        """The clean actions, with binary grippers as logits. `time` is the time's code at each step."""
        inputs = [part for part in (noisy * batch.continuous, batch.state, time) if part is not None]
        x = _by_domain(self.action_encoder, paddle.concat(inputs, axis=2).astype(context.dtype), batch.action_slots)
        x = paddle.concat([x + self.pos_emb(paddle.arange(x.shape[1])), context], axis=1)
        x = through(self.blocks, x)
        return _by_domain(self.action_decoder, self.norm(x), batch.action_slots).astype("float32")

    def forward(self, batch: XvlaBatch) -> dict[str, Tensor]:
        seen, targets = batch.observations, batch.targets
        noisy = targets.time * seen.noise + (1 - targets.time) * targets.actions
        predicted = self._clean_actions(noisy, targets.time_code, self._encode(seen), seen)
        sums = {}
        for name, term in self.space.terms.items():
            error = _cross_entropy if term.binary else squared_error
            sums[name] = error(predicted, targets.actions, targets.term_weights[name])
        return sums

    def observe(self, batch: XvlaObservations) -> tuple[Tensor, XvlaObservations]:
        return self._encode(batch), batch

    def denoise(self, x: Tensor, t: float, context: tuple[Tensor, XvlaObservations]) -> Tensor:
        """The clean actions, with binary grippers as chances."""
        (code,), (tokens, batch) = time_code(np.array([t]), self.config.head.time_width), context
        actions = self._clean_actions(x, time_input(code).expand([*x.shape[:2], -1]), tokens, batch)
        return actions * batch.continuous + functional.sigmoid(actions) * (1 - batch.continuous)

    def predict(self, batch: XvlaObservations, memory: Any = None) -> tuple[Tensor, None]:
        return Renoising(self.config).predict(self, batch, memory)


def _cross_entropy(logits: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    return ((functional.softplus(logits) - logits * target) * weights).sum()


_PREFIXES = ("model.", "")  # LeRobot's files, and the authors'
_PROJECTION = "projector.image_projection.weight"
_COMMON: Renames = [
    (r"^(blocks\.\d+)\.(qkv|proj)", r"\1.attn.\2"),
    (r"^(blocks\.\d+)\.fc", r"\1.mlp.fc"),
    (r"^pos_emb\.weight", "pos_emb"),
    (r"^(?!vision|projector|language)", "transformer."),
    (r"^(language\.layers\.\d+)\.(\w+_proj)", r"\1.self_attn.\2"),
    (r"^vision\.", "vlm.vision_tower."),
    (r"spatial_block\.attn", "spatial_block.window_attn"),
    (r"channel_block\.attn", "channel_block.channel_attn"),
    (r"frame_codes", "visual_temporal_embed.pos_idx_to_embed"),
]
_TRANSFORMERS: Renames = [
    (r"(row|column)_embeddings", r"image_position_embed.\1_embeddings"),
    (r"^projector\.", "vlm.multi_modal_projector."),
    (r"^language\.", "vlm.language_model.encoder."),
]
_MICROSOFT: Renames = [
    (r"(row|column)_embeddings", r"image_pos_embed.\1_embeddings"),
    (r"^projector\.", "vlm."),
    (r"^language\.", "vlm.language_model.model.encoder."),
    (r"(convs\.\d)\.conv", r"\1.proj"),
    (r"(_block\.conv\d)", r"\1.fn.dw"),
    (r"(window_attn|channel_attn)", r"\1.fn"),
    (r"\.ffn\.", ".ffn.fn.net."),
    (r"spatial_block\.norm1", "spatial_block.window_attn.norm"),
    (r"channel_block\.norm1", "channel_block.channel_attn.norm"),
    (r"_block\.norm2", "_block.ffn.norm"),
]


def weight_map(policy: XvlaPolicy) -> WeightMap:
    layouts = [[*_COMMON, *names, ("^", prefix)] for names in (_TRANSFORMERS, _MICROSOFT) for prefix in _PREFIXES]
    tensors = upstream_names(policy, *layouts)
    positions, embedding = tensors["pos_emb.weight"], tensors["language.embed_tokens.weight"]
    tensors["pos_emb.weight"] = dataclasses.replace(positions, shape=(1, *positions.shape))
    # The token embedding is tied, and a file may keep either of its names.
    shared = tuple(name.replace("encoder.embed_tokens", "shared") for name in embedding.names)
    tensors["language.embed_tokens.weight"] = dataclasses.replace(embedding, names=embedding.names + shared)
    # Microsoft's projection is a bare matrix, the other way round.
    bare = Upstream(tuple(f"{prefix}vlm.image_projection" for prefix in _PREFIXES), tensors[_PROJECTION].shape[::-1])
    return WeightMap(
        tensors,
        ignored=(r"(model\.)?vlm\.language_model\.final_logits_bias",),
        optional=tuple(rf"{layer}\..*" for layer in DOMAIN_LAYERS),
        tied={shared[0]: embedding.names[0]},
        alternatives={_PROJECTION: bare},
    )

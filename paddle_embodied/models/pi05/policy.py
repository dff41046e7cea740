"""π0.5's network.

The prefix never looks at the actions, so it runs first and alone, and the expert reads its keys and values.
Training and sampling are then the same code, and sampling runs the prefix once.
"""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones.gemma import AdaptiveNorm, ExpertLayer, GemmaLayer, KeyValues
from paddle_embodied.backbones.siglip import SiglipVision
from paddle_embodied.core.family import ParallelPlan
from paddle_embodied.models.pi05.config import Pi05Config
from paddle_embodied.models.pi05.processing import Pi05Batch, time_features
from paddle_embodied.nn.layers import Embedding, Linear, freeze, squared_error

_BLOCKS = ("vision.layers.*", "language.*", "expert.*")
_HEADS = ("action_in_proj", "action_out_proj", "time_mlp_in", "time_mlp_out")


class Pi05Policy(nn.Layer):
    plan = ParallelPlan(
        units=("embed_tokens", *_BLOCKS),
        recompute=_BLOCKS,
        float32=("vision", "projector", "expert_norm", "*.*.*_layernorm", *_HEADS),
        lora_targets=("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
        lora_trained=_HEADS,
    )

    def __init__(self, config: Pi05Config, action_width: int) -> None:
        super().__init__()
        self.config = config
        language, width = config.language, config.expert_width
        self.vision = SiglipVision(config.vision)
        self.projector = Linear(config.vision.width, language.width)
        self.embed_tokens = Embedding(config.vocab_size, language.width, std=0.5 * language.width**-0.5)
        self.language = nn.LayerList(GemmaLayer(language, i == language.layers - 1) for i in range(language.layers))
        self.action_in_proj = Linear(action_width, width)
        self.time_mlp_in = Linear(width, width)
        self.time_mlp_out = Linear(width, width)
        self.expert = nn.LayerList(ExpertLayer(config.expert) for _ in range(language.layers))
        self.expert_norm = AdaptiveNorm(width)
        self.action_out_proj = Linear(width, action_width)

        last = self.language[-1]  # these never reach the loss; frozen, they cost no optimizer state
        freeze(last.self_attn.q_proj, last.self_attn.o_proj, last.post_attention_layernorm, last.mlp)
        if config.freeze_vision_encoder:
            freeze(self.vision)
        if config.train_expert_only:
            freeze(self.vision, self.projector, self.embed_tokens, self.language)

    def read_prefix(self, batch: Pi05Batch) -> list[KeyValues]:
        images = self.projector(self.vision(batch.patches, batch.patch_positions, batch.image_ranges))
        text = self.embed_tokens(batch.tokens) * self.config.language.width**0.5
        x = paddle.gather(paddle.concat([images, text.astype(images.dtype)]), batch.prefix_order)
        cache = []
        for layer in self.language:
            outputs = layer(x, batch.prefix_angles, batch.prefix_ranges)
            cache.append((outputs[0], outputs[1]))
            x = outputs[-1]
        return cache

    def velocity(self, noisy: Tensor, time: Tensor, cache: list[KeyValues], batch: Pi05Batch) -> Tensor:
        condition = ops.activation(self.time_mlp_out(ops.activation(self.time_mlp_in(time), "silu")), "silu")
        x = self.action_in_proj(noisy)
        for layer, (keys, values) in zip(self.expert, cache, strict=True):
            x = layer(x, condition, keys, values, batch.suffix_owners, batch.suffix_angles, batch.suffix_ranges)
        return self.action_out_proj(self.expert_norm(x, condition, batch.suffix_owners)[0])

    def forward(self, batch: Pi05Batch) -> dict[str, Tensor]:
        target = batch.noise - batch.actions
        predicted = self.velocity(
            batch.actions + batch.time * target, batch.time_features, self.read_prefix(batch), batch
        )
        return {"action": squared_error(predicted, target, batch.action_weights)}

    def predict(self, batch: Pi05Batch, memory: Any = None) -> tuple[Tensor, None]:
        cache, x = self.read_prefix(batch), batch.noise
        steps, samples = self.config.inference_steps, batch.time_features.shape[0]
        for step in range(steps):
            time = time_features(np.full(samples, 1 - step / steps, np.float32), self.config.expert_width)
            x = x - self.velocity(x, paddle.to_tensor(time), cache, batch) / steps
        return x.reshape([samples, self.config.action_horizon, -1]), None

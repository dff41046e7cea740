"""Cosmos3's network.

Upstream, each layer holds two sets of weights. Text never looks at video or actions, so here the text stream runs
first and alone, and the generator reads its keys and values. Sampling then runs the text once, not at each step.
"""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied.backbones.qwen3 import Qwen3Layer
from paddle_embodied.core.family import ParallelPlan
from paddle_embodied.core.sample import Sample
from paddle_embodied.models.cosmos3.config import Cosmos3Config
from paddle_embodied.models.cosmos3.family import ACTION_LAYERS
from paddle_embodied.models.cosmos3.packing import PATCH, TIME_WIDTH, Captions, Cosmos3Batch, from_tokens, time_features
from paddle_embodied.nn.embodiment import DomainLinear
from paddle_embodied.nn.flow import TRAIN_STEPS
from paddle_embodied.nn.layers import MLP, Embedding, Linear, RMSNorm, freeze, normal_parameter, squared_error
from paddle_embodied.nn.unipc import UniPC, noise_levels
from paddle_embodied.ops.arrays import to_array

_BLOCKS = ("text.*", "generator.*")
Context = tuple[Captions, list[tuple[Tensor, Tensor]]]  # with each layer's keys and values of the text


class ModalityEmbedding(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = normal_parameter(self, [width], width**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight


class Cosmos3Policy(nn.Layer):
    plan = ParallelPlan(
        units=("embed_tokens", *_BLOCKS),
        recompute=_BLOCKS,
        float32=("time_embedder", "proj_in", "proj_out", "norm", *ACTION_LAYERS),
        lora_targets=tuple(f"generator.*.self_attn.{name}_proj" for name in "qkvo"),
        lora_trained=ACTION_LAYERS,
    )

    def __init__(self, config: Cosmos3Config, action_width: int) -> None:
        super().__init__()
        self.config = config
        size, width, patch = config.language, config.language.width, PATCH**2 * config.vae.channels
        self.embed_tokens = Embedding(config.vocab_size, width)
        self.text = nn.LayerList(Qwen3Layer(size, keys_only=i == size.layers - 1) for i in range(size.layers))
        self.time_embedder = MLP(TIME_WIDTH, width, "silu", width)
        self.proj_in = Linear(patch, width, std=patch**-0.5)
        self.action_proj_in = DomainLinear(config.domains, action_width, width)
        self.action_modality_embed = ModalityEmbedding(width)
        self.generator = nn.LayerList(Qwen3Layer(size) for _ in range(size.layers))
        self.norm = RMSNorm(width, size.epsilon)
        self.proj_out = Linear(width, patch, std=width**-0.5)
        self.action_proj_out = DomainLinear(config.domains, width, action_width)

        last, attention = self.text[-1], self.text[-1].self_attn  # these never reach the loss
        unread = (attention.q_proj, attention.q_norm, attention.o_proj, last.post_attention_layernorm, last.mlp)
        freeze(*filter(None, unread) if config.train_text_stream else (self.embed_tokens, self.text))

    def read_text(self, captions: Captions) -> Context:
        x, cache = self.embed_tokens(captions.tokens), []
        for layer in self.text:
            outputs = layer(x, captions.text_angles, captions.text_ranges)
            cache.append((outputs[0], outputs[1]))
            x = outputs[-1]
        return captions, cache

    def velocity(
        self, video: Tensor, actions: Tensor, time: Tensor, context: Context, batch: Cosmos3Batch
    ) -> tuple[Tensor, Tensor]:
        captions, cache = context
        time = self.time_embedder(time)
        time = paddle.gather(paddle.concat([time, time[:1] * 0]), batch.time_rows)
        actions = self.action_modality_embed(self.action_proj_in(actions, batch.domains))
        x = paddle.concat([self.proj_in(video).astype(time.dtype), actions.astype(time.dtype)]) + time
        for layer, (keys, values) in zip(self.generator, cache, strict=True):
            x = layer(x, captions.angles, captions.ranges, keys, values)[-1]
        video, actions = paddle.split(self.norm(x), [video.shape[0], actions.shape[0]])
        return self.proj_out(video), self.action_proj_out(actions, batch.domains)

    def forward(self, batch: Cosmos3Batch) -> dict[str, Tensor]:
        context = self.read_text(batch.captions)
        video, actions = self.velocity(batch.video.noisy, batch.actions.noisy, batch.time_features, context, batch)
        return {
            "video": squared_error(video, batch.video.target, batch.video.weights),
            "action": squared_error(actions, batch.actions.target, batch.actions.weights),
        }

    def denoise(self, batch: Cosmos3Batch) -> tuple[Tensor, Tensor]:
        """Video tokens and action rows, sampled from the first latent frame, the state and the caption."""
        config, flows = self.config, (batch.video, batch.actions)
        contexts = [self.read_text(captions) for captions in (batch.captions, batch.no_captions) if captions]
        solvers = [UniPC(noise_levels(config.inference_steps, config.sampling_shift)) for _ in flows]
        video, actions = batch.video.start, batch.actions.start
        for step in solvers[0].times:
            time = paddle.to_tensor(time_features(np.full(len(batch.latent_shapes), step / TRAIN_STEPS)))
            given, *without = (self.velocity(video, actions, time, context, batch) for context in contexts)
            guided = list(given)
            if without:
                guided = [free + config.guidance_scale * (v - free) for v, free in zip(given, without[0], strict=True)]
            video, actions = (
                solver.step(velocity.astype("float32") * flow.free, x)
                for solver, velocity, flow, x in zip(solvers, guided, flows, (video, actions), strict=True)
            )
        return video, actions

    def imagine(self, batch: Cosmos3Batch, sample: Sample) -> list[np.ndarray]:
        return [np.array(from_tokens(to_array(self.denoise(batch)[0]), batch.latent_shapes[0]), order="C")]

    def predict(self, batch: Cosmos3Batch, memory: Any = None) -> tuple[Tensor, None]:
        rows = self.denoise(batch)[1]
        return rows.reshape([len(batch.latent_shapes), -1, rows.shape[1]])[:, -self.config.action_horizon :], None

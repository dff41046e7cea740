"""Cosmos3's network.

Upstream, each layer holds two sets of weights. Text never looks at video or actions, so here the text stream runs
first and alone, and the generator reads its keys and values. Sampling then runs the text once, not at each step.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied.backbones.qwen3 import Qwen3Layer
from paddle_embodied.core.chunking import Steering
from paddle_embodied.core.family import ParallelPlan, TrainingBatch
from paddle_embodied.core.model import Offers
from paddle_embodied.core.sample import Sample, seeded
from paddle_embodied.core.trees import map_leaves
from paddle_embodied.models.cosmos3.config import ACTION_LAYERS, Cosmos3Config
from paddle_embodied.models.cosmos3.packing import (
    PATCH,
    TIME_WIDTH,
    Captions,
    Observations,
    PackedClips,
    Targets,
    action_tokens,
    from_tokens,
    noise_tokens,
    time_features,
)
from paddle_embodied.nn.embodiment import DomainLinear
from paddle_embodied.nn.flow import TRAIN_STEPS
from paddle_embodied.nn.layers import MLP, Embedding, Linear, RMSNorm, freeze, normal_parameter, squared_error
from paddle_embodied.nn.unipc import UniPC, noise_levels
from paddle_embodied.ops.arrays import to_array, to_tensor, to_tensors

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
        self.config, self.inference_steps = config, config.inference_steps
        self.offers = Offers(config.rtc, imagination=True)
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

        if config.train_text_stream:
            # Only the last text layer's keys and values are read, so the rest of it gets no gradient.
            last, attention = self.text[-1], self.text[-1].self_attn
            unread = (attention.q_proj, attention.q_norm, attention.o_proj, last.post_attention_layernorm, last.mlp)
            freeze(*filter(None, unread))
        else:
            freeze(self.embed_tokens, self.text)

    def read_text(self, captions: Captions) -> Context:
        x, cache = self.embed_tokens(captions.tokens), []
        for layer in self.text:
            outputs = layer(x, captions.text_angles, captions.text_ranges)
            cache.append((outputs[0], outputs[1]))
            x = outputs[-1]
        return captions, cache

    def velocity(
        self, video: Tensor, actions: Tensor, time: Tensor, context: Context, clips: PackedClips
    ) -> tuple[Tensor, Tensor]:
        captions, cache = context
        time = self.time_embedder(time)
        time = paddle.gather(paddle.concat([time, time[:1] * 0]), clips.time_rows)  # given tokens take the zeros
        actions = self.action_modality_embed(self.action_proj_in(actions, clips.domains))
        x = paddle.concat([self.proj_in(video).astype(time.dtype), actions.astype(time.dtype)]) + time
        for layer, (keys, values) in zip(self.generator, cache, strict=True):
            x = layer(x, captions.angles, captions.ranges, keys, values)[-1]
        video, actions = paddle.split(self.norm(x), [video.shape[0], actions.shape[0]])
        return self.proj_out(video), self.action_proj_out(actions, clips.domains)

    def forward(self, batch: TrainingBatch[PackedClips, Targets]) -> dict[str, Tensor]:
        clips, targets = batch.observations, batch.targets
        context = self.read_text(clips.captions)
        video, actions = self.velocity(
            targets.video.noisy, targets.actions.noisy, targets.time_features, context, clips
        )
        return {
            "video": squared_error(video, targets.video.velocity, targets.video.weights),
            "action": squared_error(actions, targets.actions.velocity, targets.actions.weights),
        }

    def denoise(
        self,
        clips: PackedClips,
        noises: Sequence[np.ndarray],
        empty_captions: Captions | None = None,
        steering: Steering | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Samples the video tokens and the action tokens together, with UniPC. `noises` has the start of each."""
        config = self.config
        context = self.read_text(clips.captions)
        empty_context = self.read_text(empty_captions) if empty_captions else None
        guided_above, guided_below = config.guidance_interval or (-math.inf, math.inf)
        levels = noise_levels(config.inference_steps, config.sampling_shift)
        video_solver, action_solver = UniPC(levels), UniPC(levels)
        video = clips.video.given + clips.video.mask * to_tensor(noises[0])
        actions = clips.actions.given + clips.actions.mask * to_tensor(noises[1])
        for step, level in zip(video_solver.times, video_solver.levels, strict=False):
            time = to_tensor(time_features(np.full(len(clips.latent_shapes), step / TRAIN_STEPS)))
            of_video, of_actions = self.velocity(video, actions, time, context, clips)
            if empty_context and guided_above < step < guided_below:
                plain_video, plain_actions = self.velocity(video, actions, time, empty_context, clips)
                of_video = plain_video + config.guidance_scale * (of_video - plain_video)
                of_actions = plain_actions + config.guidance_scale * (of_actions - plain_actions)
            if steering is not None:
                of_actions = steering.steered(of_actions.astype("float32"), actions, level)
            video = video_solver.step(of_video.astype("float32") * clips.video.mask, video)
            actions = action_solver.step(of_actions.astype("float32") * clips.actions.mask, actions)
        return video, actions

    def imagine(self, batch: TrainingBatch[PackedClips, Targets], sample: Sample) -> list[np.ndarray]:
        clips, rng = batch.observations, seeded("preview")
        noises = [rng.standard_normal(stream.mask.shape, np.float32) for stream in (clips.video, clips.actions)]
        video, _ = self.denoise(clips, noises)
        return [np.array(from_tokens(to_array(video), clips.latent_shapes[0]), order="C")]

    def predict(self, batch: Observations, memory: Any = None, steering: Steering | None = None) -> tuple[Tensor, None]:
        noises = noise_tokens(batch.clips, to_array(batch.video_noise), to_array(batch.noise))
        if steering is not None:
            steering = to_tensors(
                map_leaves(lambda x: action_tokens(batch.clips, x) if isinstance(x, np.ndarray) else x, steering)
            )
        _, rows = self.denoise(batch.clips, noises, batch.empty_captions, steering)
        by_sample = paddle.split(rows, list(batch.clips.action_rows))
        return paddle.stack([actions[-self.config.action_horizon :] for actions in by_sample]), None

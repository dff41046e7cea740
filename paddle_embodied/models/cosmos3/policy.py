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
from paddle_embodied.core.weights import WeightMap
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
from paddle_embodied.nn.naming import Renames, upstream_names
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
                unguided_video, unguided_actions = self.velocity(video, actions, time, empty_context, clips)
                of_video = unguided_video + config.guidance_scale * (of_video - unguided_video)
                of_actions = unguided_actions + config.guidance_scale * (of_actions - unguided_actions)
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


_DIFFUSERS: Renames = [
    (r"^(generator\..*)\.([qkv])_proj", r"\1.add_\2_proj"),
    (r"^(generator\..*)\.o_proj", r"\1.to_add_out"),
    (r"^(generator\..*)\.([qk])_norm", r"\1.norm_added_\2"),
    (r"^(generator\.\d+\.(mlp|\w+_layernorm)|norm)\.", r"\1_moe_gen."),
    (r"\.([qkv])_proj", r".to_\1"),
    (r"\.o_proj", ".to_out"),
    (r"\.([qk])_norm", r".norm_\1"),
    (r"^(text|generator)\.", "layers."),
    (r"^time_embedder\.fc", "time_embedder.linear_"),
    (r"^action_modality_embed\.weight", "action_modality_embed"),
]


def _doubled(prefix: str, backbone: str, suffix: str, *more: tuple[str, str]) -> Renames:
    """Names from transformers, with `suffix` on the generator's copy of each layer."""
    return [
        (r"^(generator\.\d+\.(self_attn\.)?\w+|norm)\.", rf"\1{suffix}."),
        (r"^(text|generator)\.", "layers."),
        (r"^(layers|embed_tokens|norm)", rf"{backbone}.\1"),
        (r"^proj_in", "vae2llm"),
        (r"^proj_out", "llm2vae"),
        (r"^action_proj_in", "action2llm"),
        (r"^action_proj_out", "llm2action"),
        *more,
        (r"^", prefix),
    ]


_LEROBOT = _doubled(
    "model.network.", "mot_backbone.model.language_model", "_gen", (r"^time_embedder\.fc", "time_embedder.linear_")
)
_NVIDIA = _doubled(
    "net.",
    "language_model.model",
    "_moe_gen",
    (r"^time_embedder\.fc1", "time_embedder.mlp.0"),
    (r"^time_embedder\.fc2", "time_embedder.mlp.2"),
    (r"^action_modality_embed\.weight", "action_modality_embed"),
)
# What a policy does not use: the text stream's output, the vision tower, sound, and LeRobot's copy of the VAE.
_UNREAD = (
    r".*\.lm_head\.weight",
    r".*\.(language_model|model)\.norm\.weight",
    r".*\.visual\..*",
    r"audio_(proj_in\..*|proj_out\..*|modality_embed)",
    r"model\.network\.vae\..*",
)


def weight_map(policy: nn.Layer, config: Cosmos3Config) -> WeightMap:
    width = config.language.width
    return WeightMap(
        upstream_names(policy, _DIFFUSERS, _LEROBOT, _NVIDIA),
        ignored=_UNREAD,
        optional=tuple(rf"{layer}\..*" for layer in ACTION_LAYERS),
        unused={"norm.weight": (width,), "lm_head.weight": (config.vocab_size, width)},
    )

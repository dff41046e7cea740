"""LingBot-VA's loss, and its closed loop: imagine a chunk, act on it, then remember what really happened."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones.wan_dit import LORA_TARGETS, diffusers_names
from paddle_embodied.backbones.wan_vae import Stream
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.family import ParallelPlan
from paddle_embodied.core.model import Offers
from paddle_embodied.core.sample import Sample, seeded
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models.lingbot_va.clips import TrainingBatch
from paddle_embodied.models.lingbot_va.config import LingBotVAConfig
from paddle_embodied.models.lingbot_va.processing import Observation
from paddle_embodied.models.lingbot_va.rollout import Cache, Rollout, Transformer
from paddle_embodied.nn.layers import squared_error
from paddle_embodied.nn.naming import upstream_names
from paddle_embodied.ops.arrays import to_array, to_tensors

PREVIEW_CHUNKS = 4


@dataclass(frozen=True)
class Memory:
    """An episode, while a chunk is being carried out."""

    cameras: tuple[str, ...]
    streams: Sequence[Stream]  # the video encoder's, for each camera
    caches: Sequence[Cache]
    frame: int  # where the chunk starts
    first: Tensor | None  # the episode's first frame, if the chunk holds it
    actions: Tensor
    steps: int  # how many of them the robot was given


class LingBotVAPolicy(nn.Layer):
    """Not a `FlowPolicy`: a call samples video and then actions, and carries a cache from one chunk to the next."""

    offers = Offers(imagination=True)
    plan = ParallelPlan(
        units=("dit.blocks.*",),
        recompute=("dit.blocks.*",),
        float32=("dit.time", "dit.action_time", "dit.head", "dit.action_proj_out"),
        lora_targets=LORA_TARGETS,
        lora_trained=("dit.action_embedder", "dit.action_proj_out"),
    )
    encoders: Any

    def __init__(self, config: LingBotVAConfig, action_width: int) -> None:
        super().__init__()
        self.config = config
        self.dit = Transformer(config.dit, action_width)

    def forward(self, batch: TrainingBatch) -> dict[str, Tensor]:
        dit, video, actions = self.dit, batch.video, batch.actions
        x = paddle.concat([dit.patch_embedding_mlp(video.inputs), dit.action_embedder(actions.inputs)])
        video_time, action_time = dit.time(video.time_features), dit.action_time(actions.time_features)
        embedding = paddle.concat([video_time.embedding, action_time.embedding])
        modulation = paddle.concat([video_time.modulation, action_time.modulation])
        split = video.target.shape[0]
        noisy, groups = split + actions.target.shape[0], batch.layout.groups
        context = dit.context(batch.text, batch.text_rows)
        x, _ = dit(paddle.gather(x, batch.order), modulation, context, batch.layout, outputs=noisy)
        video_velocity = dit.head(ops.part(x, 0, split), embedding, groups[:split])
        action_velocity = dit.action_head(ops.part(x, split), embedding, groups[split:noisy])
        return {
            "video": squared_error(video_velocity, video.target, video.weights),
            "action": squared_error(action_velocity, actions.target, actions.weights),
        }

    def predict(self, batch: Observation, memory: Memory | None = None) -> tuple[Tensor, Memory]:
        """A single image starts an episode. To go on, `batch` has the image after each action of the last chunk."""
        config, rollout = self.config, Rollout(self.dit, self.config, batch)
        first: Tensor | None = None
        if memory is None or all(view.shape[0] == 1 for view in batch.views):
            streams, caches, frame = [Stream() for _ in batch.views], rollout.start(), 0
            first = self._encode(batch, slice(-1, None), streams)
        else:
            _check_continues(batch, memory)
            streams, frame = [stream.copy() for stream in memory.streams], memory.frame + config.chunk_frames
            video = self._encode(batch, slice(config.image_stride - 1, None, config.image_stride), streams)
            video = video if memory.first is None else paddle.concat([memory.first, video])
            caches = rollout.remember(memory.caches, memory.frame, video, memory.actions)
        _, actions, caches = rollout.predict(caches, frame, first, batch)
        planned = actions if first is None else actions[config.actions_per_frame :]
        return planned.unsqueeze(0), Memory(batch.cameras, streams, caches, frame, first, actions, planned.shape[0])

    def _encode(self, batch: Observation, images: slice, streams: Sequence[Stream]) -> Tensor:
        encoder = self.encoders["vae"].encoder
        latents = [
            to_array(encoder(view[images].unsqueeze(0), stream))[0]
            for view, stream in zip(batch.views, streams, strict=True)
        ]
        return paddle.to_tensor(batch.tiling.to_tokens(latents))

    def imagine(self, batch: TrainingBatch, sample: Sample) -> list[np.ndarray]:
        """Each camera's latents, in open loop from the first frame: every chunk follows on from those imagined."""
        config, rng, real = self.config, seeded("preview"), sample.extras["views"]
        frames = min(len(real[0]), PREVIEW_CHUNKS * config.chunk_frames)
        starts = range(0, frames, config.chunk_frames)
        draws = [to_tensors(Observation.of(sample.with_extras(views=()), rng, config)) for _ in starts]
        rollout, tiling = Rollout(self.dit, config, draws[0]), draws[0].tiling
        first, caches, chunks = paddle.to_tensor(tiling.to_tokens([view[:1] for view in real])), rollout.start(), []
        for frame, drawn in zip(starts, draws, strict=True):
            video, actions, caches = rollout.predict(caches, frame, first if frame == 0 else None, drawn)
            if frame != starts[-1]:
                caches = rollout.remember(caches, frame, video, actions)
            chunks.append(to_array(video))
        return [view[:frames] for view in tiling.to_views(np.concatenate(chunks))]


def _check_continues(batch: Observation, memory: Memory) -> None:
    require(
        batch.cameras == memory.cameras,
        f"This episode began with the cameras {brief(memory.cameras)}. Send the same ones, or reset the policy.",
    )
    counts = sorted({view.shape[0] for view in batch.views})
    require(
        counts == [memory.steps],
        f"LingBot-VA needs the image after each of the last {memory.steps} actions, and got {brief(counts)} images. "
        "Carry out the whole chunk, or send a single image to start again.",
    )


_ACTION_TIME = (
    (r"action_time\.embedding\.fc", "condition_embedder_action.time_embedder.linear_"),
    (r"action_time\.projection", "condition_embedder_action.time_proj"),
)


def weight_map(policy: LingBotVAPolicy) -> WeightMap:
    layouts = [(*_ACTION_TIME, *diffusers_names("dit.", prefix)) for prefix in ("transformer.", "")]
    tensors = upstream_names(policy, *layouts)
    text = [item for name, item in tensors.items() if name.startswith("dit.text_embedding.")]
    return WeightMap(
        tensors,
        ignored=(r"(transformer\.)?patch_embedding\..*", r"condition_embedder_action\.text_embedder\..*"),
        # Upstream copies the whole condition embedder for actions, and never runs the copy's text part.
        unused={item.names[0].replace("condition_embedder", "condition_embedder_action"): item.shape for item in text},
    )

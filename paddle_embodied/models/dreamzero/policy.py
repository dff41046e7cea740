"""DreamZero's network: Wan's transformer, with tokens for actions and states beside those of the video."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones.wan_dit import LORA_TARGETS, Context, KeyValues, WanDiT, diffusers_names, original_names
from paddle_embodied.core.family import ParallelPlan
from paddle_embodied.core.model import Offers
from paddle_embodied.core.ranges import Slots
from paddle_embodied.core.sample import Sample
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models.dreamzero.config import DreamZeroConfig
from paddle_embodied.models.dreamzero.processing import DreamZeroBatch, Observation
from paddle_embodied.models.dreamzero.rollout import Rollout, imagine, observe
from paddle_embodied.models.dreamzero.tokens import Tokens, frame_patches
from paddle_embodied.nn.embodiment import ActionEncoder, CategoryMLP
from paddle_embodied.nn.layers import squared_error
from paddle_embodied.nn.naming import upstream_names
from paddle_embodied.ops.arrays import to_array, to_tensor

ROBOT_LAYERS = ("action_encoder", "state_encoder", "action_decoder")


def _one_slot(x: Tensor) -> Slots:
    """All embodiments share the same weights."""
    return Slots([0], x.shape[0])


class DreamZeroPolicy(nn.Layer):
    offers = Offers(imagination=True)
    plan = ParallelPlan(
        units=("dit.blocks.*",),
        recompute=("dit.blocks.*",),
        float32=("dit.time", "dit.head", *ROBOT_LAYERS),
        lora_targets=LORA_TARGETS,
        lora_trained=ROBOT_LAYERS,
    )
    encoders: Any

    def __init__(self, config: DreamZeroConfig, state_width: int, action_width: int) -> None:
        super().__init__()
        self.config, width, hidden = config, config.dit.width, config.hidden_width
        std = max(0.02, (3 * width) ** -0.5)  # the published 0.02 would mute a narrow model
        self.dit = WanDiT(config.dit)
        self.action_encoder = ActionEncoder(1, action_width, width, std)
        self.state_encoder = CategoryMLP(1, state_width, hidden, width, std)
        self.action_decoder = CategoryMLP(1, width, hidden, action_width, std)

    def key_values(self, tokens: Tokens, context: Context, past: Sequence[KeyValues] | None) -> list[KeyValues]:
        """Each layer's keys and values of clean video, for the cache."""
        time, video = self.dit.time(tokens.times), self.dit.patch_embedding(tokens.patches)
        return self.dit(video, time.modulation, context, tokens.layout, past, 0)[1]

    def velocity(
        self, tokens: Tokens, context: Context, past: Sequence[KeyValues] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Of the noisy video and of the actions."""
        time, video = self.dit.time(tokens.times), self.dit.patch_embedding(tokens.patches)
        slots = _one_slot(tokens.actions)
        actions = self.action_encoder(tokens.actions, tokens.action_times, slots)
        states = self.state_encoder(tokens.states, _one_slot(tokens.states))
        x = paddle.concat([actions.astype(video.dtype), video, states.astype(video.dtype)])
        noisy = slice(slots.tokens, slots.tokens + tokens.noisy)
        x, _ = self.dit(x, time.modulation, context, tokens.layout, past, noisy.stop)
        of_video = self.dit.head(ops.part(x, noisy.start), time.embedding, tokens.layout.groups[noisy])
        return of_video, self.action_decoder(ops.part(x, 0, noisy.start), slots)

    def forward(self, batch: DreamZeroBatch) -> dict[str, Tensor]:
        video, actions = self.velocity(batch.tokens, self.dit.context(batch.text, batch.text_rows, batch.clip))
        return {
            "dynamics": squared_error(video, batch.video_target, batch.video_weights),
            "action": squared_error(actions, batch.action_target, batch.action_weights),
        }

    def predict(self, batch: Observation, memory: Rollout | None = None) -> tuple[Tensor, Rollout]:
        rollout = observe(self, batch.seen, memory, self.encoders.features)
        video_noise, noise = to_array(batch.video_noise)[0], to_array(batch.noise)[0]
        _, actions = rollout.sample(frame_patches(video_noise), noise, batch.seen.state)
        return to_tensor(actions[None]), rollout

    def imagine(self, batch: DreamZeroBatch, sample: Sample) -> list[np.ndarray]:
        return [imagine(self, sample)]


def weight_map(policy: DreamZeroPolicy) -> WeightMap:
    wan = original_names("dit.")
    optional = [rf"{layer}\..*" for layer in ROBOT_LAYERS]
    if not policy.config.reads_first_frame:  # Wan2.2 has no image cross-attention
        optional += [r"dit\.img_emb\..*", r".*\.cross_attn\.\w+_img\..*"]
    return WeightMap(
        upstream_names(policy, [*wan, ("^", "action_head.model.")], wan, diffusers_names("dit.")),
        ignored=(r"action_head\.(text_encoder|image_encoder|vae)\..*",),
        optional=tuple(optional),
    )

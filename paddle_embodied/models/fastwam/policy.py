"""FastWAM's network.

Upstream the two experts share one attention in every layer. Video never looks at actions, so here the video expert
runs first and alone, and the action expert reads its keys and values. The result is the same.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied import ops
from paddle_embodied.backbones.wan_dit import (
    LORA_TARGETS,
    Context,
    KeyValues,
    WanDiT,
    WanTrunk,
    diffusers_names,
    original_names,
)
from paddle_embodied.backbones.wan_tokens import PATCH, TokenRows, WanSize, from_patches, time_features, to_patches
from paddle_embodied.core.family import ParallelPlan
from paddle_embodied.core.sample import Draw, Sample
from paddle_embodied.core.weights import Derived, WeightMap
from paddle_embodied.models.fastwam import processing
from paddle_embodied.models.fastwam.config import FastWamConfig
from paddle_embodied.models.fastwam.processing import Observations, Prompts, TrainingBatch
from paddle_embodied.nn import flow
from paddle_embodied.nn.flow_policy import FlowPolicy
from paddle_embodied.nn.layers import Linear, join_key_values, squared_error
from paddle_embodied.nn.naming import Renames, upstream_names
from paddle_embodied.nn.time_cache import time_input
from paddle_embodied.ops.arrays import to_tensors

Cache = Sequence[KeyValues]  # an entry a layer
_BLOCKS = ("video.blocks.*", "action.blocks.*")


class ActionExpert(WanTrunk):
    def __init__(self, size: WanSize, action_width: int) -> None:
        super().__init__(size)
        self.action_encoder = Linear(action_width, size.width, std=0.02)
        self.head = Linear(size.width, action_width, std=0.02)


def _joined(first: Cache, second: Cache) -> Cache:
    return [join_key_values(*pair) for pair in zip(first, second, strict=True)]


@dataclasses.dataclass(frozen=True)
class Observed:
    """What all the steps of one chunk of actions share."""

    prompts: Context  # the action expert's
    layout: TokenRows
    video_at: Callable[[float], Cache]  # the video's keys and values, as the actions see them at a time


class FastWamPolicy(FlowPolicy):
    def __init__(self, config: FastWamConfig, action_width: int, state_width: int) -> None:
        super().__init__(config.inference_steps, config.action_inference_shift or config.action_shift, config.rtc)
        self.offers = dataclasses.replace(self.offers, imagination=True)
        self.config, self.state_width = config, state_width
        self.video = WanDiT(config.video)
        self.action = ActionExpert(config.expert, action_width)
        self.proprio_encoder = Linear(state_width, config.video.text_width) if state_width else None
        robot_layers = ["action.action_encoder", "action.head"]
        if state_width:
            robot_layers.append("proprio_encoder")
        self.plan = ParallelPlan(
            units=_BLOCKS,
            recompute=_BLOCKS,
            float32=("*.time", "video.head", *robot_layers),
            lora_targets=LORA_TARGETS,
            lora_trained=tuple(robot_layers),
        )

    def contexts(self, prompts: Prompts, reuse: bool) -> list[Context]:
        """The video expert's, then the action expert's."""
        text = prompts.text
        if self.proprio_encoder is not None:
            text = paddle.concat([text, self.proprio_encoder(prompts.states).astype(text.dtype)])
        return [expert.context(text, prompts.layout, reuse=reuse) for expert in (self.video, self.action)]

    def video_pass(
        self, patches: Tensor, times: Tensor, context: Context, layout: TokenRows, past: Cache | None, outputs: int
    ) -> tuple[Tensor | None, Cache]:
        """The velocity of the first `outputs` tokens, and the keys and values of all."""
        time = self.video.time(times)
        x, cache = self.video(self.video.patch_embedding(patches), time.modulation, context, layout, past, outputs)
        return self.video.head(x, time.embedding, layout.groups[:outputs]) if outputs else None, cache

    def action_pass(self, noisy: Tensor, times: Tensor, context: Context, layout: TokenRows, seen: Cache) -> Tensor:
        expert = self.action
        x, _ = expert(expert.action_encoder(noisy), expert.time(times).modulation, context, layout, seen)
        return expert.head(x)

    def forward(self, batch: TrainingBatch) -> dict[str, Tensor]:
        video, actions, futures = batch.video, batch.actions, batch.video.target.shape[0]
        video_context, action_context = self.contexts(batch.prompts, reuse=False)
        motion, seen = self.video_pass(video.inputs, video.time_features, video_context, video.layout, None, futures)
        if self.config.variant != "joint":  # the actions do not see the noisy future
            seen = [(ops.part(keys, futures), ops.part(values, futures)) for keys, values in seen]
        velocity = self.action_pass(actions.inputs, actions.time_features, action_context, actions.layout, seen)
        return {
            "video": squared_error(motion, video.target, video.weights),
            "action": squared_error(velocity, actions.target, actions.weights),
        }

    def same_times(self, sigma: float) -> Tensor:
        """One row of time features, which all samples share while they are sampled."""
        return time_input(time_features(np.array([sigma], np.float64), self.config.video.time_width))

    def observe(self, batch: Observations) -> Observed:
        video_context, action_context = self.contexts(batch.prompts, reuse=True)
        video = _VideoSampler(self, batch, video_context)
        if self.config.variant == "joint":
            return Observed(action_context, batch.action_rows, _JointVideo(video, self.times()).at)
        seen = video.present
        if self.config.variant == "idm":
            seen = _joined(seen, video.future_pass(video.sample(), 0, needs_velocity=False)[1])
        return Observed(action_context, batch.action_rows, lambda _: seen)

    def velocity(self, x: Tensor, t: float, context: Observed) -> Tensor:
        tokens, times = x.reshape([-1, x.shape[-1]]), self.same_times(t)
        return self.action_pass(tokens, times, context.prompts, context.layout, context.video_at(t)).reshape(x.shape)

    def imagine(self, batch: TrainingBatch, sample: Sample) -> list[Tensor]:
        """For previews: the sample's present frame and a sampled future, as latents."""
        noises = [processing.draw_noise(sample, Draw(0, 0), self.config, batch.actions.inputs.shape[1])]
        seen = processing.observation_batch([sample], noises, self.config, self.state_width)
        seen = to_tensors(dataclasses.replace(seen, video_noise=processing.video_noise([sample], noises)))
        future = _VideoSampler(self, seen, self.contexts(seen.prompts, reuse=True)[0]).sample()
        latents = from_patches(paddle.concat([seen.present, future]), *sample.extras["latents"].shape[1:3])
        return [latents.transpose([1, 2, 3, 0])]


class _VideoSampler:
    """The video expert's passes for one batch. The present frame is run once, and its keys and values are kept."""

    def __init__(self, policy: FastWamPolicy, batch: Observations, context: Context) -> None:
        self.policy, self.batch, self.context = policy, batch, context
        self.levels = flow.schedule(policy.inference_steps, policy.config.video_shift).tolist()
        clean = policy.same_times(0)
        _, self.present = policy.video_pass(batch.present, clean, context, batch.present_rows, None, 0)

    def noise(self) -> Tensor:
        """As patches, without the padding."""
        noise, grids = self.batch.video_noise, self.batch.grids
        return paddle.concat([to_patches(noise[i, ..., : PATCH * columns]) for i, (_, columns) in enumerate(grids)])

    def future_pass(self, future: Tensor, sigma: float, needs_velocity: bool = True) -> tuple[Any, Cache]:
        times, outputs = self.policy.same_times(sigma), future.shape[0] if needs_velocity else 0
        return self.policy.video_pass(future, times, self.context, self.batch.future_rows, self.present, outputs)

    def sample(self) -> Tensor:
        return flow.euler(lambda x, sigma: self.future_pass(x, sigma)[0], self.noise(), self.levels)


class _JointVideo:
    """Denoises the future in step with the actions. Only one step's keys and values are in memory at a time."""

    def __init__(self, video: _VideoSampler, action_times: Sequence[float]) -> None:
        self.video, self.action_times = video, action_times
        self._restart()

    def _restart(self) -> None:
        self._steps = flow.euler_steps(self._velocity, self.video.noise(), self.video.levels)
        self._steps_done = 0
        self._seen: Cache = ()

    def _velocity(self, future: Tensor, sigma: float) -> Any:
        is_last = sigma == self.video.levels[-2]  # nothing reads the future that the last step would reach
        velocity, cache = self.video.future_pass(future, sigma, needs_velocity=not is_last)
        self._seen = _joined(cache, self.video.present)
        return 0.0 if is_last else velocity

    def at(self, t: float) -> Cache:
        """The keys and values of the video step that goes with the actions' step at `t`."""
        steps = sum(start >= t for start in self.action_times[:-1])
        if steps < self._steps_done:
            self._restart()
        while self._steps_done < steps:
            next(self._steps)
            self._steps_done += 1
        return self._seen


def narrowed(video: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A video expert's tensor, interpolated along each axis with its ends kept.

    A matrix that loses inputs is scaled up, so that its outputs keep their size.
    """
    array = video
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            places = np.linspace(0, array.shape[axis] - 1, size)
            below, above = (array.take(edge(places).astype(int), axis) for edge in (np.floor, np.ceil))
            share = (places % 1).astype(np.float32).reshape(-1, *[1] * (len(shape) - axis - 1))
            array = below + (above - below) * share
    return array * (video.shape[-1] / shape[-1]) ** 0.5 if len(shape) > 1 else array


def _mixture(prefix: str) -> Renames:
    video, action = (original_names(f"{name}.", f"mot.mixtures.{name}.") for name in ("video", "action"))
    return [*video, *action, ("^", prefix)]


def weight_map(policy: FastWamPolicy) -> WeightMap:
    lerobot = [*_mixture("model."), (r"mixtures\.(\w+)\.blocks\.(\d+)", r"layers.\2.blocks.\1")]
    layouts = (lerobot, _mixture("model."), _mixture(""), original_names("video."), diffusers_names("video."))
    tensors = upstream_names(policy, *layouts)
    robot_layers = ("action.action_encoder.", "action.head.", "proprio_encoder.")
    trunk = [name for name in tensors if name.startswith("action.") and not name.startswith(robot_layers)]
    ignored = [r"optimizer\..*"]
    if policy.proprio_encoder is None:
        ignored.append(r"(model\.)?proprio_encoder\..*")
    return WeightMap(
        tensors,
        ignored=tuple(ignored),
        optional=tuple(f"{layer}(weight|bias)" for layer in robot_layers),  # their widths are the robot's
        derived={name: Derived(name.replace("action", "video", 1), narrowed) for name in trunk},
    )

"""Sampling, one block at a call. Only video that was really seen enters the cache; imagined video is dropped."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.backbones.wan_dit import Context, KeyValues
from paddle_embodied.backbones.wan_tokens import TextRows, from_patches
from paddle_embodied.core.encoders import Features, Pending
from paddle_embodied.core.sample import Sample, seeded
from paddle_embodied.models.dreamzero.processing import Seen, first_frame_inputs, open_scene
from paddle_embodied.models.dreamzero.tokens import Scene, Sequencer, Tokens, frame_patches
from paddle_embodied.nn.flow import TRAIN_STEPS
from paddle_embodied.nn.layers import join_key_values
from paddle_embodied.nn.time_cache import time_input
from paddle_embodied.nn.unipc import UniPC, noise_levels
from paddle_embodied.ops.arrays import to_array, to_tensor, to_tensors
from paddle_embodied.transforms.images import to_signed


@dataclass(frozen=True)
class Branch:
    """One prompt, and each layer's keys and values of the frames seen under it."""

    context: Context
    cache: list[KeyValues] | None = None

    def _tokens(self, sequencer: Sequencer) -> Tokens:
        cached = 0 if self.cache is None else self.cache[0][0].shape[0]
        tokens = sequencer.tokens([self.context.text.shape[0]], cached)
        return to_tensors(dataclasses.replace(tokens, times=time_input(tokens.times)))

    def velocity(self, policy: Any, sequencer: Sequencer) -> tuple[np.ndarray, np.ndarray]:
        video, actions = policy.velocity(self._tokens(sequencer), self.context, self.cache)
        return to_array(video.astype("float32")), to_array(actions.astype("float32"))

    def extended(self, policy: Any, sequencer: Sequencer) -> Self:
        """With the sequencer's clean frames added to the cache."""
        new = policy.key_values(self._tokens(sequencer), self.context, self.cache)
        cache = new if self.cache is None else [join_key_values(*pair) for pair in zip(self.cache, new, strict=True)]
        return dataclasses.replace(self, cache=cache)


@dataclass(frozen=True)
class Rollout:
    """The memory of an episode since its last start. Replaced, never edited."""

    policy: Any
    scene: Scene
    branches: tuple[Branch, ...]  # the prompt's, then the negative prompt's if there is guidance
    task: tuple[str, str] | None = None
    block: int = -1  # the one to sample next

    @classmethod
    def start(
        cls, policy: Any, scene: Scene, first: np.ndarray, prompts: Sequence[np.ndarray], clip: np.ndarray
    ) -> Self:
        """From the patches of frame 0, and the features of the prompts and of that frame."""
        branches = []
        for prompt in prompts:
            layout = to_tensors(TextRows.of([len(prompt)], scene.config.max_text_tokens))
            branches.append(Branch(policy.dit.context(to_tensor(prompt), layout, to_tensor(clip), reuse=True)))
        return cls(policy, scene, tuple(branches)).after(first)

    def after(self, seen: np.ndarray) -> Self:
        """With the clean patches of the present block in the cache."""
        sequencer = Sequencer(self.scene.config)
        sequencer.add_clean(self.scene.video(self.block, seen, 0.0))
        branches = tuple(branch.extended(self.policy, sequencer) for branch in self.branches)
        return dataclasses.replace(self, branches=branches, block=self.block + 1)

    def velocity(
        self, video: np.ndarray, video_sigma: float, actions: np.ndarray, action_sigma: float, state: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of the video, which is guided, and of the actions, which are not."""
        scene, block, sequencer = self.scene, self.block, Sequencer(self.scene.config)
        steps, present = (scene.vectors(block, values, action_sigma) for values in (actions, state))
        sequencer.add_block(scene.video(block, video, video_sigma), steps, present)
        of_video, of_actions = self.branches[0].velocity(self.policy, sequencer)
        if len(self.branches) > 1:
            unwanted, _ = self.branches[1].velocity(self.policy, sequencer)
            of_video = unwanted + scene.config.guidance * (of_video - unwanted)
        return of_video.reshape(video.shape), of_actions

    def sample(self, video: np.ndarray, actions: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next block's patches and actions, from their noise."""
        config = self.scene.config
        levels = noise_levels(config.inference_steps, config.shift)
        video_solver = UniPC(levels + config.video_final_noise * (1 - levels / levels[0]))
        action_solver = UniPC(levels)
        for step, (video_time, action_time) in enumerate(zip(video_solver.times, action_solver.times, strict=True)):
            if step not in config.reused_steps:
                velocity = self.velocity(video, video_time / TRAIN_STEPS, actions, action_time / TRAIN_STEPS, state)
            video, actions = video_solver.step(velocity[0], video), action_solver.step(velocity[1], actions)
        return video, actions


def observe(policy: Any, seen: Seen, memory: Rollout | None, features: Features) -> Rollout:
    """Caches what the robot saw. A lone frame, a new task or a full clip starts afresh from the present frame."""
    config, video = policy.config, seen.video
    if memory and memory.task == seen.task and len(video) > 1 and memory.block + 1 < config.max_blocks:
        latents = features(Pending("vae", to_signed(video)))
        return memory.after(frame_patches(latents[1:]))  # the first stands for the lead-in
    inputs = first_frame_inputs(video[-1], 1 + config.max_blocks * config.block_pictures, config)
    first = {name: features(pending) for name, pending in inputs.items()}
    condition = first.get("condition")
    latents = features(Pending("vae", to_signed(video[-1:]))) if condition is None else condition[:1]
    scene = open_scene(config, latents, condition)
    prompts = [seen.prompt]
    if seen.negative_prompt:
        prompts.append(features(seen.negative_prompt))
    rollout = Rollout.start(policy, scene, frame_patches(latents), prompts, first["clip"])
    return dataclasses.replace(rollout, task=seen.task)


def imagine(policy: Any, sample: Sample) -> np.ndarray:
    """The latents of a training clip, dreamt block by block from its first frame and its recorded states. Unguided."""
    assert sample.state is not None
    config, extras, rng = policy.config, sample.extras, seeded("preview")
    latents = extras["latents"]
    blocks = [frame_patches(latents[:1])]
    scene = open_scene(config, latents, extras.get("condition"))
    rollout = Rollout.start(policy, scene, blocks[0], [extras["text"]], extras["clip"])
    shapes = (config.block_frames, *blocks[0].shape[1:]), (config.action_horizon, sample.targets.shape[1])
    for block, state in enumerate(sample.state):
        if block:
            rollout = rollout.after(blocks[-1])
        video, actions = (rng.standard_normal(shape, np.float32) for shape in shapes)
        blocks.append(rollout.sample(video, actions, state[None])[0])
    return from_patches(np.concatenate(blocks).reshape(-1, shapes[0][-1]), *latents.shape[1:3]).transpose(1, 2, 3, 0)

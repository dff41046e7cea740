"""Sampling chunk after chunk against a cache of keys and values.

Nothing here is changed in place, so a call that fails leaves an episode's memory as it was.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor
from typing_extensions import Self

from paddle_embodied.backbones.wan_dit import KeyValues, TimePath, WanHead, WanTrunk
from paddle_embodied.backbones.wan_tokens import (
    PATCH,
    TextRows,
    TokenRows,
    WanSize,
    grid_positions,
    grid_radians,
    time_features,
    to_patches,
)
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.models.lingbot_va.clips import action_positions
from paddle_embodied.models.lingbot_va.config import LingBotVAConfig
from paddle_embodied.models.lingbot_va.processing import Observation
from paddle_embodied.nn import flow
from paddle_embodied.nn.layers import Linear, join_key_values
from paddle_embodied.nn.positions import Angles
from paddle_embodied.nn.time_cache import time_input
from paddle_embodied.ops.arrays import to_tensors


class Transformer(WanTrunk):
    def __init__(self, size: WanSize, action_width: int) -> None:
        super().__init__(size)
        self.patch_embedding_mlp = Linear(size.in_channels * PATCH**2, size.width)
        self.head = WanHead(size)
        self.action_embedder = Linear(action_width, size.width)
        self.action_time = TimePath(size)
        self.action_proj_out = Linear(size.width, action_width)

    def action_head(self, x: Tensor, embedding: Tensor, groups: Tensor) -> Tensor:
        return self.action_proj_out(self.head(x, embedding, groups, project=False))


@dataclass(frozen=True)
class Cache:
    """Each block's keys and values of past chunks, oldest first, under one prompt."""

    blocks: Sequence[KeyValues] | None = None

    def __len__(self) -> int:
        return self.blocks[0][0].shape[0] if self.blocks else 0

    def last(self, tokens: int) -> Self:
        if not self.blocks or len(self) <= tokens:
            return self
        return type(self)([(keys[-tokens:], values[-tokens:]) for keys, values in self.blocks] if tokens else None)

    def extended(self, blocks: Sequence[KeyValues]) -> Self:
        return type(self)(list(map(join_key_values, self.blocks, blocks)) if self.blocks else blocks)


@dataclass(frozen=True)
class Track:
    """The video or the actions of one chunk."""

    is_video: bool
    groups: Tensor  # each token's time row: 0 for the frame that is given, else 1
    angles: Angles
    given: Tensor | None  # the episode's first frame, or the zero actions that go with it

    def with_given(self, x: Tensor) -> Tensor:
        """`x`, with the given frame in place of its first one."""
        return x if self.given is None else paddle.concat([self.given, x[self.given.shape[0] :]])


def _levels(steps: int, shift: float) -> list[float]:
    """Shifted in float32, as upstream does. With LIBERO's small shift, that rounding moves actions by over 1e-4."""
    return flow.shifted(flow.schedule(steps, 1.0).astype(np.float32), shift).tolist()


class Rollout:
    """Samples for one observation. There is a cache for the prompt and, with guidance, one for the empty prompt."""

    def __init__(self, network: Transformer, config: LingBotVAConfig, seen: Observation) -> None:
        self.network, self.config, self.seen = network, config, seen
        is_guided = max(config.video_guidance, config.action_guidance) > 1
        texts = [seen.text, seen.no_text] if is_guided else [seen.text]
        self.contexts = [
            network.context(text, to_tensors(TextRows.of([text.shape[0]], config.max_text_tokens)), reuse=True)
            for text in texts
        ]
        self.video_tokens, self.action_tokens = config.chunk_frames * seen.tiling.tokens, seen.noise.shape[1]
        self.capacity = config.window // 2 * (self.video_tokens + self.action_tokens)

    def start(self) -> list[Cache]:
        return [Cache() for _ in self.contexts]

    def predict(
        self, caches: Sequence[Cache], frame: int, first: Tensor | None, drawn: Observation
    ) -> tuple[Tensor, Tensor, list[Cache]]:
        """The video and actions of the chunk at `frame`, and the caches without what they pushed out.

        `first` is the episode's first frame, for the chunk that holds it. `drawn` gives the starting noise.
        """
        config = self.config
        video_track, action_track = self._tracks(frame, first)
        levels = _levels(config.video_steps, config.video_shift)
        levels = levels if config.video_steps_run is None else levels[: config.video_steps_run + 1]
        caches = self._make_room(caches, self.video_tokens)
        video = self._denoise(video_track, to_patches(drawn.video_noise[0]), levels, caches, config.video_guidance)
        for_actions = caches if config.action_guidance > 1 else caches[:1]
        imagined = self._make_room(self._extend(for_actions, video_track, video, levels[-1]), self.action_tokens)
        levels = _levels(config.action_steps, config.action_shift)
        noise = drawn.noise[0] * self.seen.used
        actions = self._denoise(action_track, noise, levels, imagined, config.action_guidance)
        return video, actions, self._make_room(caches, self.video_tokens + self.action_tokens)

    def remember(self, caches: Sequence[Cache], frame: int, video: Tensor, actions: Tensor) -> list[Cache]:
        """Adds what happened in the chunk at `frame` to the caches that `predict` returned for it."""
        video_track, action_track = self._tracks(frame, None)
        return self._extend(self._extend(caches, video_track, video, 0.0), action_track, actions, 0.0)

    def _make_room(self, caches: Sequence[Cache], tokens: int) -> list[Cache]:
        return [cache.last(self.capacity - tokens) for cache in caches]

    def _tracks(self, frame: int, first: Tensor | None) -> list[Track]:
        config, frames, tracks = self.config, self.config.chunk_frames, []
        still = None if first is None else paddle.zeros_like(self.seen.noise[0, : config.actions_per_frame])
        for is_video, given, positions in (
            (True, first, grid_positions(frames, *self.seen.tiling.grid, frame)),
            (False, still, action_positions(frames, config.actions_per_frame, frame)),
        ):
            groups = np.arange(len(positions)) >= (0 if given is None else given.shape[0])
            angles = Angles.of(grid_radians(positions, config.dit.head_size))
            tracks.append(Track(is_video, to_tensors(groups.astype(np.int32)), to_tensors(angles), given))
        return tracks

    def _denoise(
        self, track: Track, noise: Tensor, levels: Sequence[float], caches: Sequence[Cache], guidance: float
    ) -> Tensor:
        def velocity(x: Tensor, level: float) -> Tensor:
            prompts = caches if guidance > 1 else caches[:1]
            found, *unprompted = self._passes(track, track.with_given(x), level, prompts, for_velocity=True)
            if unprompted:
                found = unprompted[0] + guidance * (found - unprompted[0])
            return found if track.is_video else found * self.seen.used

        return track.with_given(flow.euler(velocity, noise, levels))

    def _extend(self, caches: Sequence[Cache], track: Track, x: Tensor, level: float) -> list[Cache]:
        added = self._passes(track, x, level, caches, for_velocity=False)
        return [cache.extended(blocks) for cache, blocks in zip(caches, added, strict=True)]

    def _passes(self, track: Track, x: Tensor, level: float, caches: Sequence[Cache], for_velocity: bool) -> list:
        """For each cache, the velocity of these tokens, or else their keys and values."""
        network, count, results = self.network, x.shape[0], []
        head: Callable[..., Tensor]
        if track.is_video:
            embed, time_path, head = network.patch_embedding_mlp, network.time, network.head
        else:
            embed, time_path, head = network.action_embedder, network.action_time, network.action_head
        tokens, time = embed(x), time_path(time_input(time_features([0.0, level], network.size.time_width)))
        for cache, context in zip(caches, self.contexts, strict=False):
            seen, prompt = Ranges.blocks([count], [len(cache) + count]), Ranges.blocks([count], [context.text.shape[0]])
            layout = TokenRows(track.groups, track.angles, seen, prompt)
            y, key_values = network(tokens, time.modulation, context, layout, cache.blocks, None if for_velocity else 0)
            results.append(head(y, time.embedding, track.groups).astype("float32") if for_velocity else key_values)
        return results

"""What LingBot-VA sees. Each camera is encoded alone, and their latents are then tiled into one picture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.backbones.umt5_inputs import prompt_tokens
from paddle_embodied.backbones.wan_tokens import PATCH, from_patches, to_patches
from paddle_embodied.core.encoders import Pending
from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.core.text import Tokenizer
from paddle_embodied.models.lingbot_va.config import LingBotVAConfig
from paddle_embodied.transforms.images import to_signed


@dataclass(frozen=True)
class Tiling:
    """Cameras whose latents have these rows and columns, under `model.camera_layout`."""

    layout: str
    sizes: tuple[tuple[int, int], ...]

    @property
    def corners(self) -> list[tuple[int, int]]:
        rows, columns = self.sizes[-1]
        if self.layout == "row":
            return [(0, index * columns) for index in range(len(self.sizes))]
        return [(rows, 0), (0, 0), (0, columns)]

    @property
    def size(self) -> tuple[int, int]:
        rows, columns = np.add(self.corners, self.sizes).max(0).tolist()
        return rows, columns

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of tokens."""
        return self.size[0] // PATCH, self.size[1] // PATCH

    @property
    def tokens(self) -> int:
        """In one frame."""
        return self.grid[0] * self.grid[1]

    def _places(self, picture: np.ndarray) -> list[np.ndarray]:
        return [
            picture[:, top : top + rows, left : left + columns]
            for (top, left), (rows, columns) in zip(self.corners, self.sizes, strict=True)
        ]

    def to_tokens(self, views: Sequence[np.ndarray]) -> np.ndarray:
        picture = np.empty((len(views[0]), *self.size, views[0].shape[-1]), np.float32)
        for place, view in zip(self._places(picture), views, strict=True):
            place[:] = view
        return to_patches(picture.transpose(3, 0, 1, 2))

    def to_views(self, tokens: np.ndarray) -> list[np.ndarray]:
        return [view.copy() for view in self._places(from_patches(tokens, *self.size).transpose(1, 2, 3, 0))]


@dataclass(frozen=True)
class ForEncoders(Transform):
    """Names what the frozen encoders should read. When serving the pixels stay, since the policy streams them."""

    tokenizer: Tokenizer
    config: LingBotVAConfig
    sizes: Mapping[str, tuple[int, int]]  # camera -> height and width
    mirror: bool

    def _views(self, images: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """An absent camera is black, so that the others keep their places. At the end of a row it is left out."""
        cameras, frames = list(self.sizes), len(next(iter(images.values())))
        while self.config.camera_layout == "row" and cameras[-1] not in images:
            cameras.pop()
        views = [
            images[camera] if camera in images else np.zeros((frames, *self.sizes[camera], 3), np.uint8)
            for camera in cameras
        ]
        return [to_signed(view[:, :, ::-1] if self.mirror else view) for view in views]

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        config, stride, views = self.config, self.config.vae.stride, self._views(sample.images)
        latent_sizes = tuple((view.shape[1] // stride, view.shape[2] // stride) for view in views)
        return sample.replace(images={}).with_extras(
            views=views,
            cameras=tuple(sample.images),
            tiling=Tiling(config.camera_layout, latent_sizes),
            text=Pending("text", prompt_tokens(self.tokenizer, sample.instruction, config.max_text_tokens)),
            no_text=Pending("text", prompt_tokens(self.tokenizer, "", config.max_text_tokens)),
        )

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        return sample.with_extras(views=[Pending("vae", view) for view in sample.extras["views"]])


@dataclass(frozen=True)
class Observation:
    """What `predict` takes: one robot's images since the last call."""

    views: Sequence[Any]  # [images, H, W, 3] in -1..1, for each camera
    cameras: tuple[str, ...]
    tiling: Tiling
    text: Any  # [tokens, text width]
    no_text: Any
    used: Any  # [action channels]: 1 for those that the robot has
    video_noise: Any  # [1, latent channels, a chunk's frames, rows, columns]
    noise: Any  # [1, a chunk's actions, action channels]

    @classmethod
    def of(cls, sample: Sample, rng: np.random.Generator, config: LingBotVAConfig) -> Self:
        given = {name: sample.extras[name] for name in ("views", "cameras", "tiling", "text", "no_text", "used")}
        tiling, frames = given["tiling"], config.chunk_frames
        video = rng.standard_normal((frames * tiling.tokens, PATCH**2 * config.vae.channels), np.float32)
        actions = rng.standard_normal((frames * config.actions_per_frame, len(given["used"])), np.float32)
        return cls(**given, video_noise=from_patches(video, *tiling.size)[None], noise=actions[None])

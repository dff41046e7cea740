"""From cameras and an instruction to what Cosmos3 reads: one picture a frame, and a caption."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from paddle_embodied.core.encoders import Pending
from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Robot, Sample, Transform
from paddle_embodied.core.text import Tokenizer
from paddle_embodied.models.cosmos3.config import Cosmos3Config
from paddle_embodied.transforms.images import fit_inside, resize

Size = tuple[int, int]  # height, width

_SEVERAL_VIEWS = "This video contains concatenated views from multiple camera perspectives."
_CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<|im_end|><|vision_start|>"
_NAMED_SHAPES = {"1,1": 1, "4,3": 4 / 3, "3,4": 3 / 4, "16,9": 16 / 9, "9,16": 9 / 16, "2,3": 2 / 3}


class Framing(NamedTuple):
    """The sizes that a robot's frames pass through."""

    view: Size  # each camera
    content: Size  # the joined views, shrunk to fit the canvas
    canvas: Size  # what the VAE is given
    cells: Size  # the latent cells that the content fills; the rest are dropped

    @classmethod
    def of(cls, robot: Robot, config: Cosmos3Config) -> Self:
        view, limit = next(iter(robot.cameras.values())), config.max_view_side
        if limit and max(view) > limit:
            view = fit_inside(view, limit, limit)
        cameras = len(robot.cameras)
        height, width = view[0] + view[0] // 2 * (cameras > 2), view[1] * (2 if cameras == 2 else 1)
        canvas = min(config.canvases, key=lambda size: abs(height / width - size[0] / size[1]))
        scale = min(canvas[0] / height, canvas[1] / width, 1)
        rows, columns = int(height * scale + 0.5), int(width * scale + 0.5)
        return cls(view, (rows, columns), canvas, (rows // config.vae.stride, columns // config.vae.stride))


def join_views(views: Sequence[np.ndarray]) -> np.ndarray:
    """Two views go side by side. Of more, the first goes on top, and the rest share a row of half its height."""
    if len(views) <= 2:
        return np.concatenate(views, axis=2)
    top, *others = views
    widths = np.diff(np.arange(len(others) + 1) * top.shape[2] // len(others)).tolist()
    row = [resize(view, top.shape[1] // 2, width) for view, width in zip(others, widths, strict=True)]
    return np.concatenate([top, np.concatenate(row, axis=2)], axis=1)


def on_canvas(frames: np.ndarray, framing: Framing) -> np.ndarray:
    """uint8 frames, filled out at the bottom and right: by mirroring, or with the edge if there is too little."""
    content = np.rint(resize(frames, *framing.content, "bicubic_antialias")).astype(np.uint8)
    gaps = np.subtract(framing.canvas, framing.content)
    padding = ((0, 0), (0, gaps[0]), (0, gaps[1]), (0, 0))
    return np.pad(content, padding, "reflect") if (gaps < framing.content).all() else np.pad(content, padding, "edge")


def caption(task: str, actions: int, robot: Robot, config: Cosmos3Config) -> str:
    """For a clip of `actions` steps. An empty task gives an empty caption."""
    if not task:
        return ""
    (height, width), seconds = Framing.of(robot, config).canvas, (actions + 1) / robot.fps
    if config.caption_style == "sentences":
        sentences = [
            task,
            _SEVERAL_VIEWS * (len(robot.cameras) > 1),
            config.view_description.strip(),
            f"The video is {int(seconds):.1f} seconds long and is of {robot.fps:.0f} FPS.",
            f"This video is of {height}x{width} resolution.",
        ]
        return " ".join(text.removesuffix(".") + "." for text in sentences if text)
    step = {
        "time": "0:00-{}:{:02d}".format(*divmod(round(seconds), 60)),
        "description": task if task[-1] in ".!?" else f"{task}.",
        "idle_frame": f"0 out of {actions + (config.use_state and robot.state_dim > 0)}.",
    }
    fields = {
        "cinematography": {"framing": f"{_SEVERAL_VIEWS} {config.view_description.strip()}".strip()},
        "actions": [step],
        "duration": f"{int(seconds)}s",
        "fps": float(int(robot.fps)),
        "resolution": {"H": height, "W": width},
        "aspect_ratio": min(_NAMED_SHAPES, key=lambda name: abs(math.log(_NAMED_SHAPES[name] * height / width))),
    }
    return json.dumps(fields)


@dataclass(frozen=True)
class FlipDims(Transform):
    """1 - x, as for a gripper that the model knows the other way round."""

    dims: tuple[int, ...]

    def _flipped(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isin(np.arange(values.shape[1]), self.dims), 1 - values, values)

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        state, actions = (None if rows is None else self._flipped(rows) for rows in (sample.state, sample.actions))
        return sample.replace(state=state, actions=actions)

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        return self._flipped(actions)


@dataclass(frozen=True)
class WhenAugmenting(Transform):
    """For a step that would otherwise also act when serving, as a crop does by keeping the centre."""

    step: Transform

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        return sample if rng is None else self.step.apply(sample, rng)


@dataclass(frozen=True)
class Compose(Transform):
    """Replaces the views by their picture's latents. An absent camera is black."""

    cameras: tuple[str, ...]
    framing: Framing

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        black = np.zeros(next(iter(sample.images.values())).shape, np.uint8)
        frames = join_views([sample.images.get(camera, black) for camera in self.cameras])
        return sample.replace(images={}).with_extras(latents=Pending("vae", on_canvas(frames, self.framing)))


@dataclass(frozen=True)
class Tokenize(Transform):
    """A task may hold several wordings, as in DROID. Augmentation picks one; otherwise the first is used."""

    tokenizer: Tokenizer
    robot: Robot
    config: Cosmos3Config

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        wordings = [text.strip() for text in sample.instruction.split(" | ") if text.strip()] or [""]
        task = wordings[0 if rng is None else rng.integers(len(wordings))]
        actions = self.config.action_horizon if sample.actions is None else len(sample.actions)
        tokens, no_tokens = (
            tuple(self.tokenizer.encode(_CHAT.format(text), special_tokens=False))
            for text in (caption(task, actions, self.robot, self.config), "")
        )
        require(
            len(tokens) <= self.config.max_text_tokens,
            f"The caption for '{task[:60]}' has {len(tokens)} tokens. Raise model.max_text_tokens "
            f"({self.config.max_text_tokens}), which costs nothing for shorter captions.",
        )
        return sample.with_extras(tokens=np.array(tokens), no_tokens=np.array(no_tokens))

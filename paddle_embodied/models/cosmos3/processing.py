"""Cosmos3's picture and its caption. The weights were trained on these wordings, so they must stay to the letter."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

from paddle_embodied.core import advantage
from paddle_embodied.core.encoders import Pending
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Robot, Sample, Transform
from paddle_embodied.models.cosmos3.config import Cosmos3Config
from paddle_embodied.transforms.images import fit_inside, resize

Size = tuple[int, int]  # height, width


class Tier(NamedTuple):
    """One of NVIDIA's classes of resolution."""

    longest_short_side: int
    canvases: tuple[Size, ...]
    training_shift: float


_TIERS = (
    Tier(256, ((256, 256), (256, 320), (320, 256), (192, 320), (320, 192)), 3.0),
    Tier(640, ((640, 640), (544, 736), (736, 544), (480, 832), (832, 480), (768, 512)), 5.0),
    Tier(960, ((960, 960), (832, 1104), (1104, 832), (720, 1280), (1280, 720)), 10.0),
)


def tier_of(size: Size) -> Tier:
    for tier in _TIERS:
        if min(size) <= tier.longest_short_side:
            return tier
    raise UserError(
        f"A picture of {size[0]}x{size[1]} is beyond Cosmos3's resolutions: its shorter side may be "
        f"{_TIERS[-1].longest_short_side}. Shrink the views with model.max_view_side."
    )


class Framing(NamedTuple):
    """The sizes that a robot's frames pass through."""

    view: Size  # each camera
    content: Size  # the joined views, shrunk to fit the canvas
    canvas: Size  # what the VAE is given
    cells: Size  # the latent cells that the content fills; the rest are dropped

    @classmethod
    def of(cls, robot: Robot, config: Cosmos3Config) -> Self:
        view, limit = config.view_size or next(iter(robot.cameras.values())), config.max_view_side
        if limit and max(view) > limit:
            view = fit_inside(view, limit, limit)
        height, width = joined_size(view, len(robot.cameras))
        canvases = config.canvases or tier_of((height, width)).canvases
        canvas = min(canvases, key=lambda size: abs(height / width - size[0] / size[1]))
        scale = min(canvas[0] / height, canvas[1] / width, 1)
        rows, columns = int(height * scale + 0.5), int(width * scale + 0.5)
        return cls(view, (rows, columns), canvas, (rows // config.vae.stride, columns // config.vae.stride))


def joined_size(view: Size, cameras: int) -> Size:
    height, width = view
    if cameras <= 2:
        return height, cameras * width
    return height + height // 2, width


def join_views(views: Sequence[np.ndarray], shrink: Callable[[np.ndarray, int, int], np.ndarray]) -> np.ndarray:
    """Two views go side by side. Of more, the first goes on top, and the rest share a row of half its height."""
    if len(views) <= 2:
        return np.concatenate(views, axis=2)
    top, *others = views
    edges = np.arange(len(others) + 1) * top.shape[2] // len(others)
    row = [shrink(view, top.shape[1] // 2, width) for view, width in zip(others, np.diff(edges).tolist(), strict=True)]
    return np.concatenate([top, np.concatenate(row, axis=2)], axis=1)


def join_rounding_down(views: Sequence[np.ndarray]) -> np.ndarray:
    """As NVIDIA and LeRobot do: whole grey levels are joined as float32 in 0..1, and then rounded down."""
    fractions = [np.rint(view).astype(np.float32) / 255 for view in views]
    return np.floor(join_views(fractions, _bilinear) * 255)


def _bilinear(frames: np.ndarray, height: int, width: int) -> np.ndarray:
    """Adds in PyTorch's order, columns first. Once the result is rounded down, its last bit decides a grey level."""
    for axis, size in ((2, width), (1, height)):
        last = frames.shape[axis] - 1
        centres = ((np.arange(size) + 0.5) * frames.shape[axis] / size - 0.5).clip(0, last)
        before = centres.astype(int)
        share = (centres - before).astype(np.float32).reshape(-1, *[1] * (frames.ndim - 1 - axis))
        frames = frames.take(before, axis) * (1 - share) + frames.take(np.minimum(before + 1, last), axis) * share
    return frames


def on_canvas(frames: np.ndarray, framing: Framing, method: str) -> np.ndarray:
    """uint8 frames, filled out at the bottom and right: by mirroring, or with the edge if there is too little."""
    content = np.rint(resize(frames, *framing.content, method)).astype(np.uint8)
    gaps = np.subtract(framing.canvas, framing.content)
    padding = ((0, 0), (0, gaps[0]), (0, gaps[1]), (0, 0))
    if (gaps < framing.content).all():
        return np.pad(content, padding, "reflect")
    return np.pad(content, padding, "edge")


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
    rounds_down: bool = False

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        black = np.zeros(next(iter(sample.images.values())).shape, np.uint8)
        views = [sample.images.get(camera, black) for camera in self.cameras]
        if self.rounds_down:
            canvas = on_canvas(join_rounding_down(views), self.framing, "bicubic_rounded")
        else:
            canvas = on_canvas(join_views(views, resize), self.framing, "bicubic_antialias")
        return sample.replace(images={}).with_extras(latents=Pending("vae", canvas))


def wordings(instruction: str) -> list[str]:
    """A task may hold several, as in DROID."""
    task, label = advantage.split(instruction)
    return [text.strip() + label for text in task.split(" | ") if text.strip()] or [label]


class ChooseWording(Transform):
    """Augmentation picks one. Otherwise the first is used."""

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        choices = wordings(sample.instruction)
        return sample.replace(instruction=choices[0 if rng is None else rng.integers(len(choices))])


END_OF_TURN = "<|im_end|>"
_SEVERAL_VIEWS = "This video contains concatenated views from multiple camera perspectives."
_NAMED_SHAPES = {"1,1": 1, "4,3": 4 / 3, "3,4": 3 / 4, "16,9": 16 / 9, "9,16": 9 / 16, "2,3": 2 / 3}  # width / height


def as_user_turn(text: str) -> str:
    """What Qwen3-VL's chat template prints for one turn, with the request for an answer."""
    return f"<|im_start|>user\n{text}{END_OF_TURN}\n<|im_start|>assistant\n"


def prompt(caption: str) -> str:
    """The answer is empty, and the video starts after it."""
    return f"{as_user_turn(caption)}{END_OF_TURN}<|vision_start|>"


def caption(task: str, actions: int, robot: Robot, config: Cosmos3Config) -> str:
    """For a clip of `actions` steps. An empty task gives an empty caption."""
    if not task:
        return ""
    write = _json_caption if config.caption_style == "json" else _sentence_caption
    return write(task, actions, robot, config)


def _sentence_caption(task: str, actions: int, robot: Robot, config: Cosmos3Config) -> str:
    height, width = Framing.of(robot, config).canvas
    seconds = (actions + 1) / robot.known_fps()
    sentences = [
        task,
        _SEVERAL_VIEWS if len(robot.cameras) > 1 else "",
        config.view_description.strip(),
        f"The video is {int(seconds):.1f} seconds long and is of {robot.known_fps():.0f} FPS.",
        f"This video is of {height}x{width} resolution.",
    ]
    return " ".join(text.removesuffix(".") + "." for text in sentences if text)


def _json_caption(task: str, actions: int, robot: Robot, config: Cosmos3Config) -> str:
    height, width = Framing.of(robot, config).canvas
    seconds = (actions + 1) / robot.known_fps()
    rows = actions + 1 if config.use_state and robot.state_dim else actions
    step = {
        "time": "0:00-{}:{:02d}".format(*divmod(round(seconds), 60)),
        "description": task if task[-1] in ".!?" else f"{task}.",
        "idle_frame": f"0 out of {rows}.",
    }
    fields = {
        "cinematography": {"framing": f"{_SEVERAL_VIEWS} {config.view_description.strip()}".strip()},
        "actions": [step],
        "duration": f"{int(seconds)}s",
        "fps": float(int(robot.known_fps())),
        "resolution": {"H": height, "W": width},
        "aspect_ratio": min(_NAMED_SHAPES, key=lambda name: abs(math.log(_NAMED_SHAPES[name] * height / width))),
    }
    return json.dumps(fields)

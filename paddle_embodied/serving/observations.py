"""Checks what a client sends, and turns it into a sample."""

import contextlib
import difflib
import io
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from paddle_embodied.core.errors import UserError, brief, require, unknown
from paddle_embodied.core.sample import Robot, Sample, Window, steps_at
from paddle_embodied.robots.statistics import Summary
from paddle_embodied.serving.history import Lookback
from paddle_embodied.transforms.images import fit_inside

KEYS = ("images", "state", "prompt", "embodiment", "previous_actions", "delay", "subtask")
MAX_PROMPT_CHARACTERS = 10_000
MAX_IMAGE_SIDE = 8192
MAX_FRAMES = 256
MAX_DECODED_BYTES = 1 << 28  # of one camera's JPEG frames
_SAME_PROPORTIONS = 0.97
_KEEP_HISTORY = "`History` and `ActionStream` keep them, if given the observation of every step."


def check_keys(observation: Any) -> None:
    """A client may send more than we read. But a key that is nearly one of ours, in place of that one, is a slip."""
    require(isinstance(observation, Mapping), "An observation is a map with `images`, `state` and `prompt`.")
    absent = [key for key in KEYS if key not in observation]
    for key in observation:
        if key not in KEYS and difflib.get_close_matches(str(key)[:80].lower(), absent, cutoff=0.8):
            raise unknown("key in the observation:", str(key)[:80], absent)


def default_prompt_for(runner: Any, given: str | None) -> str | None:
    if getattr(runner, "metadata", {}).get("takes_prompt", True):
        return given
    require(given is None, "This policy reads no text. Leave --default-prompt out.")
    return ""


def with_prompt(observation: Mapping[str, Any], default: str | None) -> Mapping[str, Any]:
    if observation.get("prompt") is not None:
        return observation
    check_keys(observation)
    require(
        default is not None,
        "The observation needs a `prompt`: the instruction, as text. Or start the server with --default-prompt.",
    )
    return {**observation, "prompt": default}


def checked_seed(seed: Any) -> int | None:
    require(seed is None or (type(seed) is int and seed >= 0), "`seed` must be a whole number, 0 or more.")
    return seed


def choose_robot(robots: Mapping[str, Robot], name: Any) -> Robot:
    if name is None:
        require(len(robots) == 1, f"The observation needs an `embodiment`, one of: {brief(robots)}.")
        return next(iter(robots.values()))
    if not isinstance(name, str) or name not in robots:
        raise unknown("embodiment", str(name)[:80], robots)
    return robots[name]


def to_sample(observation: Mapping[str, Any], robot: Robot, window: Window, streams: bool) -> Sample:
    """It has the steps of `window` in that order, as a training sample would."""
    prompt = observation.get("prompt")
    require(isinstance(prompt, str), "The observation needs a `prompt`: the instruction, as text.")
    require(len(str(prompt)) <= MAX_PROMPT_CHARACTERS, f"The prompt is over {MAX_PROMPT_CHARACTERS} characters.")
    subtask = observation.get("subtask")
    is_text = isinstance(subtask, str) and len(subtask) <= MAX_PROMPT_CHARACTERS
    require(subtask is None or is_text, f"`subtask` must be text of at most {MAX_PROMPT_CHARACTERS} characters.")
    lookback = Lookback.of(window, streams)
    images, states = _images(observation.get("images"), robot), _states(observation.get("state"), robot, lookback)
    step = _step(observation, lookback.span) if lookback.span else 0
    if not streams:
        images = {
            camera: _in_window(frames, lookback.frames, window.frames, step, f"'{camera}'")
            for camera, frames in images.items()
        }
    return Sample(
        images=images,
        state=None if states is None else _in_window(states, lookback.states, window.states, step, "`state`"),
        instruction=str(prompt),
        embodiment=robot.embodiment,
        frame_valid=None if step is None or streams else steps_at(step, window.frames)[1],
        state_valid=None if step is None else steps_at(step, window.states)[1],
        present_row=window.present_row,
        extras={"subtask": subtask} if subtask else {},
    )


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) >= 0


def _step(observation: Mapping[str, Any], most: int) -> int | None:
    """Steps past `most` are all alike. None is from a client that pads the history itself, and does not count."""
    require("step" in observation, f"This policy looks at earlier steps, so it needs those and `step`. {_KEEP_HISTORY}")
    step = observation["step"]
    require(step is None or _is_count(step), "`step` must be the number of steps since the episode began.")
    return None if step is None else min(int(step), most)


def _in_window(
    rows: np.ndarray, sent: tuple[int, ...], wanted: tuple[int, ...], step: int | None, name: str
) -> np.ndarray:
    """`rows` should be those of the offsets `sent`. At an episode's first step, that step is the whole history."""
    if len(sent) == 1 or (step == 0 and len(rows) == 1):
        return rows[-1:] if len(wanted) == 1 else rows[[-1] * len(wanted)]
    require(
        len(rows) == len(sent),
        f"{name} must have {len(sent)} steps, at {brief(sent)} from the present, and has {len(rows)}. {_KEEP_HISTORY}",
    )
    return rows[[sent.index(offset) for offset in wanted]]


def previous_chunk(observation: Mapping[str, Any], width: int) -> tuple[np.ndarray, int] | None:
    """The actions that are still to be played, [steps, width], and the delay. None if there are no such actions."""
    given, delay = observation.get("previous_actions"), observation.get("delay")
    delay = 0 if delay is None else delay
    require(_is_count(delay), "`delay` must be a whole number of steps, 0 or more.")
    if given is None:
        return None
    message = f"`previous_actions` must be finite numbers, [steps, {width}], in the robot's units."
    actions = _numbers(given, message)
    if not actions.size:
        return None
    require(actions.ndim == 2 and actions.shape[1] == width, message)
    return actions, int(delay)


def state_warnings(state: np.ndarray, trained: Summary) -> list[str]:
    """For a state that lies further outside the training range than that range is wide, as it does in wrong units."""
    low, high = trained.bounds
    widths = high - low
    margins = np.maximum(widths, 0.1 * widths.max())  # a joint that hardly moved in training may still sag a little
    outside = [
        f"state[{dim}] is {state[dim]:.4g}, and was {low[dim]:.4g} to {high[dim]:.4g}"
        for dim in np.flatnonzero((state < low - margins) | (state > high + margins))
    ]
    if not outside:
        return []
    return [f"The state is far outside its training range: {'; '.join(outside[:4])}. Check the units and joint order."]


def _numbers(given: Any, message: str) -> np.ndarray:
    try:
        values = np.asarray(given, np.float32)
    except (TypeError, ValueError, OverflowError):
        raise UserError(message) from None
    require(np.isfinite(values).all(), message)
    return values


def _files(frames: Any) -> list[bytes]:
    """The image files that were sent for one camera. Empty if something else was sent."""
    files = frames if isinstance(frames, list) else [frames]
    return files if all(isinstance(file, bytes) for file in files) else []


@contextlib.contextmanager
def _opened(files: list[bytes], camera: str) -> Iterator[list[Any]]:
    """Only the headers are read so far, since a small file can unfold into gigabytes."""
    from PIL import Image

    require(len(files) <= MAX_FRAMES, f"'{camera}' is over the limit of {MAX_FRAMES} frames.")
    try:
        pictures = [Image.open(io.BytesIO(file), formats=["JPEG", "PNG"]) for file in files]
        require(
            _pixel_bytes(pictures) <= MAX_DECODED_BYTES,
            f"'{camera}' is over the limit of {MAX_DECODED_BYTES >> 20} MiB of pixels.",
        )
        yield pictures
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise UserError(f"'{camera}' must be a JPEG or PNG file, or a list of them of one size.") from None


def _pixel_bytes(pictures: list[Any]) -> int:
    return sum(3 * picture.width * picture.height for picture in pictures)


def decoded_bytes(observation: Mapping[str, Any]) -> int:
    """The memory that the observation's JPEG frames will take."""
    images, total = observation.get("images"), 0
    if not isinstance(images, Mapping):
        return 0
    for camera, frames in images.items():
        if files := _files(frames):
            with _opened(files, str(camera)[:80]) as pictures:
                total += _pixel_bytes(pictures)
    return total


def _images(given: Any, robot: Robot) -> dict[str, np.ndarray]:
    cameras = robot.active_cameras
    if not robot.cameras:  # whatever the robot films, this policy does not look
        return {}
    if isinstance(given, Mapping):  # a dropped camera may be sent as absent
        given = {name: item for name, item in given.items() if item is not None or name not in robot.dropped_cameras}
    require(
        isinstance(given, Mapping) and set(given) == set(cameras),
        f"`images` must have the cameras {brief(cameras)}, with None for one that is absent; "
        f"it has {brief(str(name)[:80] for name in given) if isinstance(given, Mapping) else 'none'}.",
    )
    images = {}
    for camera in (camera for camera in cameras if given[camera] is not None):
        frames = given[camera]
        if files := _files(frames):
            with _opened(files, camera) as pictures:
                frames = np.stack([np.asarray(picture.convert("RGB")) for picture in pictures])
        is_image = isinstance(frames, np.ndarray) and frames.dtype == np.uint8 and frames.ndim in (3, 4)
        require(
            is_image and frames.shape[-1] == 3 and frames.size,
            f"'{camera}' must be a uint8 array [height, width, 3], or a JPEG.",
        )
        frames = frames.reshape(-1, *frames.shape[-3:])
        require(
            len(frames) <= MAX_FRAMES and max(frames.shape[1:3]) <= MAX_IMAGE_SIDE,
            f"'{camera}' is over the limit of {MAX_FRAMES} frames or {MAX_IMAGE_SIDE} pixels a side.",
        )
        images[camera] = frames if robot.takes_any_size else _without_letterbox(frames, cameras[camera])
    require(images, "Every camera is absent.")
    return images


def has_proportions(frames: np.ndarray, trained: tuple[int, int]) -> bool:
    height, width = frames.shape[1:3]
    return math.prod(fit_inside(trained, height, width)) >= _SAME_PROPORTIONS * height * width


def _without_letterbox(frames: np.ndarray, trained: tuple[int, int]) -> np.ndarray:
    """openpi's clients pad frames to a square with black."""
    if has_proportions(frames, trained):
        return frames
    height, width = frames.shape[1:3]
    rows, columns = fit_inside(trained, height, width)
    top, left = (height - rows) // 2, (width - columns) // 2
    inner = frames[:, top : top + rows, left : left + columns]
    return inner if np.count_nonzero(inner) == np.count_nonzero(frames) else frames


def _states(given: Any, robot: Robot, lookback: Lookback) -> np.ndarray | None:
    if not robot.state_dim:
        return None
    message = f"`state` must be {robot.state_dim} finite numbers."
    state = _numbers(given, message)
    require(state.shape[-1:] == (robot.state_dim,) and state.ndim <= min(2, len(lookback.states)), message)
    return state.reshape(-1, robot.state_dim)

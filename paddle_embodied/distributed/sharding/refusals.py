"""Stops a user's script with a message that names its line."""

import sys
import types
from pathlib import Path

import paddle

from paddle_embodied.core.errors import UserError

_LIBRARIES = tuple(f"{Path(file).parents[up]}/" for file, up in ((paddle.__file__, 0), (__file__, 1)))
_HELPERS = ("contextlib.py", "decorator.py")


def is_script(frame: types.FrameType) -> bool:
    file = frame.f_code.co_filename
    return not file.startswith((*_LIBRARIES, "<decorator")) and not file.endswith(_HELPERS)


def is_called_from(module: types.ModuleType) -> bool:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and not is_script(frame) and frame.f_code.co_filename != module.__file__:
        frame = frame.f_back
    return frame is not None and not is_script(frame)


def line_of(frame: types.FrameType, number: int) -> str:
    return f"{Path(frame.f_code.co_filename).name}, line {number}"


def script_frame() -> types.FrameType:
    """The innermost caller outside Paddle and this package."""
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_script(frame):
        frame = frame.f_back
    return frame


def script_line() -> str:
    frame = script_frame()
    return line_of(frame, frame.f_lineno)


def refuse_unless(condition: object, message: str) -> None:
    if not condition:
        raise UserError(f"{script_line()}: {message}")


def failing_script_line(error: BaseException) -> tuple[str, list[types.FrameType]]:
    """Where in the script an error arose, and the frames from there inwards."""
    line, trace = "The script", error.__traceback__
    frames: list[types.FrameType] = []
    while trace is not None:
        if is_script(trace.tb_frame):
            line, frames = line_of(trace.tb_frame, trace.tb_lineno), []
        frames.append(trace.tb_frame)
        trace = trace.tb_next
    return line, frames

"""Random access to a video's frames by their position, giving the same pixels as decoding it in order."""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import why_unreadable
from paddle_embodied.data.pixels import stack_frames

# Only plain containers: a playlist named .mp4 must not make FFmpeg open other files or the network.
_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "file"}


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError, IndexError) as error:
        raise UserError(f"{why_unreadable(path, error)}.") from None


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    with _explained(path), av.open(str(path), options=_OPTIONS) as container:
        yield container


def holds_depth(path: Path) -> bool:
    """One channel of more than 8 bits."""
    with opened(path) as container:
        return _is_deep_grey(container.streams.video[0])


def _is_deep_grey(stream: Any) -> bool:
    format = stream.codec_context.format
    return format is not None and len(format.components) == 1 and format.components[0].bits > 8


class VideoIndex:
    """When each frame is shown and which can be decoded from. Built from the packets, without decoding them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with opened(path) as container:
            stream = container.streams.video[0]
            packets = [
                (packet.dts if packet.pts is None else packet.pts, packet.is_keyframe)
                for packet in container.demux(stream)
                if packet.size and not packet.is_discard and not packet.is_corrupt
            ]
            self.tick = float(stream.time_base or 0)
            self.size = stream.codec_context.height, stream.codec_context.width
            self.holds_depth = _is_deep_grey(stream)
            declared_fps = float(stream.average_rate or 30)
        is_timed = self.tick and all(time is not None for time, _ in packets)
        require(packets and is_timed, f"{path} is damaged or unfinished: it has no timed frames.")
        packets.sort()
        self.times = np.array([time for time, _ in packets], np.int64)
        self.keyframes = [0, *(position for position, (_, is_key) in enumerate(packets) if is_key and position)]
        self.first_time = float(self.times[0] * self.tick)
        steps = np.diff(self.times)
        require(np.all(steps > 0), f"{path} has frames with the same timestamp, so they cannot be told apart.")
        # Measured, and without the gaps that dropped frames leave.
        self.fps = float(1 / (steps[steps < 1.5 * np.median(steps)].mean() * self.tick)) if len(steps) else declared_fps

    def __len__(self) -> int:
        return len(self.times)

    def seconds(self, frames: range) -> np.ndarray:
        """When each of these frames is shown, counted from the first of them."""
        return (self.times[frames.start : frames.stop] - self.times[frames.start]) * self.tick

    def position(self, seconds: float) -> int:
        """The first frame from a time on, give or take half a frame. Past the end, as if the video went on."""
        ticks = self.times[0] + (seconds - 0.5 / self.fps) / self.tick
        if ticks > self.times[-1]:
            return len(self) + int(float(ticks - self.times[-1]) * self.tick * self.fps)
        return int(np.searchsorted(self.times, ticks))

    def between_keyframes(self, position: int) -> range:
        after = bisect.bisect_right(self.keyframes, position)
        return range(self.keyframes[after - 1], self.keyframes[after] if after < len(self.keyframes) else len(self))


class Video:
    """An open decoder. It goes on from where it stopped whenever that is cheaper than seeking."""

    def __init__(self, path: Path, index: VideoIndex) -> None:
        self.path, self.index = path, index
        with _explained(path):
            self.container = av.open(str(path), options=_OPTIONS)
            self.stream = self.container.streams.video[0]
        self.stream.codec_context.thread_count = 1  # workers are the parallelism, and threads do not survive a fork
        self.converter = av.video.reformatter.VideoReformatter()
        self.convert_options = {"threads": 1} if int(av.__version__.split(".")[0]) >= 17 else {}
        self.decoded: Iterator[Any] = iter(())
        self.upcoming = -1  # the position of the frame that `decoded` yields next

    def close(self) -> None:
        self.decoded = iter(())
        self.container.close()

    def read(self, positions: Sequence[int]) -> np.ndarray:
        with _explained(self.path):
            frames = (
                self.converter.reformat(self._frame(p), format="rgb24", **self.convert_options) for p in positions
            )
            return stack_frames([frame.to_ndarray() for frame in frames], str(self.path))

    def _frame(self, position: int) -> Any:
        start = self.index.between_keyframes(position).start
        if start <= self.upcoming <= position and (frame := self._run_to(position)) is not None:
            return frame
        # Some containers seek by decoding time or land late, so an earlier keyframe is the second try.
        for keyframe in (start, self.index.between_keyframes(max(0, start - 1)).start, 0):
            self.container.seek(int(self.index.times[keyframe]), stream=self.stream)
            self.decoded = self.container.decode(self.stream)
            if (frame := self._run_to(position)) is not None:
                return frame
        raise UserError(f"Frame {position} of {self.path} cannot be decoded: the file is damaged.")

    def _run_to(self, position: int) -> Any:
        wanted, self.upcoming = self.index.times[position], -1
        for frame in self.decoded:
            time = frame.dts if frame.pts is None else frame.pts
            if time == wanted:
                self.upcoming = position + 1
                return frame
            if time is not None and time > wanted:
                break
        return None

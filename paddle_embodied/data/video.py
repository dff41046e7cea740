"""Random access to a video's frames by their position, giving the same pixels as decoding it in order."""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np

from paddle_embodied.core.errors import UserError
from paddle_embodied.core.files import why_unreadable

# Only plain containers: a playlist named .mp4 must not make FFmpeg open other files or the network.
_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "file"}


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError, IndexError) as error:
        raise UserError(f"{why_unreadable(path, error)}.") from None


class VideoIndex:
    """When each frame is shown and which can be decoded from. Built from the packets, without decoding them."""

    def __init__(self, path: Path) -> None:
        with _explained(path), av.open(str(path), options=_OPTIONS) as container:
            stream = container.streams.video[0]
            packets = [
                (packet.dts if packet.pts is None else packet.pts, packet.is_keyframe)
                for packet in container.demux(stream)
                if packet.size and not packet.is_discard and not packet.is_corrupt
            ]
            self.tick = float(stream.time_base)
        packets.sort()
        self.times = np.array([time for time, _ in packets], np.int64)
        self.keyframes = [0, *(position for position, (_, is_key) in enumerate(packets) if is_key and position)]

    def __len__(self) -> int:
        return len(self.times)

    def position(self, seconds: float) -> int:
        """The frame nearest to a time counted from the first frame; past the end, as if the video went on."""
        if len(self) < 2 or seconds <= 0:
            return 0 if seconds <= 0 else len(self)
        ticks = self.times[0] + seconds / self.tick
        if ticks > self.times[-1]:
            return len(self) - 1 + round(float(ticks - self.times[-1]) / float(self.times[-1] - self.times[-2]))
        after = int(np.searchsorted(self.times, ticks))
        return after - int(after > 0 and ticks - self.times[after - 1] < self.times[after] - ticks)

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
            return np.stack([frame.to_ndarray() for frame in frames])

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

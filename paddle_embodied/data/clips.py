"""Frames of a video file that can go into another as they are, without being encoded again."""

import itertools
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from paddle_embodied.core.files import replacing
from paddle_embodied.data.video import Video, VideoIndex, opened

_CODECS = ("h264", "hevc", "av1")


@dataclass(frozen=True)
class Clip:
    index: VideoIndex
    positions: np.ndarray

    @classmethod
    def of_file(cls, path: Path) -> "Clip":
        index = VideoIndex(path)
        return cls(index, np.arange(len(index)))

    def __len__(self) -> int:
        return len(self.positions)

    def first_frame(self) -> np.ndarray:
        video = Video(self.index.path, self.index)
        try:
            return video.read(self.positions[:1].tolist())[0]
        finally:
            video.close()

    def _packets(self, container: Any) -> list[Any]:
        """Empty unless they start with a keyframe and lie together, for only then do they need no other frame."""
        stream, times = container.streams.video[0], self.index.times[self.positions].tolist()
        if "mp4" not in container.format.name or stream.codec_context.codec.canonical_name not in _CODECS:
            return []
        container.seek(times[0], stream=stream)
        timed = (packet for packet in container.demux(stream) if packet.pts is not None)
        packets = list(itertools.islice(itertools.dropwhile(lambda packet: packet.pts != times[0], timed), len(times)))
        return packets if sorted(packet.pts for packet in packets) == times and packets[0].is_keyframe else []

    def can_be_copied(self) -> bool:
        with opened(self.index.path) as container:
            return not self.index.holds_depth and bool(self._packets(container))

    def copy(self, path: Path, fps: float) -> None:
        """Frame n of the new file is shown at n / fps."""
        period = 1 / Fraction(fps).limit_denominator(1001)
        with (
            av.open(str(self.index.path), format="mp4") as source,  # not `opened`, which would blame it for a full disk
            replacing(path) as temporary,
            av.open(str(temporary), "w", format="mp4") as target,
        ):
            packets = self._packets(source)
            stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
            stream.time_base = period
            shown = np.argsort(np.argsort([packet.pts for packet in packets]))
            lead = int((np.arange(len(shown)) - shown).max())  # a frame is decoded before it is shown
            for number, packet in enumerate(packets):
                packet.pts, packet.dts, packet.duration = int(shown[number]), number - lead, 1
                packet.stream, packet.time_base = stream, period
                target.mux(packet)

"""Writes frames as H.264, for datasets and for replays."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np


class VideoWriter:
    def __init__(
        self,
        path: Path,
        size: tuple[int, ...],
        fps: float,
        quality: int = 23,
        keyframes: int = 30,
        is_live: bool = False,
    ) -> None:
        """`quality` is x264's CRF, where lower is better; `keyframes` is the longest gap between two.

        Beside a control loop, `is_live` trades a larger file for little work, on one thread.
        """
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.container = path, av.open(str(path), "w", format="mp4")
        options = {"crf": str(quality), "g": str(keyframes)} | (
            {"preset": "superfast", "threads": "1"} if is_live else {}
        )
        self.stream = self.container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        self.stream.height, self.stream.width = size[:2]
        self.stream.pix_fmt = "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"
        self.frames = 0

    def add(self, image: np.ndarray, is_cut: bool = False) -> None:
        """A cut gets a keyframe, so that what follows can be copied out alone."""
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
        if is_cut:
            frame.pict_type = av.video.frame.PictureType.I
        frame.pts, self.frames = self.frames, self.frames + 1
        self.container.mux(self.stream.encode(frame))

    def close(self) -> None:
        self.container.mux(self.stream.encode())
        self.container.close()


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    listed = list(frames)
    writer = VideoWriter(path, listed[0].shape, fps)
    for frame in listed:
        writer.add(frame)
    writer.close()

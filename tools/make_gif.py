"""Joins an evaluation's first filmed episode of each task, side by side, into the README's animation.

python tools/make_gif.py outputs/quickstart/eval docs/quickstart.gif
"""

import sys
from pathlib import Path

import av
import numpy as np
from PIL import Image

ZOOM, FRAME_MS, RESTING_FRAMES = 2, 100, 8


def frames_of(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


if __name__ == "__main__":
    clips = [frames_of(path) for path in sorted(Path(sys.argv[1]).glob("videos/*-0.mp4"))]
    rows = (
        np.hstack([clip[min(i, len(clip) - 1)] for clip in clips]) for i in range(max(map(len, clips)) + RESTING_FRAMES)
    )
    first, *rest = (Image.fromarray(row.repeat(ZOOM, 0).repeat(ZOOM, 1)).quantize(64) for row in rows)
    first.save(sys.argv[2], save_all=True, append_images=rest, duration=FRAME_MS, loop=0, optimize=True)

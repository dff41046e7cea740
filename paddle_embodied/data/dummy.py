"""Made-up episodes that differ in length and in the length of their instruction, for smoke tests and benchmarks."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from paddle_embodied.core.config import DummyConfig
from paddle_embodied.core.errors import require
from paddle_embodied.core.files import digest
from paddle_embodied.core.sample import seeded
from paddle_embodied.data.reader import Reader

_WORDS = ("pick", "place", "open", "close", "the", "red", "blue", "cup", "bowl", "drawer", "on", "in", "left", "right")


class DummyReader(Reader):
    fps, robot_type = 10.0, "dummy"

    def __init__(self, config: DummyConfig, frames: int) -> None:
        super().__init__(Path(f"dummy-{digest(config, frames)}"))
        for name in ("words", "episode_frames"):
            fewest, most = getattr(config, name)
            require(0 < fewest <= most, f"data.dummy.{name} must be two positive numbers, the smaller first.")
        self.config, self.lengths = config, {}
        while frames > 0:
            length = int(seeded(len(self.lengths), "length").integers(*config.episode_frames, endpoint=True))
            self.lengths[len(self.lengths)], frames = length, frames - length
        self.cameras = [f"observation.images.camera_{index}" for index in range(config.cameras)]
        self.columns = ["observation.state", "action"]

    def read(self, episode: int, columns: Sequence[str]) -> list[np.ndarray]:
        steps = np.arange(self.lengths[episode])[:, None]
        widths = {"action": self.config.action_dim, "observation.state": self.config.state_dim}
        return [np.sin(steps / 5 + seeded(episode).uniform(0, 2 * np.pi, widths[name])) for name in columns]

    def instructions(self, episode: int) -> list[str]:
        rng = seeded(episode, "instruction")
        return [" ".join(rng.choice(_WORDS, rng.integers(*self.config.words, endpoint=True)))] * self.lengths[episode]

    def frames(self, episode: int, camera: str, indices: Sequence[int]) -> np.ndarray:
        shape = (*self.config.image_size, 3)
        return np.stack([seeded(episode, camera, index).integers(0, 256, shape, np.uint8) for index in indices])

    def files(self, episode: int, cameras: Sequence[str]) -> list[Path]:
        return []

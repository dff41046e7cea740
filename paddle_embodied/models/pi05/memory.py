"""π0.5's short memory of frames and states, as LeRobot has it."""

from dataclasses import dataclass

import numpy as np

from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.core.settings import setting
from paddle_embodied.transforms.vectors import pad_columns


@dataclass(frozen=True)
class Memory:
    images: bool = setting(False, "The vision tower also sees earlier frames.")
    states: bool = setting(False, "The present and earlier states each become a token of the prefix.")
    steps: int = setting(6, "Observations that are seen, with the present one.", least=1, most=256)
    stride: int = setting(30, "Steps from one to the next.", least=1)
    mix_every: int = setting(4, "One vision layer in this many attends across the frames.", least=1)
    state_width: int = setting(32, "Those states are padded to this width.", least=1)

    def offsets(self, is_on: bool) -> tuple[int, ...]:
        return tuple(range((1 - self.steps) * self.stride, 1, self.stride)) if is_on else (0,)


@dataclass(frozen=True)
class Remember(Transform):
    """Drops what lies before the episode's start, which nothing attends to."""

    memory: Memory

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        if sample.frame_valid is None:
            raise UserError("π0.5 with memory must be told the episode's `step`, which this client does not send.")
        if self.memory.states:
            assert sample.state is not None
            states = pad_columns(sample.state[sample.state_valid], self.memory.state_width)
            sample = sample.with_extras(remembered_states=states.astype(np.float32))
        return sample.replace(images={camera: frames[sample.frame_valid] for camera, frames in sample.images.items()})

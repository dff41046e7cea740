"""The inputs and draws that LingBot-VA's tests share with tools/references/lingbot_va.py."""

from dataclasses import dataclass

from unittests.named_values import named_rng, normal, pixels

PROMPTS = ["push the  red &amp; blue block", "lift"]


@dataclass(frozen=True)
class Case:
    settings: dict
    cameras: list[str]
    frames: tuple[int, ...]  # of each training clip
    chunk: int
    window: int
    chunk_steps: tuple[int, ...]  # of the closed loop, which runs on until its cache has overflowed
    camera_size: tuple[int, int] = (48, 40)

    def images(self, name, count):
        return {camera: pixels(name + camera, count, *self.camera_size, 3) for camera in self.cameras}

    def actions(self, clip):
        steps = self.frames[clip] * self.settings["actions_per_frame"]
        return normal(f"actions{clip}", steps, len(self.settings["action_channels"]))

    def has_noisy_history(self, clip):
        return clip == 0

    def steps(self, clip, kind):
        """Indices into the table of noise levels."""
        return named_rng(f"steps{clip}{kind}").integers(500 * (kind == "history"), 1000, self.frames[clip])


_SAMPLING = {"video_steps": 3, "action_steps": 4}
CASES = {
    "libero": Case(
        {"image_size": (32, 64), "camera_layout": "row", "action_channels": tuple(range(7)), "actions_per_frame": 4}
        | {"chunk_frames": 4, "window": 4, "action_shift": 0.05, "video_steps_run": None, "action_guidance": 1.0}
        | _SAMPLING,
        ["observation.images.image", "observation.images.image2"],
        frames=(7, 2),
        chunk=2,
        window=4,
        chunk_steps=(12, 16, 16, 16),
    ),
    "robotwin": Case(
        {"image_size": (64, 32), "camera_layout": "wrists_above", "actions_per_frame": 16}
        | {"action_channels": (*range(7), 28, *range(7, 14), 29)}
        | {"chunk_frames": 2, "window": 5, "action_shift": 1.0, "video_steps_run": 2, "action_guidance": 2.0}
        | _SAMPLING,
        ["observation.images.head", "observation.images.left", "observation.images.right"],
        frames=(3, 5),
        chunk=1,
        window=5,
        chunk_steps=(16, 32, 32, 32),
    ),
}

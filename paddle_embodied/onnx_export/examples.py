"""Made-up requests that differ as real ones may: in prompts, cameras, sizes, steps, robots and their number."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paddle_embodied.core.sample import Robot
from paddle_embodied.serving.runner import PolicyRunner, Prepared

Batch = Sequence[Mapping[str, Any]]  # of observations
_PROMPTS = ("go", "go up now", "go on", "go up and on")  # short enough for any limit
_LATE = 100_000  # a step at which every history is whole
_TILE = 16  # pixels. Frames of plain tiles take little room


def made_up(
    runner: PolicyRunner, robot: Robot, number: int, step: int = _LATE, absent: int | None = None, is_wide: bool = False
) -> dict[str, Any]:
    """Each `number` gives other values. `absent` is the place of a camera that is left out, if there is another."""
    rng, cameras = np.random.default_rng(number), robot.active_cameras
    missing = list(cameras)[absent] if absent is not None and len(cameras) > 1 else None
    low, high = np.full(robot.state_dim, 0.1), np.full(robot.state_dim, 0.9)
    trained = runner.pipeline.statistics.get(robot.embodiment, {}).get("state")
    if trained is not None and trained.mean.shape == low.shape and np.isfinite(trained.bounds).all():
        low, high = trained.bounds

    def frames(count: int, height: int, width: int) -> np.ndarray:
        width = 2 * width if is_wide else width
        tiles = rng.integers(256, size=(count, -(-height // _TILE), -(-width // _TILE), 3), dtype=np.uint8)
        return tiles.repeat(_TILE, 1).repeat(_TILE, 2)[:, :height, :width]

    def images(steps: Sequence[int]) -> dict[str, Any]:
        return {camera: None if camera == missing else frames(len(steps), *size) for camera, size in cameras.items()}

    def states(steps: Sequence[int]) -> np.ndarray:
        return (low + (high - low) * rng.uniform(0.2, 0.8, (len(steps), robot.state_dim))).astype(np.float32)

    seen = runner.lookback(robot).gather(step, images, states)
    return seen | {"prompt": _PROMPTS[number % len(_PROMPTS)], "embodiment": robot.embodiment}


def varied_batches(runner: PolicyRunner) -> list[Batch]:
    """For the trace. The first is one whole observation."""
    robots, batches = list(runner.family.robots.values()), list[Batch]()
    for robot in robots:
        batches.append([made_up(runner, robot, 0)])
        batches.append([made_up(runner, robot, 1, step=0), made_up(runner, robot, 2)])
        batches.append([made_up(runner, robot, 1, step=0, absent=-1)])
        batches.append([made_up(runner, robot, 2, is_wide=True)])
    return batches + [[made_up(runner, robot, 0) for robot in robots]] * (len(robots) > 1)


def unseen_batch(runner: PolicyRunner, has_absent: bool) -> Batch:
    """For the check. Its lengths are those of no traced batch, and it continues a chunk if the policy can."""
    robot = list(runner.family.robots.values())[-1]
    first, *others = [made_up(runner, robot, 3 - n, absent=0 if has_absent and n == 1 else None) for n in range(3)]
    if runner.chunking:
        first |= {"previous_actions": _actions_for(runner, first)[::-1], "delay": 1}
    return [first, *others]


def _actions_for(runner: PolicyRunner, observation: Mapping[str, Any]) -> np.ndarray:
    (request,) = requests_of(runner, [observation])
    return runner.finish(request, *runner.predict([request]))["actions"]


def requests_of(runner: PolicyRunner, batch: Batch) -> list[Prepared]:
    runner.distorted_cameras.update(camera for observation in batch for camera in observation["images"])  # on purpose
    return [runner.session().prepare(observation) for observation in batch]

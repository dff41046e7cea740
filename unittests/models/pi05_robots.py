"""A robot's data and observations, for π0.5's tests and for the scripts that run its upstreams."""

import json

import numpy as np

from unittests.named_values import named_rng, normal, pixels

PROMPTS = [" pick_up the cup", "拿起杯子\nthe cup "]


def robot_rows(name, width):
    """A thousand steps in robot units. Dimension 1 never moves, and dimension 2 moves in five of them."""
    rng = named_rng(name)
    rows = rng.normal(rng.uniform(-2, 2, width), rng.uniform(0.1, 1.5, width), (1000, width))
    rows[:, 1] = 0.25
    rows[:, 2] = np.arange(1000) % 200 == 1
    return rows.astype(np.float32)


def write_dataset(path, cameras, state_dim, action_dim, frames=120, still=None):
    """One episode. `cameras` maps a name to a height and width. With `still` as the action's dimension 1, dimensions 1
    and 2 never move, so that statistics of `robot_rows` can be kept."""
    from paddle_embodied.data.writer import DatasetWriter

    columns = {"observation.state": robot_rows("state", state_dim), "action": robot_rows("action", action_dim)}
    columns = {name: rows[:frames] * np.float32(0.7) + np.float32(0.11) for name, rows in columns.items()}
    if still is not None:
        columns["observation.state"][:, 1:3], columns["action"][:, 1:3] = (0.25, 0), (still, 0)
    with DatasetWriter(path, 10, "arm") as writer:
        videos = {name: np.broadcast_to(pixels(name, *size, 3), (frames, *size, 3)) for name, size in cameras.items()}
        writer.add_episode("pick up the cup", columns, videos)
    return columns["observation.state"]


def _inputs(index, cameras, noise_shape):
    frames = {name: pixels(f"{name}/{index}", *size, 3) for name, size in cameras.items()}
    return frames, normal(f"noise/{index}", *noise_shape)


def record(path, cameras, states, act, noise_shape, **facts):
    """Stores what `act(frames, state, prompt, noise)` answers. The frames and noise are rebuilt from their names."""
    cases = []
    for index, prompt in enumerate(PROMPTS):
        frames, noise = _inputs(index, cameras, noise_shape)
        actions = act(frames, states[index].copy(), prompt, noise)
        cases.append({"state": states[index].tolist(), "prompt": prompt, "actions": np.asarray(actions).tolist()})
    path.write_text(json.dumps({"cameras": cameras, "noise_shape": noise_shape, "cases": cases, **facts}))


def largest_error(path, act):
    """In robot units, between what `record` stored and what `act` answers."""
    stored, errors = json.loads(path.read_text()), []
    for index, case in enumerate(stored["cases"]):
        frames, noise = _inputs(index, stored["cameras"], stored["noise_shape"])
        actions = act(frames, np.float32(case["state"]), case["prompt"], noise)
        assert actions.shape == np.shape(case["actions"])
        errors.append(np.abs(actions - case["actions"]).max())
    return float(np.max(errors))


def acting(policy):
    """Our policy as an `act`."""

    def act(frames, state, prompt, noise):
        return policy.infer({"images": frames, "state": state, "prompt": prompt}, noise=noise)["actions"]

    return act

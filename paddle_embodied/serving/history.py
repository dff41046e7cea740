"""Earlier frames and states, for a policy that learnt from them. It needs no Paddle.

The client keeps them, since only the client sees every step. The server says which it needs, and refuses any others.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Window, steps_at


@dataclass(frozen=True)
class Lookback:
    """The steps that one call shows, as offsets from the present. They ascend, and end with 0."""

    frames: tuple[int, ...] = (0,)
    states: tuple[int, ...] = (0,)
    streams: bool = False  # in place of `frames`, all those since the last call

    @classmethod
    def of(cls, window: Window, streams: bool = False) -> Self:
        past = window.past()
        return cls((0,) if streams else tuple(sorted({*past.frames, 0})), tuple(sorted({*past.states, 0})), streams)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], embodiment: Any = None) -> Self:
        robots = metadata.get("robots") or {}
        name = embodiment or metadata.get("embodiment") or next(iter(robots), None)
        offsets = robots.get(name, {}).get("history") or {}
        return cls(**{kind: tuple(offsets[kind]) for kind in offsets}, streams=bool(metadata.get("streams")))

    def describe(self) -> dict[str, list[int]] | None:
        """As the metadata gives it."""
        return {"frames": list(self.frames), "states": list(self.states)} if self.span else None

    @property
    def span(self) -> int:
        """How many steps it reaches back."""
        return -min(self.frames[0], self.states[0])

    @property
    def watches_every_step(self) -> bool:
        return self.streams or self.span > 0

    def gather(
        self,
        step: int,
        images: Callable[[list[int]], Mapping[str, Any]],
        states: Callable[[list[int]], Any],
        last_call: int = -1,
    ) -> dict[str, Any]:
        """An observation's `images`, `state` and `step`. The two functions give those of some steps, time first."""
        shown = range(last_call + 1, step + 1) if self.streams else steps_at(step, self.frames)[0].tolist()
        rows = states(steps_at(step, self.states)[0].tolist())
        state = rows if rows is None or len(self.states) > 1 else rows[0]
        return {"images": images(list(shown)), "state": state, "step": step}


class History:
    """Give it the observation of every step, and it makes what the policy's `infer` takes."""

    def __init__(self, policy: Any) -> None:
        """`policy` is a `PolicyClient` or what `load_policy` returns."""
        self._metadata = getattr(policy, "metadata", {})
        self.reset()

    def reset(self) -> None:
        """Starts a new episode."""
        self._lookback, self._step, self._last_call = Lookback(), -1, -1
        self._seen: dict[int, Mapping[str, Any]] = {}  # by step

    def add(self, observation: Mapping[str, Any]) -> None:
        """`observation` has one frame of each camera, and one state."""
        self._lookback = lookback = Lookback.from_metadata(self._metadata, observation.get("embodiment"))
        self._step += 1
        # A camera may write its next frame into the same array.
        self._seen[self._step] = copy.deepcopy(observation) if lookback.watches_every_step else observation
        oldest = min(self._step - lookback.span, self._last_call + 1 if lookback.streams else self._step)
        self._seen = {step: seen for step, seen in self._seen.items() if step >= oldest}

    def observation(self) -> dict[str, Any]:
        """The latest one, with the earlier frames and states that the policy needs."""
        require(self._seen, "`add` this step's observation first.")
        latest = dict(self._seen[self._step])
        if self._lookback.watches_every_step:
            latest |= self._lookback.gather(self._step, self._images, self._states, self._last_call)
        self._last_call = self._step
        return latest

    def _images(self, steps: Sequence[int]) -> dict[str, Any]:
        views = [self._seen[step].get("images") or {} for step in steps]
        return {camera: _stacked([view.get(camera) for view in views], f"'{camera}'") for camera in views[-1]}

    def _states(self, steps: Sequence[int]) -> Any:
        return _stacked([self._seen[step].get("state") for step in steps], "`state`")


def _stacked(items: list[Any], name: str) -> Any:
    """None for what is absent now. Image files stay a list."""
    if items[-1] is None:
        return None
    forms = {(item is None, isinstance(item, bytes) or np.shape(item)) for item in items}
    require(len(forms) == 1, f"{name} was absent, or had another shape, at an earlier step that the policy looks at.")
    return items if isinstance(items[-1], bytes) else np.stack(items)

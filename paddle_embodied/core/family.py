"""A family is the usual kind of model: one that learns from robot episodes, and is its own processor for them."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.model import Config, Model, ParallelPlan, Policy
from paddle_embodied.core.processors import EPISODES, Batch, EpisodeProcessor, TrainingBatch
from paddle_embodied.core.sample import Robot, Transform, Window
from paddle_embodied.robots.embodiment import Embodiment

__all__ = ["Batch", "Family", "ParallelPlan", "Policy", "TrainingBatch"]


PADDED_WIDTHS = {"state": "max_state_dim", "action": "max_action_dim"}


class Family(Model[Config], EpisodeProcessor):
    """It has the hooks of `Model` and of `EpisodeProcessor`."""

    sample_kinds: ClassVar[tuple[str, ...]] = (EPISODES,)
    needs_camera: ClassVar[bool] = False
    # The setting that gives the padded width of the "state" or the "action". 0 there stands for the widest robot's.
    width_settings: ClassVar[Mapping[str, str]] = {}

    def check_robots(self) -> None:
        for name, own in self.embodiments.items():
            has_camera = own.robot.cameras or not self.needs_camera
            require(has_camera, f"{self.config.model_type} needs a camera, and '{name}' has none.")
            require(
                own.robot.cameras or own.robot.state_dim,
                f"'{name}' has no camera and no state, so its policy would be blind. Set data.cameras or state_keys.",
            )
            own.transforms()
            for kind, key in sorted(self.width_settings.items()):
                require(
                    self.width_of(own, kind) <= self.width(kind),
                    f"'{name}' has {self.width_of(own, kind)} {kind} dimensions and the model {self.width(kind)}. "
                    f"Raise model.{key}, or choose fewer columns with data.{kind}_keys.",
                )

    def processor(self, kind: str) -> EpisodeProcessor:
        return self

    def width_of(self, own: Embodiment, kind: str) -> int:
        return own.config.width(own.robot, kind)

    def width(self, kind: str) -> int:
        """Of the network's "state" or "action", to which every robot's is padded."""
        chosen = getattr(self.config, self.width_settings[kind]) if kind in self.width_settings else 0
        return chosen or max(self.width_of(own, kind) for own in self.embodiments.values())

    def window(self, robot: Robot, steps_left: int, rng: np.random.Generator) -> Window:
        """The present frame and state, and `action_horizon` actions."""
        horizon = getattr(self.config, "action_horizon", 0)
        require(horizon, f"{type(self).__name__} needs a method `window`, or else a setting `action_horizon`.")
        return Window(actions=tuple(range(horizon)))

    def action_transforms(self, robot: Robot) -> Sequence[Transform]:
        return self.embodiments[robot.embodiment].transforms()

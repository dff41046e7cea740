"""The one reader and writer of LeRobot's folders. A family gives it a table of keys and the order of its steps."""

import abc
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Export, Origin, Request, WritableLayout
from paddle_embodied.layouts.keys import Table, read_keys, says
from paddle_embodied.layouts.lerobot.reading import SavedPolicy
from paddle_embodied.layouts.lerobot.steps import ABSOLUTE, LAYOUT, TO_DEVICE, UNNORMALIZE
from paddle_embodied.layouts.lerobot.writing import NewPolicy


class LeRobotLayout(WritableLayout):
    """Besides our settings, the table may name the robot's `slot` and `replan_steps`."""

    name = LAYOUT
    policy_type: ClassVar[str]
    table: ClassVar[Table]
    before: ClassVar[Sequence[str]]  # the steps of the preprocessor, in order
    after: ClassVar[Sequence[str]] = (UNNORMALIZE, ABSOLUTE, TO_DEVICE)
    anywhere: ClassVar[Collection[str]] = ()  # steps whose place makes no difference
    # The default of the policy's `normalization_mapping`.
    usual_modes: ClassVar[Mapping[str, str]] = {"VISUAL": "IDENTITY", "STATE": "MEAN_STD", "ACTION": "MEAN_STD"}
    is_sharded: ClassVar[bool] = False  # whether LeRobot's loader takes this policy's weights in several files

    def recognises(self, folder: Folder) -> bool:
        return says(folder, "type") == self.policy_type

    def camera_features(self, saved: SavedPolicy) -> Sequence[str]:
        """In the order of the model's slots."""
        return list(saved.cameras)

    @abc.abstractmethod
    def complete(self, saved: SavedPolicy) -> None:
        """Reads what no single key expresses."""

    @abc.abstractmethod
    def write_extras(self, new: NewPolicy) -> None:
        """The reverse of `complete`. It first refuses what LeRobot cannot do."""

    def read(self, folder: Folder, request: Request) -> Origin:
        saved = SavedPolicy(folder, request, self.before, self.after, self.anywhere, self.usual_modes)
        saved.model |= read_keys(saved.config, self.table)
        saved.config.expect("n_obs_steps", 1)  # unless the table has taken it
        saved.place_cameras(self.camera_features(saved))
        self.complete(saved)
        return saved.finish()

    def write(self, export: Export, folder: Path) -> None:
        new = NewPolicy(export, folder, self.table)
        self.write_extras(new)
        new.finish(self.policy_type, self.before, self.after, self.is_sharded)

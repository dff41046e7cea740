"""All that serving needs besides the weights. Checkpoints and exports both carry it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from paddle_embodied.core.errors import UserError
from paddle_embodied.core.files import check_version, read_json, write_json
from paddle_embodied.core.sample import Robot
from paddle_embodied.core.settings import build
from paddle_embodied.core.statistics import Statistics, statistics_from_json, statistics_to_json
from paddle_embodied.core.text import Tokenizer

FORMAT_VERSION = 1
FILE = "run_config.json"


@dataclass(frozen=True)
class Description:
    config: dict[str, Any]  # the sections of a RunConfig
    robots: Sequence[Robot]
    statistics: Statistics
    layout: str = "native"  # or "upstream": the names and shapes of the weights beside it

    def write(self, folder: Path, tokenizer: Tokenizer) -> None:
        tokenizer.save(folder / "tokenizer")
        write_json(folder / "statistics.json", statistics_to_json(self.statistics))
        robots = [dataclasses.asdict(robot) for robot in self.robots]
        write_json(
            folder / FILE, {"format_version": FORMAT_VERSION, "layout": self.layout, "robots": robots, **self.config}
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            values = read_json(folder / FILE)
            check_version(values.get("format_version"), FORMAT_VERSION, folder / FILE)
            config = {section: values[section] for section in ("model", "data", "training")}
            robots = [build(Robot, robot, "robot") for robot in values["robots"]]
            return cls(config, robots, statistics_from_json(read_json(folder / "statistics.json")), values["layout"])
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{folder / FILE} or its statistics.json is damaged ({error!r}).") from None

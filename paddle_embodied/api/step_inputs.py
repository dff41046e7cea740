"""Says where a step's samples come from, and which of their numbers is furthest out of scale."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from paddle_embodied.core.errors import brief
from paddle_embodied.core.sample import Draw, Sample
from paddle_embodied.data.loader import BatchMaker, sample_namer
from paddle_embodied.data.sampler import Sampler
from paddle_embodied.distributed.comm.world import World
from paddle_embodied.training.skipped_steps import Inputs, Outlier


@dataclass(frozen=True)
class StepInputs:
    maker: BatchMaker
    sampler: Sampler
    world: World

    def __call__(self, step: int) -> Inputs:
        """Each rank looks at a share of the samples."""
        indices, name = self.sampler.indices(step), sample_namer(self.maker.source)
        order = [(index, Draw(self.sampler.seed, step, place, len(indices))) for place, index in enumerate(indices)]
        found = [
            outlier
            for index, draw in order[self.world.rank :: self.world.size]
            for outlier in self._outliers(self.maker.transform([(index, draw)])[0][0], name(index))
        ]
        return Inputs(brief(map(name, indices), 16), max(found, default=None))

    def _outliers(self, sample: Sample, where: str) -> Iterator[Outlier]:
        for kind, values in (("state", sample.state), ("action", sample.actions)):
            if values is not None and values.size:
                sizes = np.nan_to_num(np.abs(values), nan=np.inf, posinf=np.inf).reshape(-1, values.shape[-1]).max(0)
                column, robot = int(sizes.argmax()), self.maker.pipeline.family.robots[sample.embodiment]
                names = robot.state_names if kind == "state" else robot.action_names
                named = f" ({names[column]})" if len(names) == len(sizes) else ""
                sentence = f"Once scaled, {kind} dimension {column}{named} reaches {sizes[column]:.4g} in {where}."
                yield Outlier(float(sizes[column]), sentence)

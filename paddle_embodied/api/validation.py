"""What a run measures and shows of its held-out samples: action errors as they would be served, and previews."""

import collections
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core import advantage
from paddle_embodied.core.config import TrainingConfig
from paddle_embodied.core.encoders import Pending
from paddle_embodied.core.errors import require
from paddle_embodied.core.model import Offers
from paddle_embodied.core.sample import Draw
from paddle_embodied.core.trees import leaves
from paddle_embodied.data.loader import BatchMaker
from paddle_embodied.data.sampler import Sampler
from paddle_embodied.data.windows import Windows
from paddle_embodied.evaluation import holding
from paddle_embodied.serving.runner import PolicyRunner, Prepared
from paddle_embodied.training.previews import Example, Previews
from paddle_embodied.transforms.encoding import write_video


@dataclass(frozen=True)
class ActionErrors:
    runner: PolicyRunner
    source: Windows
    count: int  # samples, over all ranks
    rank: int
    ranks: int
    batch_size: int

    @functools.cached_property
    def _groups(self) -> list[list[int]]:
        """This rank's samples, in groups of one robot that run at once. They are the same in every validation."""
        count = min(self.count, len(self.source))
        sampler = Sampler(self.source.part_sizes, count, 0, sample_weights=self.source.sample_weights())
        by_robot = collections.defaultdict(list)
        for index in sampler.indices(0)[self.rank :: self.ranks]:
            by_robot[self.source.place(index).scan.robot.embodiment].append(index)
        size = 1 if self.source.family.streams else self.batch_size
        return [own[start : start + size] for own in by_robot.values() for start in range(0, len(own), size)]

    def __call__(self) -> dict[str, dict[str, float]]:
        """By embodiment: the summed errors of the `policy`, and of commanding the `pose` or `zero`; and a `count`."""
        sums = {kind: collections.defaultdict[str, float](float) for kind in ("policy", "pose", "zero", "count")}
        for group in self._groups:
            requests = [self._request(index) for index in group]
            for index, request, chunk in zip(group, requests, self.runner.predict(requests), strict=True):
                for kind, errors in self._errors(index, request.inverse(chunk)).items():
                    sums[kind][request.sample.embodiment] += float(errors.sum(dtype=np.float64))
        return dict(sums)

    def _request(self, index: int) -> Prepared:
        place = self.source.place(index)
        robot, dataset = self.source.family.robots[place.scan.robot.embodiment], place.scan.dataset
        episode, sample = dataset.episode(place.episode), self.source.load(index, Draw(0, 0), with_images=False)
        seen = self.runner.lookback(robot).gather(
            place.step,
            lambda steps: dict.fromkeys(robot.active_cameras) | episode.views(steps),
            lambda steps: place.scan.rows("states", place.episode, np.array(steps)),
            last_call=place.step - 1,
        )
        session = self.runner.session()
        session.reset(seed=index)
        prompt = advantage.split(sample.instruction)[0]
        return session.prepare(seen | {"prompt": prompt, "embodiment": robot.embodiment})

    def _errors(self, index: int, predicted: np.ndarray) -> dict[str, np.ndarray]:
        """Up to the end of the episode."""
        place = self.source.place(index)
        robot = place.scan.robot
        steps = np.arange(max(0, place.step - 1), min(place.step + len(predicted), place.length))
        columns = list(self.runner.family.embodiments[robot.embodiment].predicted_columns)
        actions, states = (place.scan.rows(name, place.episode, steps) for name in ("actions", "states"))
        assert actions is not None
        now = min(1, place.step)  # the row of the sample's own step
        pose = holding.poses(actions, states, robot.action_names, robot.state_names)[now, columns]
        recorded = actions[now:, columns]
        commands = {"policy": predicted[: len(recorded)], "pose": pose, "zero": 0}
        return {kind: np.abs(own - recorded) for kind, own in commands.items()} | {"count": np.ones_like(recorded)}


EXAMPLES = 2
_PLAYED_FPS = 10.0  # of a preview, where the data's rate is not known


def preview_hooks(policy: Any, maker: BatchMaker, config: TrainingConfig, folder: Path) -> list[Previews]:
    """None unless they are asked for. `maker` should not augment."""
    if not config.preview_interval:
        return []
    require(
        Offers.of(policy).imagination,
        f"{maker.pipeline.family.config.model_type} predicts no video to preview. Leave out --preview-interval.",
    )
    visualdl = folder / "visualdl" / "previews" if config.visualdl else None
    examples = functools.cache(functools.partial(_examples, maker))
    return [Previews(examples, folder / "previews", config.preview_interval, write_video, visualdl)]


def _examples(maker: BatchMaker) -> list[Example]:
    """The costliest sample of each stretch of the data, among a few, since one near an episode's end may be short."""
    draw, examples = Draw(0, 0), []
    for stretch in np.linspace(0, len(maker.source) - 1, 8 * EXAMPLES).astype(int).reshape(EXAMPLES, -1).tolist():
        index = max(stretch, key=lambda index: maker.source.cost(index, draw))
        [(sample, _)] = maker.transform([(index, draw)])
        clips = [pending.inputs for pending in leaves(sample.extras, Pending) if pending.encoder == "vae"]
        [sample] = maker.encoded([sample])
        steps = sample.extras["window"].frames
        fps = (
            (maker.pipeline.family.robots[sample.embodiment].fps or _PLAYED_FPS)
            * max(1, len(steps) - 1)
            / max(1, steps[-1] - steps[0])
        )
        examples.append(Example(maker.processor.collate([sample], [draw]), sample, clips, fps))
    return examples

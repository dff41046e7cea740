"""Finds the samples that pass a model's limits, before one of them stops a run or is cut short unnoticed."""

import collections
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from paddle_embodied.core import advantage
from paddle_embodied.core.errors import UserError, brief
from paddle_embodied.core.processors import Limit
from paddle_embodied.core.sample import Draw, Sample
from paddle_embodied.data.windows import Place, Windows
from paddle_embodied.transforms.pipeline import Pipeline

logger = logging.getLogger(__name__)

_MOST_CHUNKS = 2_000  # evenly spaced ones are encoded

Text = tuple[str, str, str]  # a robot, an instruction with its label, and a subtask
Loader = Callable[[int], Sample]


def check_limits(windows: Windows, pipeline: Pipeline, is_resumed: bool) -> None:
    def scaled(index: int) -> Sample:
        return pipeline.scaled(windows.load(index, Draw(0, 0), with_images=False))

    texts = _texts(windows)
    _check_prompts(windows, texts, scaled, is_resumed)
    _check_chunks(windows, scaled)
    # The whole pipeline runs once for each robot, on its longest text, for the limits that a family does not declare.
    longest = {text[0]: texts[text][0].start for text in sorted(texts, key=lambda text: len(text[1] + text[2]))}
    for index in longest.values():
        pipeline.apply(_with_blank_frames(windows, index), None)


def _texts(windows: Windows) -> dict[Text, list[range]]:
    """Each text that a sample may have, with the runs of samples that have it."""
    found, first = collections.defaultdict(list), 0
    for part, sizes in zip(windows.parts, windows.episode_sizes, strict=True):
        for episode, size in zip(part.episodes, sizes, strict=True):
            marks, tasks = part.marks and part.marks[episode], np.asarray(part.scan.rows("tasks", episode))[:size, 0]
            subtasks = np.array(marks.subtasks[:size] if marks and marks.subtasks else [""] * size)
            is_drawn = marks.weights[:size] > 0 if marks else np.ones(size, bool)
            labels = (advantage.POSITIVE, advantage.NEGATIVE) if marks and marks.advantages is not None else ("",)
            changes = np.any([values[1:] != values[:-1] for values in (tasks, subtasks, is_drawn)], axis=0)
            edges = [0, *(np.flatnonzero(changes) + 1).tolist(), size] if size else []
            for start, end in itertools.pairwise(edges):
                for label in labels if is_drawn[start] else ():
                    text = (
                        part.scan.robot.embodiment,
                        part.scan.instructions[tasks[start]] + label,
                        str(subtasks[start]),
                    )
                    found[text].append(range(first + start, first + end))
            first += size
    return found


def _check_prompts(windows: Windows, texts: dict[Text, list[range]], scaled: Loader, is_resumed: bool) -> None:
    over: list[tuple[Limit, str, Sequence[range]]] = []
    examples: dict[str, Sample] = {}
    for (robot, instruction, subtask), runs in texts.items():
        if robot not in examples:
            examples[robot] = scaled(runs[0].start)
        # A prompt may hold the state as numbers. If the longest of those fit, there is no need to try each sample's.
        example = examples[robot]
        longest = None if example.state is None else np.ones_like(example.state)
        example = example.replace(instruction=instruction, state=longest).with_extras(subtask=subtask)
        limit = windows.family.prompt_limit(example)
        if limit and limit.is_passed:
            own = (windows.family.prompt_limit(example.replace(state=scaled(i).state)) for run in runs for i in run)
            over += [(limit, subtask or instruction, runs)] if any(item and item.is_passed for item in own) else []
    if not over:
        return
    limit, text, _ = max(over, key=lambda item: item[0].tokens)
    places = [windows.place(run.start) for _, _, runs in over for run in runs]
    fault = (
        f"The prompts of {brief(_episodes(places), 3)} need up to {limit.tokens} tokens, as for {text[:60]!r}, and "
        f"{limit.setting} is {limit.most}."
    )
    new_run = "start a new run with --pretrained-checkpoint, since a resume cannot raise it, and " * is_resumed
    mend = f"{new_run}set {limit.setting}={limit.tokens}"
    if limit.cuts:
        logger.warning(f"{fault} Their ends are cut off. To keep them, {mend}")
    else:
        raise UserError(f"{fault} Leave those out with data.exclude_episodes, or {mend}")


def _episodes(places: Sequence[Place]) -> Iterator[str]:
    by_dataset = collections.defaultdict(set)
    for place in places:
        by_dataset[place.scan.dataset.name].add(place.episode)
    return (f"episodes {brief(sorted(episodes), 20)} of {name}" for name, episodes in by_dataset.items())


def _check_chunks(windows: Windows, scaled: Loader) -> None:
    if windows.family.chunk_limit(scaled(0)) is None:
        return
    chosen = range(0, len(windows), -(-len(windows) // _MOST_CHUNKS))
    limits = [limit for index in chosen if (limit := windows.family.chunk_limit(scaled(index)))]
    if over := [limit for limit in limits if limit.is_passed]:
        tokens, most, setting, _ = max(over)
        logger.warning(
            f"{len(over):,} of the {len(limits):,} chunks that were tried need more tokens than {setting}={most}, so "
            f"their ends are not learnt. The longest needs {setting}={tokens}"
        )


def _with_blank_frames(windows: Windows, index: int) -> Sample:
    sample, cameras = windows.load(index, Draw(0, 0), with_images=False), windows.place(index).scan.robot.cameras
    robot, count = windows.family.robots[sample.embodiment], len(sample.extras["window"].frames)
    sizes = {name: windows.family.resize(robot, name) or cameras[name] for name in robot.cameras if name in cameras}
    return sample.replace(images={name: np.zeros((count, *size[:2], 3), np.uint8) for name, size in sizes.items()})

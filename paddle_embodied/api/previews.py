"""Chooses the clips that a run previews, and makes the trainer's hook."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core.config import TrainingConfig
from paddle_embodied.core.encoders import Encode, Pending
from paddle_embodied.core.errors import require
from paddle_embodied.core.model import Offers
from paddle_embodied.core.sample import Draw
from paddle_embodied.core.trees import leaves
from paddle_embodied.data.loader import BatchMaker
from paddle_embodied.training.previews import Example, Previews
from paddle_embodied.transforms.encoding import write_video

EXAMPLES = 2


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
    assert maker.features is not None
    draw, examples = Draw(0, 0), []
    for stretch in np.linspace(0, len(maker.source) - 1, 8 * EXAMPLES).astype(int).reshape(EXAMPLES, -1).tolist():
        index = max(stretch, key=lambda index: maker.source.cost(index, draw))
        [(sample, _)] = maker.transform([(index, draw)])
        clips = [pending.inputs for pending in leaves(sample.extras, Pending) if pending.encoder == "vae"]
        sample = Encode(maker.features).apply(sample, None)
        steps = sample.extras["window"].frames
        fps = (
            maker.pipeline.family.robots[sample.embodiment].fps * max(1, len(steps) - 1) / max(1, steps[-1] - steps[0])
        )
        examples.append(Example(maker.processor.collate([sample], [draw]), sample, clips, fps))
    return examples

"""Predicted video beside the real clip, as an mp4 and in VisualDL. It is a hook of the trainer."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_embodied.core.sample import Sample
from paddle_embodied.ops.arrays import to_array, to_tensors
from paddle_embodied.ops.precision import widened
from paddle_embodied.training.trainer import Trainer

STILLS = 6  # VisualDL plays no video, so it gets this many moments side by side


@dataclass(frozen=True)
class Example:
    batch: Any
    sample: Sample
    clips: Sequence[np.ndarray]  # what the "vae" encoder was given: [frames, H, W, 3], uint8 or in -1..1
    fps: float


@dataclass
class Previews:
    """After every `interval` steps and the last, shows the same examples."""

    examples: Callable[[], Sequence[Example]]
    folder: Path
    interval: int
    write_video: Callable[[Path, np.ndarray, float], None]
    visualdl: Path | None

    def __call__(self, trainer: Trainer) -> None:
        if trainer.step % self.interval and trainer.step != trainer.config.train_iters:
            return
        if trainer.world.rank == 0:
            for index, example in enumerate(self.examples()):
                self._show(trainer.step, index, side_by_side(example.clips, _predicted(trainer, example)), example.fps)
            trainer.optimizer.release_weights()
        trainer.world.barrier("the end of a preview")  # while they wait here, the other ranks join the all-gathers

    def rehearse(self, trainer: Trainer) -> None:
        if trainer.world.rank == 0:
            _predicted(trainer, self.examples()[0])
            trainer.optimizer.release_weights()
        trainer.world.barrier("the end of a preview")

    def _show(self, step: int, index: int, video: np.ndarray, fps: float) -> None:
        self.write_video(self.folder / f"step_{step}_{index}.mp4", video, fps)
        if self.visualdl is not None:
            from visualdl import LogWriter

            real, predicted = np.split(video[np.linspace(0, len(video) - 1, min(STILLS, len(video)), dtype=int)], 2, 2)
            strip = np.vstack([np.hstack(list(real)), np.hstack(list(predicted))])
            # VisualDL reads one file of a folder, so each preview is added to the same one. It prints a note of that.
            with contextlib.redirect_stdout(None):
                writer = LogWriter(str(self.visualdl), file_name="vdlrecords.previews.log")
            with writer:
                writer.add_image(f"real_above_predicted/{index}", strip, step)


@paddle.no_grad()
def _predicted(trainer: Trainer, example: Example) -> list[np.ndarray]:
    policy, config, batch = trainer.policy, trainer.config, to_tensors(example.batch)
    policy.eval()
    with trainer.device.autocast(config.dtype):
        imagined = to_tensors(list(policy.imagine(batch, example.sample)))
    policy.train()
    decoder = policy.encoders["vae"].decoder
    return [to_array(decoder(widened(latents).unsqueeze(0)))[0].copy() for latents in imagined]


def side_by_side(real: Sequence[np.ndarray], predicted: Sequence[np.ndarray]) -> np.ndarray:
    """A uint8 video with a row for each predicted clip: the real one on the left. It ends with the shortest."""
    pairs = list(zip(real, predicted, strict=False))
    frames = min(len(clip) for pair in pairs for clip in pair)
    width = max(clip.shape[2] for pair in pairs for clip in pair)
    rows = []
    for pair in pairs:
        height = max(clip.shape[1] for clip in pair)
        row = np.zeros((frames, height, 2 * width, 3), np.uint8)
        for left, clip in zip((0, width), pair, strict=True):
            shown = clip[:frames] if clip.dtype == np.uint8 else np.rint((clip[:frames].clip(-1, 1) + 1) * 127.5)
            row[:, : clip.shape[1], left : left + clip.shape[2]] = shown
        rows.append(row)
    return np.concatenate(rows, axis=1)

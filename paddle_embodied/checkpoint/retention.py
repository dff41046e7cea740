"""Which of a run's checkpoints stay: the last ones, the best ones, and the frozen weights that those refer to."""

import contextlib
import math
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_embodied.checkpoint.reading import FROZEN, MANIFEST, frozen_files, list_checkpoints, step_of
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.files import read_json

BEST = "best"


def _manifest(folder: Path) -> dict[str, Any]:
    """Empty if it is damaged, which is reported when someone tries to use the checkpoint."""
    with contextlib.suppress(UserError):
        manifest = read_json(folder / MANIFEST)
        if isinstance(manifest, dict) and all(isinstance(manifest.get(key), dict) for key in ("state", "files")):
            return manifest
    return {"state": {}, "files": {}}


class Retention:
    """`metric` is the figure of a validation by which lower is better. Every rank has an equal one of these."""

    def __init__(self, run: Path, keep_last: int, keep_best: int = 0, metric: str = "val_loss", step: int = 0) -> None:
        self.run, self.keep_last, self.keep_best, self.metric = run, keep_last, keep_best, metric
        # Later checkpoints than the one that the run resumes from are damaged, and are being set aside.
        earlier = [folder for folder in list_checkpoints(run) if step_of(folder) <= step] if keep_best else []
        self._scores = [score for score, _ in self._ranking({item: _manifest(item)["state"] for item in earlier})]

    def is_among_best(self, validation: Mapping[str, float]) -> bool:
        """Notes the score too. Of equal scores, the earlier one wins."""
        score = validation.get(self.metric, math.nan)
        if not math.isfinite(score) or sum(other <= score for other in self._scores) >= self.keep_best:
            return False
        self._scores.append(score)
        return True

    def _ranking(self, states: Mapping[Path, Mapping[str, Any]]) -> list[tuple[float, Path]]:
        scored = [(state.get("validation", {}).get(self.metric), folder) for folder, state in states.items()]
        return sorted(((score, folder) for score, folder in scored if score is not None), key=lambda pair: pair[0])

    def tidy(self) -> None:
        """For rank 0. It goes by what is on the disk, so nothing is removed for a save that has not finished."""
        folders = list_checkpoints(self.run)
        states: dict[Path, Any] = {folder: _manifest(folder)["state"] if self.keep_best else {} for folder in folders}
        best = [folder for _, folder in self._ranking(states)[: self.keep_best]]
        if best:
            self._point_to(best[0])
        regular = [folder for folder in folders if not states[folder].get("is_only_among_best")]
        kept = {*best, *folders[-1:], *regular[-self.keep_last :]}
        if (self.run / BEST).is_symlink():  # also in a run that was resumed without --keep-best
            kept.add(self.run / (self.run / BEST).readlink())
        for folder in folders:
            if folder not in kept:
                _remove(folder)
        self._remove_unused_frozen_weights()

    def _point_to(self, folder: Path) -> None:
        link = self.run / f".{BEST}"
        link.unlink(missing_ok=True)
        link.symlink_to(folder.relative_to(self.run), target_is_directory=True)
        if (best := self.run / BEST).is_dir() and not best.is_symlink():  # a copy of the run has followed the link
            if any(_manifest(best) == _manifest(own) for own in list_checkpoints(self.run)):
                _remove(best)
            else:
                best.rename(best.with_name(f"{BEST}_{time.time_ns()}"))
        link.replace(best)

    def _remove_unused_frozen_weights(self) -> None:
        stored = list(self.run.glob(f"checkpoints/{FROZEN}*"))
        if len(stored) < 2:
            return
        listed = [_manifest(path.parent)["files"] for path in self.run.glob(f"checkpoints/*/{MANIFEST}")]
        used = {Path(name).parent.name for files in listed for name in frozen_files(files)}
        for folder in stored:
            if folder.name not in used and all(listed):  # a damaged manifest may refer to any of them
                _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder.rename(folder.with_name(".deleted")))  # renamed first, so that a kill leaves no half of it

"""Frozen encoders' features on disk: one safetensors file for each, named by the encoder and by the input itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from paddle_embodied.core.encoders import Pending
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import check_version, replacing, why_unreadable

FORMAT_VERSION = 1
_MEND = "Run `paddle-embodied precompute` with the arguments of this run; it adds only what is missing."


@dataclass(frozen=True)
class FeatureCache:
    """A `Features` function that reads instead of encoding. It is pickled into the loading workers."""

    root: Path
    identities: Mapping[str, str]  # encoder name -> a digest of its kind, size and weights

    def _folder(self, encoder: str) -> Path:
        return self.root / f"{encoder}-{self.identities[encoder]}"

    def _path(self, pending: Pending) -> Path:
        return self._folder(pending.encoder) / pending.key[:2] / f"{pending.key}.safetensors"

    def check(self) -> None:
        for encoder in self.identities:
            require(
                self._folder(encoder).is_dir(),
                f"{self.root} has no features of the '{encoder}' encoder with these weights and sizes. {_MEND}",
            )

    def __call__(self, pending: Pending) -> np.ndarray:
        path = self._path(pending)
        require(
            path.exists(),
            f"{self.root} lacks a sample's '{pending.encoder}' feature: the cache is unfinished, or the data or "
            f"settings have changed. {_MEND} Random crops and colours cannot be cached, so set data.augment=false.",
        )
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                version = (file.metadata() or {}).get("format_version", "")
                check_version(int(version) if version.isdecimal() else version, FORMAT_VERSION, path)
                return file.get_tensor("features")
        except (safetensors.SafetensorError, OSError) as error:
            raise UserError(f"{why_unreadable(path, error)}. {_MEND}") from None

    def features_of(self, wanted: Sequence[Pending]) -> list[np.ndarray]:
        return list(map(self, wanted))

    def holds(self, pending: Pending) -> bool:
        """False also for a file that cannot be read, so that it is written again."""
        try:
            self(pending)
        except UserError:
            return False
        return True

    def store(self, pending: Pending, features: np.ndarray) -> None:
        metadata = {"format_version": str(FORMAT_VERSION)}
        with replacing(self._path(pending)) as temporary:
            temporary.write_bytes(safetensors.numpy.save({"features": features}, metadata))

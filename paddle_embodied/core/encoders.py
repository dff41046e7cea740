"""Frozen encoders: networks such as a VAE or a text encoder, which prepare a policy's inputs and never train.

They belong to the input pipeline, not to the policy. A family names its own in `Family.encoders`. One of its
transforms puts `Pending(name, inputs)` into a sample's extras, and `collate` finds a float32 array in that place:

    transforms -> Pending -> the encoder, or the cache that `precompute` filled -> collate -> policy

So a family has one path for live features, cached features and serving. Encoders are not sharded, adapted or saved
in checkpoints, and each is loaded only when it is first needed.
"""

import abc
import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from paddle_embodied.core.config import DataConfig
from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.core.settings import setting
from paddle_embodied.core.trees import map_leaves
from paddle_embodied.core.weights import WeightMap


@dataclass(frozen=True)
class Encoder(abc.ABC):
    """Describes one without importing Paddle. Its class, its size and its weights must decide its output."""

    size: Any  # a frozen dataclass
    weights: str | None  # a file, a folder, or `owner/name/path` on the hub. None: fixed pseudo-random weights
    is_seldom_needed: ClassVar[bool] = False  # when serving, as for a prompt. Its weights then wait on the host

    @abc.abstractmethod
    def build(self) -> Any:
        """The `paddle.nn.Layer`. It is built under `LazyGuard`."""

    @abc.abstractmethod
    def weight_map(self, layer: Any) -> WeightMap: ...

    @abc.abstractmethod
    def feature_shape(self, inputs: np.ndarray) -> tuple[int, ...]:
        """Of what `encode` returns, for a dry run."""

    @abc.abstractmethod
    def encode(self, layer: Any, inputs: np.ndarray) -> Any:
        """The features of one input, as a tensor."""

    def encode_batch(self, layer: Any, inputs: Sequence[np.ndarray]) -> Iterable[Any]:
        """The same for several, in order. An accelerator calls it, so override it to encode them together."""
        return (self.encode(layer, item) for item in inputs)


class Pending:
    """Stands for what the named encoder makes of `inputs`."""

    def __init__(self, encoder: str, inputs: np.ndarray) -> None:
        self.encoder, self.inputs = encoder, inputs

    @functools.cached_property
    def key(self) -> str:
        """Equal only for equal inputs, so no change of data or preprocessing can meet an old feature."""
        hashed = hashlib.sha256(f"{self.inputs.dtype}{self.inputs.shape}".encode())
        hashed.update(np.ascontiguousarray(self.inputs).data)
        return hashed.hexdigest()[:32]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"key": self.key}  # so that a loading worker does the hashing


Features = Callable[[Pending], np.ndarray]  # the result may be shared between samples: do not write into it


@dataclass(frozen=True)
class Encode(Transform):
    """Replaces each `Pending` in the extras, also inside lists, dicts and dataclasses."""

    features: Features

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        extras = map_leaves(lambda x: self.features(x) if isinstance(x, Pending) else x, sample.extras)
        return sample.replace(extras=extras)


@dataclass(frozen=True)
class EncodedDataConfig(DataConfig):
    """The `data:` section of a family that has frozen encoders."""

    feature_cache: str | None = setting(None, "A folder that `precompute` fills. Training then loads no encoder.")

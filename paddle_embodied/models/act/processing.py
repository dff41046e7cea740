"""The batches of ACT, and its tables of positions."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Observations:
    views: tuple[Any, ...]  # for each camera, [samples, height, width, 3]
    state: Any  # [samples, 1, width], or None
    environment: Any  # likewise


@dataclass(frozen=True)
class Targets:
    actions: Any  # [samples, horizon, width]
    weights: Any  # [samples, horizon, 1]; 0 past the episode's end
    style_noise: Any  # [samples, latent width]
    dropout_codes: tuple[Any, Any, Any]  # for the tokens of the VAE, the encoder and the decoder


def _waves(places: np.ndarray, width: int) -> np.ndarray:
    """Sines and cosines in turn, [places, width]."""
    angles = np.outer(places, 10_000.0 ** (-2 * np.arange(width // 2) / width))
    return np.stack([np.sin(angles), np.cos(angles)], axis=2, dtype=np.float32).reshape(len(places), width)


@functools.lru_cache(16)
def sequence_positions(count: int, width: int) -> np.ndarray:
    return _waves(np.arange(count), width)


@functools.lru_cache(16)
def grid_positions(rows: int, columns: int, width: int) -> np.ndarray:
    """[rows * columns, width]: half for the row and half for the column, each as an angle of up to one turn."""
    down, across = (_waves(np.arange(1, n + 1) / (n + 1e-6) * 2 * np.pi, width // 2) for n in (rows, columns))
    return np.concatenate([np.repeat(down, columns, axis=0), np.tile(across, (rows, 1))], axis=1)

"""ACT's temporal ensemble."""

from typing import Any

import numpy as np

from paddle_embodied.core.sampling import Sampler
from paddle_embodied.models.act.config import ActConfig

Sums = tuple[np.ndarray, int]  # the weighted sums of the actions still to come, and the calls so far


class Ensemble(Sampler[ActConfig]):
    """With `temporal_ensemble`: the present action alone, as the weighted mean of every chunk that has predicted it."""

    def predict(self, network: Any, batch: Any, memory: Sums | None) -> tuple[Any, Sums | None]:
        chunk, decay = network.observe(batch), self.config.temporal_ensemble
        if decay is None:
            return chunk, None
        chunk = np.asarray(chunk)
        horizon, (sums, calls) = chunk.shape[1], memory or (np.zeros_like(chunk), 0)
        weights = np.exp(-decay * np.arange(horizon), dtype=np.float32)
        earlier = np.minimum(calls, np.arange(horizon)[::-1])  # how many chunks have covered each of this one's steps
        sums = sums + chunk * weights[earlier, None]
        present = sums[:, :1] / weights[: earlier[0] + 1].sum()
        return present, (np.pad(sums[:, 1:], ((0, 0), (0, 1), (0, 0))), calls + 1)

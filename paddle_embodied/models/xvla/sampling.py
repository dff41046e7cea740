"""X-VLA's sampling. Each step mixes the last prediction with the same noise, and predicts afresh."""

from typing import Any

import numpy as np

from paddle_embodied.core.sampling import Sampler
from paddle_embodied.models.xvla.config import XvlaConfig


class Renoising(Sampler[XvlaConfig]):
    def times(self, steps: int) -> list[float]:
        return np.linspace(1, 0, steps, endpoint=False).tolist()

    def predict(self, network: Any, batch: Any, memory: None) -> tuple[Any, None]:
        context, actions = network.observe(batch), batch.noise
        for time in self.times(self.config.inference_steps):
            actions = network.denoise(time * batch.noise + (1 - time) * actions, time, context)
        return actions, None

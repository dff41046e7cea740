"""Diffusion Policy's sampling."""

from typing import Any

from paddle_embodied.core.sampling import Sampler
from paddle_embodied.models.diffusion.config import DiffusionConfig
from paddle_embodied.models.diffusion.schedule import sample


class Denoising(Sampler[DiffusionConfig]):
    def times(self, steps: int) -> list[int]:
        return [step.level for step in self.config.noise.steps(steps)]

    def predict(self, network: Any, batch: Any, memory: None) -> tuple[Any, None]:
        config, context = self.config, network.observe(batch)
        steps = config.noise.steps(config.inference_steps)

        def denoise(x: Any, index: int) -> Any:
            return network.denoise(x, steps[index].level, context)

        actions = sample(denoise, batch.noise, steps, batch.fresh_noise, config.noise.clip)
        return actions[:, config.observation_steps - 1 :], None  # the earlier actions are past

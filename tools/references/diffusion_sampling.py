"""Records diffusers' velocity target, and its DDIM sampler with that target and trailing steps."""

from pathlib import Path

import numpy as np
import torch
from diffusers import DDIMScheduler

from unittests.named_values import normal

scheduler = DDIMScheduler(
    100,
    beta_schedule="squaredcos_cap_v2",
    prediction_type="v_prediction",
    timestep_spacing="trailing",
    clip_sample=False,
)
actions, x = (torch.from_numpy(normal(name, 3, 4, 2)) for name in ("actions", "noise"))
velocity = scheduler.get_velocity(actions, x, torch.tensor([0, 40, 99]))
scheduler.set_timesteps(4)
for level in scheduler.timesteps:
    x = scheduler.step(torch.sin(x + level), level, x).prev_sample
np.savez(Path(__file__).parents[2] / "unittests/references/diffusion_sampling.npz", velocity=velocity, sampled=x)

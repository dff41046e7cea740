"""Stores the loss, gradients and actions that LeRobot's π0 computes at a tiny size."""

from unittest.mock import patch

import torch
from common import gradients, lerobot_features, randomise, shapes, store
from lerobot.policies.pi0.configuration_pi0 import PI0Config
from lerobot.policies.pi0.modeling_pi0 import PI0Policy
from lerobot.policies.rtc.configuration_rtc import RTCConfig
from pi05 import CAMERAS, TINY, build, reference_batch

from unittests.models.chunking_cases import DELAY, OVERLAP
from unittests.named_values import normal


def published_shapes() -> dict[str, list[int]]:
    features = {**lerobot_features(CAMERAS, (224, 224), 8, 7), "device": None}
    with torch.device("meta"), patch.object(torch.nn.Module, "to", lambda self, *_, **__: self):
        return shapes(PI0Policy(PI0Config(**features)))


def main() -> None:
    features = lerobot_features(CAMERAS, (48, 64), 8, 7)
    config = PI0Config(chunk_size=10, n_action_steps=10, image_resolution=(56, 56), max_state_dim=12, **features)
    policy, batch = build(config, *TINY), reference_batch()
    batch["observation.state"] = torch.from_numpy(normal("state", 2, 8))
    recipe = randomise(policy)
    noise = torch.from_numpy(normal("noise", 2, 10, 32))
    policy.model.sample_noise, policy.model.sample_time = lambda *_: noise, lambda *_: torch.tensor([0.3, 0.85])
    loss = policy(batch)[0]
    loss.backward()
    arrays = {"loss": loss, "actions": policy.predict_action_chunk(batch, noise=noise), **gradients(policy)}
    config.rtc_config = RTCConfig()
    policy.init_rtc_processor()
    previous = torch.from_numpy(normal("previous", 2, OVERLAP, 7))
    arrays["continued"] = policy.predict_action_chunk(
        batch, noise=noise, prev_chunk_left_over=previous, inference_delay=DELAY
    )
    store("pi0", arrays, weights=recipe, shapes=shapes(policy), published=published_shapes())


if __name__ == "__main__":
    main()

"""Stores the loss, gradients and actions that LeRobot's π0.5 computes at a tiny size."""

from unittest.mock import patch

import torch
from common import gradients, lerobot_features, randomise, shapes, store
from lerobot.policies.pi05 import modeling_pi05 as reference
from lerobot.policies.pi05.configuration_pi05 import PI05Config
from lerobot.policies.pi05.processor_pi05 import Pi05PrepareStateTokenizerProcessorStep
from lerobot.processor import TransitionKey
from pi05_folder import sized

from unittests.named_values import named_rng, normal, pixels

CAMERAS = ["observation.images.base", "observation.images.wrist", "observation.images.absent"]
TINY = (32, 3, 48, 8, 1, 6), (16, 3, 24, 8, 1, 6), (20, 2, 28, 2), 512  # the sizes that `build` takes


def build(config: PI05Config, language: tuple, expert: tuple, vision: tuple, vocab: int) -> torch.nn.Module:
    """The expert has the language model's depth and heads."""
    sizes = {
        "vision": dict(zip(("width", "layers", "mlp", "heads"), vision, strict=True)),
        "language": dict(zip(("width", "layers", "mlp", "heads", "key_heads", "head_size"), language, strict=True)),
        "expert_width": expert[0],
        "expert_mlp": expert[2],
        "vocab_size": vocab,
    }
    with sized(sizes, config.type) as policy_class:
        return policy_class(config)


def tiny() -> torch.nn.Module:
    features = lerobot_features(CAMERAS, (48, 64), 8, 7)
    config = PI05Config(chunk_size=10, n_action_steps=10, image_resolution=(56, 56), **features)
    return build(config, *TINY)


def published_shapes() -> dict[str, list[int]]:
    features = {**lerobot_features(CAMERAS, (224, 224), 8, 7), "device": None}
    with torch.device("meta"), patch.object(torch.nn.Module, "to", lambda self, *_, **__: self):
        return shapes(reference.PI05Policy(PI05Config(**features)))


def prompts(tasks: list[str]) -> list[str]:
    transition = {
        TransitionKey.OBSERVATION: {"observation.state": torch.from_numpy(normal("state", len(tasks), 8))},
        TransitionKey.COMPLEMENTARY_DATA: {"task": tasks},
    }
    return Pi05PrepareStateTokenizerProcessorStep()(transition)[TransitionKey.COMPLEMENTARY_DATA]["task"]


def reference_batch() -> dict:
    batch = {name: torch.from_numpy(pixels(name, 2, 48, 64, 3)).permute(0, 3, 1, 2) / 255 for name in CAMERAS[:2]}
    return batch | {
        "observation.language.tokens": torch.from_numpy(named_rng("tokens").integers(1, 512, (2, 12))),
        "observation.language.attention_mask": torch.arange(12) < torch.tensor([[12], [7]]),
        "action": torch.from_numpy(normal("action", 2, 10, 7)),
        "action_is_pad": torch.arange(10) >= torch.tensor([[10], [6]]),
    }


def main() -> None:
    policy, batch = tiny(), reference_batch()
    recipe = randomise(policy)
    noise = torch.from_numpy(normal("noise", 2, 10, 32))
    policy.model.sample_noise, policy.model.sample_time = lambda *_: noise, lambda *_: torch.tensor([0.3, 0.85])
    loss = policy(batch)[0]
    loss.backward()
    arrays = {
        "loss": loss,
        "actions": policy.predict_action_chunk(batch, noise=noise),
        "image": policy._preprocess_images(batch)[0][0][0].permute(1, 2, 0),
        **gradients(policy),
    }
    tasks = [" put_the cup\ndown ", "拿起杯子"]
    facts = {"tasks": tasks, "prompts": prompts(tasks), "shapes": shapes(policy), "published": published_shapes()}
    store("pi05", arrays, weights=recipe, **facts)


if __name__ == "__main__":
    main()

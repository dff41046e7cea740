import numpy as np
import paddle
import pytest

from paddle_embodied.backbones.sizes import GemmaSize, SiglipSize
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Robot, Sample
from paddle_embodied.core.text import load_tokenizer
from paddle_embodied.models.pi05 import Pi05, Pi05Config
from paddle_embodied.models.pi05.prompts import Tokenize, prompt
from paddle_embodied.ops import signed_pixels
from paddle_embodied.ops.arrays import to_tensors
from paddle_embodied.transforms.images import patchify, resize
from unittests.named_values import named_rng, normal, pixels
from unittests.paligemma_tokenizer import write_tokenizer
from unittests.parity import Reference, assert_close, exported_shapes, total_loss

CAMERAS = ["observation.images.base", "observation.images.wrist"]
ROBOT = Robot("arm", dict.fromkeys(CAMERAS, (48, 64)), 8, 7, 10.0)
SIZES = {
    "vision": SiglipSize(layers=2, width=20, heads=2, mlp=28, image_size=56),
    "language": GemmaSize(layers=3, width=32, head_size=6, mlp=48),
    "expert_width": 16,
    "expert_mlp": 24,
    "vocab_size": 512,
    "action_horizon": 10,
}


@pytest.fixture(scope="module")
def reference():
    return Reference("pi05")


def reference_batch(family, delays=None):
    tokens, actions = named_rng("tokens").integers(1, 512, (2, 12)), normal("action", 2, 10, 7)
    samples = [
        Sample(
            {name: resize(pixels(name, 2, 48, 64, 3)[i : i + 1], *family.resize(ROBOT, name)) for name in CAMERAS},
            state=normal("state", 2, 8)[i : i + 1],
            actions=np.pad(actions[i], ((0, 0), (0, 25))),
            action_valid=np.arange(10) < steps,
            embodiment="arm",
            extras={"tokens": tokens[i, :words]},
        )
        for i, (words, steps) in enumerate([(12, 10), (7, 6)])
    ]
    return family.batch(samples, normal("noise", 2, 10, 32), np.array([0.3, 0.85], np.float32), delays)


def test_loss_gradients_and_actions_match_lerobot(reference, form):
    family = Pi05(Pi05Config(**SIZES), [ROBOT])
    policy, batch = family.build_policy(), to_tensors(reference_batch(family))
    tensors = family.weight_map(policy).tensors
    reference.load_into(policy, tensors)
    loss = total_loss(policy(batch), batch.counts)
    loss.backward()
    assert_close(loss, reference["loss"])
    reference.check_gradients(policy, tensors)
    with paddle.no_grad():
        assert_close(policy.predict(batch.observations)[0][..., :7], reference["actions"])


def test_prompt_and_images_match_lerobot(reference):
    facts = reference.facts
    assert list(map(prompt, facts["tasks"], normal("state", 2, 8))) == facts["prompts"]
    batch = reference_batch(Pi05(Pi05Config(**SIZES), [ROBOT]))
    assert_close(
        signed_pixels(paddle.to_tensor(batch.observations.patches[:16])), patchify(reference["image"][None], 14)
    )


def test_padding_and_absent_cameras_are_not_computed():
    batch = reference_batch(Pi05(Pi05Config(**SIZES), [ROBOT]))
    assert len(batch.observations.prefix_order) == 2 * 2 * 16 + 12 + 7


@pytest.mark.parametrize(("sizes", "key"), [(SIZES, "shapes"), ({}, "published")])
def test_every_name_and_shape_maps(reference, sizes, key):
    family = Pi05(Pi05Config(**sizes), [ROBOT])
    with paddle.LazyGuard():
        policy = family.build_policy()
    assert exported_shapes(family.weight_map(policy)) == reference.facts[key]


@pytest.mark.parametrize(
    ("switch", "frozen"),
    [("freeze_vision_encoder", {"vision"}), ("train_expert_only", {"vision", "projector", "embed_tokens", "language"})],
)
def test_freezing_switches(switch, frozen):
    policy = Pi05(Pi05Config(**SIZES, **{switch: True}), [ROBOT]).build_policy()
    still = {name for name, layer in policy.named_children() if all(p.stop_gradient for p in layer.parameters())}
    assert still == frozen


def test_a_tokenizer_that_drops_its_start_token_is_refused(tmp_path):
    tokenizer = load_tokenizer(str(write_tokenizer(tmp_path, 512, starts_with_bos=False)), 512)
    with pytest.raises(UserError, match=r"<bos>.*--tokenizer-path"):
        Tokenize(tokenizer, Pi05Config())

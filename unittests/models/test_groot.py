"""GR00T N1.6 and N1.7 against their references, from raw samples to decoded actions."""

import dataclasses
import functools
import logging

import numpy as np
import paddle
import pytest
import safetensors.numpy

from paddle_embodied.api.choices import load_config
from paddle_embodied.api.policies import match_weights
from paddle_embodied.backbones.sizes import Qwen3Size, Qwen3VisionSize, SiglipSize
from paddle_embodied.checkpoint.weights import open_weights
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.hub import LocalFolder
from paddle_embodied.core.sample import Draw, Robot, Sample
from paddle_embodied.models._groot.batches import StateDraws
from paddle_embodied.models._groot.config import HeadSize
from paddle_embodied.models._groot.embodiments import EmbodimentConfig
from paddle_embodied.models._groot.layouts.processor_files import read_processor_files
from paddle_embodied.models._groot.processing import IMAGE
from paddle_embodied.models.groot_n1_6 import GrootN16, GrootN16Config
from paddle_embodied.models.groot_n1_7 import GrootN17, GrootN17Config
from paddle_embodied.ops import signed_pixels
from paddle_embodied.ops.arrays import to_tensors
from paddle_embodied.transforms.joint_groups import RelativePose
from paddle_embodied.transforms.pipeline import Pipeline
from unittests.models import groot_cases as cases
from unittests.named_values import normal
from unittests.parity import Reference, assert_close, exported_shapes, total_loss

FAMILIES = {"groot_n1_6": GrootN16, "groot_n1_7": GrootN17}
ROBOTS = [
    Robot(tag, r["cameras"], cases.width(tag, "state"), cases.width(tag, "action"), 10.0, r["state"], r["action"])
    for tag, r in cases.ROBOTS.items()
]
LANGUAGE = Qwen3Size(layers=3, width=24, heads=4, key_heads=2, head_size=16, mlp=28)
HEAD = HeadSize(layers=5, heads=2, head_size=8, hidden=12, slots=3, positions=8, context_heads=3, dropout=0)
SHARED = {
    "vocab_size": cases.VOCABULARY,
    "action_horizon": cases.HORIZON,
    "max_state_dim": cases.STATE_WIDTH,
    "max_action_dim": cases.ACTION_WIDTH,
    "image_edge": cases.EDGE,
    "embodiments": {
        tag: EmbodimentConfig(tag, robot["slot"], robot["horizon"], relative=tuple(robot["relative"]))
        for tag, robot in cases.ROBOTS.items()
    },
}
CONFIGS = {
    "groot_n1_6": GrootN16Config(
        vision=SiglipSize(layers=3, width=16, heads=2, mlp=20, patch=4, image_size=28),
        language=LANGUAGE,
        head=HEAD,
        image_markers=(cases.MARKERS.index("<img>"), cases.MARKERS.index("</img>")),
        tune_top_llm_layers=1,
        mask_past_end=True,  # as the stored inputs, which LeRobot packed
        default_instruction="Perform the task.",
        **SHARED,
    ),
    "groot_n1_7": GrootN17Config(
        vision=Qwen3VisionSize(layers=3, width=16, heads=2, mlp=20, patch=4, position_side=7, deepstack=(0, 1)),
        language=dataclasses.replace(LANGUAGE, rope_base=5e6, rope_sections=(4, 2, 2)),
        head=dataclasses.replace(HEAD, context_layers=1),
        **SHARED,
    ),
}
stored = functools.cache(Reference)


class Setup:
    """A family beside a checkpoint's files, and what its pipeline makes of the raw samples."""

    def __init__(self, name, folder, **changes):
        self.reference = stored(name)
        config = dataclasses.replace(CONFIGS[name], **changes)
        cases.write_checkpoint_files(folder, use_percentiles=config.scaling == "q99")
        self.family = FAMILIES[name](config, ROBOTS, cases.write_tokenizer(folder))
        tagged = read_processor_files(LocalFolder(folder), self.family.tags).tagged
        pipeline = Pipeline(self.family, {tag: robot.summaries for tag, robot in tagged.items()})
        applied = [pipeline.apply(Sample(**cases.raw_sample(i)), None) for i in range(len(cases.CASES))]
        self.samples, self.inverses = zip(*applied, strict=True)

    def batch(self):
        noise = np.stack([cases.noise(index) for index in range(len(self.samples))])
        time = np.array([case[3] for case in cases.CASES], np.float32)
        return to_tensors(self.family.noised_batch(self.samples, noise, time, StateDraws()))

    def policy(self):
        policy = self.family.build_policy()
        self.reference.load_into(policy, self.family.weight_map(policy).tensors)
        return policy

    def expected(self, key):
        return [self.reference[f"{key}/{index}"] for index in range(len(self.samples))]


@pytest.fixture(params=FAMILIES)
def name(request):
    return request.param


def test_loss_gradients_and_actions_match_the_reference(name, form, tmp_path):
    setup = Setup(name, tmp_path, tune_llm=True, tune_visual=True)
    policy, batch = setup.policy(), setup.batch()
    loss = total_loss(policy(batch), batch.counts)
    loss.backward()
    assert_close(loss, setup.reference["loss"])
    setup.reference.check_gradients(policy, setup.family.weight_map(policy).tensors)
    with paddle.no_grad():
        sampled = policy.predict(batch.observations)[0].numpy()
    assert_close(sampled, np.stack(setup.expected("sampled")))
    for actions, invert, wanted in zip(sampled, setup.inverses, setup.expected("decoded"), strict=True):
        assert_close(invert(actions), wanted)


def test_processing_matches_the_reference(name, tmp_path):
    setup = Setup(name, tmp_path)
    batch, image_id = setup.batch(), cases.MARKERS.index("<|image_pad|>" if name == "groot_n1_7" else "<IMG_CONTEXT>")
    for sample, ids in zip(setup.samples, setup.expected("input_ids"), strict=True):
        assert sample.extras["tokens"].tolist() == np.where(ids == image_id, IMAGE, ids).tolist()
    assert_close(batch.observations.state, np.concatenate(setup.expected("state")))
    assert_close(np.stack([sample.actions for sample in setup.samples]), np.stack(setup.expected("action")))
    masks = np.concatenate(setup.expected("action_mask"))
    assert_close(batch.targets.weights, masks[masks.any(1)], 0)
    if name == "groot_n1_7":
        assert_close(
            signed_pixels(paddle.to_tensor(batch.observations.images.patches)),
            np.concatenate(setup.expected("patches")),
        )


def test_relative_poses_match_lerobot_and_reverse():
    seen, step = Sample(state=normal("pose", 1, 9)), RelativePose(0, 0)
    poses = step.invert(normal("offsets", 5, 9), seen)
    assert_close(poses, stored("groot_n1_7")["poses"])
    assert_close(step.invert(step.apply(seen.replace(actions=poses), None).actions, seen), poses)
    with pytest.raises(UserError, match="two rows of a rotation"):
        step.invert(poses, Sample(state=np.zeros((1, 9), np.float32)))


@pytest.mark.parametrize("key", ["shapes", "published"])
def test_every_name_and_shape_maps(name, key):
    family = FAMILIES[name](load_config(name).model if key == "published" else CONFIGS[name], ROBOTS)
    with paddle.LazyGuard():
        policy = family.build_policy()
    assert exported_shapes(family.weight_map(policy)) == stored(name).facts[key]


def test_a_wider_robot_reports_exactly_what_starts_fresh(name, tmp_path, caplog):
    safetensors.numpy.save_file(stored(name).weights(), tmp_path / "model.safetensors")

    def match(**changes):
        family = FAMILIES[name](dataclasses.replace(CONFIGS[name], **changes), ROBOTS)
        return match_weights(open_weights(tmp_path), family.build_policy(), family, native=False, whole=False)

    assert match().fresh == []
    with caplog.at_level(logging.WARNING):
        fresh = match(max_action_dim=20, state_token_dropout=0.1).fresh
    ends = {"action_encoder.W1.W", "action_decoder.layer2.W", "action_decoder.layer2.b"}
    assert set(fresh) == {f"action_head.{end}" for end in ends | ({"mask_token"} if name == "groot_n1_6" else set())}
    assert all(tensor in caplog.text for tensor in fresh)
    with pytest.raises(UserError, match="of another shape"):
        match(head=dataclasses.replace(CONFIGS[name].head, hidden=14))


def test_published_widths_load_strictly(name):
    assert FAMILIES[name](load_config(name).model, ROBOTS).reshaped_tensors == ()


def test_default_freezing_keeps_no_activations(name, form, tmp_path):
    setup = Setup(name, tmp_path)
    policy, recorded = setup.policy(), []
    for layer in [*policy.visual.blocks, *policy.language_model.layers]:
        layer.register_forward_post_hook(
            lambda _, __, out: recorded.append(not (out[-1] if isinstance(out, tuple) else out).stop_gradient)
        )
    policy(setup.batch())["action"].backward()
    assert recorded == [False] * 5 + [name == "groot_n1_6"]
    trained = ("action_head.", "language_model.layers.2.") if name == "groot_n1_6" else ("action_head.",)
    for path, parameter in policy.named_parameters():
        assert (parameter.grad is not None) == (not parameter.stop_gradient) == path.startswith(trained), path


@pytest.mark.parametrize(
    ("switch", "frozen"),
    [
        ("tune_vlln", {"vlln", "context_blocks"}),
        ("tune_diffusion_model", {"time", "blocks", "proj_out_1", "proj_out_2"}),
        ("tune_projector", {"state_encoder", "action_encoder", "position_embedding", "action_decoder"}),
    ],
)
def test_head_switches(switch, frozen):
    head = GrootN17(dataclasses.replace(CONFIGS["groot_n1_7"], **{switch: False}), ROBOTS).build_policy().action_head
    assert {path.split(".")[0] for path, item in head.named_parameters() if item.stop_gradient} == frozen


def test_state_draws_act_in_training_alone(name, tmp_path):
    def tokens(is_training, **changes):
        setup = Setup(name, tmp_path, **{"state_dropout": 0, "state_token_dropout": 0, **changes})
        batch = to_tensors(setup.family.collate(setup.samples, [Draw(0, 1, place) for place in range(3)]))
        paddle.seed(0)
        head = setup.family.build_policy().action_head
        head.train() if is_training else head.eval()
        return head.state_tokens(
            batch.observations.state, batch.targets.state_draws, batch.observations.head
        ).numpy(), head

    plain = tokens(True)[0]
    assert_close(tokens(False, state_dropout=1, state_token_dropout=1, state_noise=1)[0], plain, 0)
    assert plain.any()
    assert not tokens(True, state_dropout=1)[0].any()  # the encoder's biases start at zero
    hidden, head = tokens(True, state_token_dropout=1)
    assert (hidden == (head.mask_token.numpy()[0] if name == "groot_n1_6" else 0)).all()
    assert 0.3 < (tokens(True, state_noise=0.5)[0] - plain).std() < 0.7


def test_dropout_acts_in_training_alone(tmp_path):
    setup = Setup("groot_n1_6", tmp_path, head=dataclasses.replace(HEAD, dropout=0.2))
    policy, batch = setup.policy(), setup.batch()
    assert len({float(policy(batch)["action"]) for _ in range(3)}) > 1
    policy.eval()
    assert_close(total_loss(policy(batch), batch.counts), setup.reference["loss"])


def test_n1_6_learns_the_repeated_steps_after_an_episodes_end(tmp_path):
    setup = Setup("groot_n1_6", tmp_path, mask_past_end=GrootN16Config().mask_past_end)
    assert setup.batch().counts == {"action": 6 * 4 + 4 * 6 + 6 * 4}

import dataclasses
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

from paddle_embodied.api.policies import build_lazily, match_weights
from paddle_embodied.backbones.sizes import BartSize, DavitSize
from paddle_embodied.checkpoint.weights import open_weights
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Draw, Robot, Sample
from paddle_embodied.models.xvla import Xvla, XvlaConfig
from paddle_embodied.models.xvla.config import HeadSize
from paddle_embodied.models.xvla.processing import spread_time
from paddle_embodied.ops.arrays import to_array, to_tensors
from paddle_embodied.robots.statistics import Summary
from paddle_embodied.transforms.pipeline import Pipeline
from unittests.models import xvla_case as case
from unittests.named_values import normal
from unittests.parity import Reference, assert_close, exported_shapes, total_loss

EE6D = case.VARIANTS["ee6d"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return case.write_tokenizer(tmp_path_factory.mktemp("xvla"))


def robot(name="arm", width=20, cameras=EE6D.cameras):
    return Robot(name, dict.fromkeys(cameras, case.FRAME_SIZE), width, width, 10.0)


def small_family(variant, tokenizer, rates=(0, 0, 0), **changes):
    config = XvlaConfig(
        vision=DavitSize(variant.depths, (4, 8, 12, 16), (1, 2, 3, 2), window=3, image_size=64, drop_path=rates[0]),
        language=BartSize(2, 12, 2, 20, vocab_size=16, positions=16, dropout=rates[1]),
        head=HeadSize(2, 16, 2, 64, 32, variant.soft_prompts, time_width=6, dropout=rates[2]),
        action_mode=variant.mode,
        action_horizon=5,
        use_state=variant.use_state,
        num_domains=3,
        domains={f"robot{domain}": domain for domain in case.DOMAINS},
        domain_projections=variant.domain_projections,
        views=variant.views,
        resize="pad",
        text_tokens=8,
    )
    robots = [robot(name, variant.width, variant.cameras) for name in config.domains]
    return Xvla(dataclasses.replace(config, **changes), robots, tokenizer)


def processed(family, variant, tasks=case.TASKS):
    """The raw samples through our pipeline."""
    images, states, actions = case.raw_inputs(variant)
    summaries = {"state": Summary.of(states), "action": Summary.of(actions.reshape(-1, variant.width))}
    pipeline = Pipeline(family, dict.fromkeys(family.robots, summaries))
    views = [{name: frames[i : i + 1] for name, frames in images.items()} for i in range(3)]
    raw = map(Sample, views, states[:, None], actions, tasks, (f"robot{domain}" for domain in case.DOMAINS))
    return [pipeline.apply(sample, None)[0] for sample in raw]


class ReferenceDraw(Draw):
    def step_rng(self, purpose):
        return SimpleNamespace(random=lambda: case.FIRST_TIME)


def batch_of(family, samples):
    """With the reference's noise and times."""
    batch = family.training_batch(samples, [ReferenceDraw(0, 0, place, 3) for place in range(3)])
    noise = normal("noise", 3, 5, family.space.width)
    return dataclasses.replace(batch, observations=dataclasses.replace(batch.observations, noise=noise))


def stored_weights(reference):
    """The reference's whole state dict, but for the second name of the tied embedding."""
    table = next(name for name in reference.facts["shapes"] if name.endswith("pos_idx_to_embed"))
    return reference.weights() | {table: reference["frame_codes"]}


def matched_with(weights, family, folder):
    save_file({name: np.ascontiguousarray(item) for name, item in weights.items()}, folder / "model.safetensors")
    return match_weights(open_weights(folder), build_lazily(family), family, native=False, whole=False)


@pytest.mark.parametrize("name", case.VARIANTS)
def test_loss_gradients_and_actions_match_lerobot(name, tokenizer, form, tmp_path):
    reference, variant = Reference(f"xvla_{name}"), case.VARIANTS[name]
    family = small_family(variant, tokenizer)
    policy, batch = family.build_policy(), to_tensors(batch_of(family, processed(family, variant)))
    assert_close(policy.projector.frame_codes, reference["frame_codes"])
    matched = matched_with(stored_weights(reference), family, tmp_path)
    assert not matched.fresh
    for key, parameter in policy.named_parameters():
        parameter.set_value(matched.read(key))
    loss = total_loss(policy(batch), batch.counts)
    loss.backward()
    assert_close(loss, reference["loss"])
    reference.check_gradients(policy, family.weight_map(policy).tensors)
    with paddle.no_grad():
        actions, _ = policy.predict(batch.observations)
    assert_close(actions[..., : reference["actions"].shape[-1]], reference["actions"])
    assert exported_shapes(family.weight_map(policy)) == reference.facts["shapes"]


def test_tokens_and_images_match_lerobots_processor(tokenizer):
    reference, family = Reference("xvla_ee6d"), small_family(EE6D, tokenizer)
    batch = batch_of(family, processed(family, EE6D)).observations
    assert batch.tokens.tolist() == reference["tokens"].tolist()
    assert_close(batch.pixels[0], reference["image"])


def test_every_published_name_and_shape_maps():
    family = Xvla(XvlaConfig(), [robot()])
    assert exported_shapes(family.weight_map(build_lazily(family))) == Reference("xvla_ee6d").facts["published"]


@pytest.mark.parametrize("prefix", ["", "model."])
def test_the_authors_layout_gives_the_same_weights(tokenizer, tmp_path, prefix):
    reference, family = Reference("xvla_ee6d"), small_family(EE6D, tokenizer)
    weights, old_names = stored_weights(reference), reference.facts["original_names"]
    matched = matched_with(weights, family, tmp_path)
    wanted = {name: matched.read(name) for name in matched.shapes}
    original = {
        prefix + old.removeprefix("model."): weights[new].T if old.endswith("image_projection") else weights[new]
        for old, new in old_names.items()
        if new in weights
    }
    original[f"{prefix}vlm.language_model.final_logits_bias"] = np.zeros((1, 16), np.float32)
    matched = matched_with(original, family, tmp_path)
    for name, values in wanted.items():
        np.testing.assert_array_equal(matched.read(name), values, name)


@pytest.mark.parametrize(
    ("changes", "fresh"),
    [
        ({"max_state_dim": 32}, ["action_encoder.fc"]),
        (
            {"action_mode": "auto", "max_action_dim": 44},
            ["action_encoder.fc", "action_decoder.fc", "action_decoder.bias"],
        ),
    ],
)
def test_a_wider_robot_reports_exactly_what_starts_fresh(tokenizer, tmp_path, caplog, changes, fresh):
    weights = stored_weights(Reference("xvla_ee6d"))
    matched = matched_with(weights, small_family(EE6D, tokenizer, **changes), tmp_path)
    assert matched.fresh == [f"{name}.weight" for name in fresh]
    assert all(name in caplog.text for name in matched.fresh)


def test_a_missing_backbone_tensor_is_an_error(tokenizer, tmp_path):
    weights = stored_weights(Reference("xvla_ee6d"))
    del weights["model.transformer.pos_emb"]
    with pytest.raises(UserError, match="pos_emb"):
        matched_with(weights, small_family(EE6D, tokenizer), tmp_path)


def test_time_is_spread_evenly_over_the_global_batch():
    steps = [[spread_time(Draw(7, step, place, 8)) for place in range(8)] for step in (0, 1)]
    np.testing.assert_allclose(np.diff(np.sort(steps)), 1 / 8, atol=2e-5)
    assert abs(steps[0][0] - steps[1][0]) > 1e-3


def test_an_absent_camera_keeps_its_slot_and_is_not_encoded(tokenizer):
    family = small_family(EE6D, tokenizer)
    samples = processed(family, EE6D)
    samples[1] = samples[1].replace(images={EE6D.cameras[1]: samples[1].images[EE6D.cameras[1]]})
    batch = batch_of(family, samples).observations
    assert len(batch.pixels) == 5
    assert batch.view_images.reshape(3, 3).tolist() == [[0, 1, 5], [5, 2, 5], [3, 4, 5]]


@pytest.mark.parametrize("rates", [(0.9, 0, 0), (0, 0.3, 0), (0, 0, 0.3)])
def test_each_dropout_acts_in_training_only(tokenizer, rates):
    paddle.seed(0)
    family = small_family(EE6D, tokenizer, rates)
    policy, batch = family.build_policy(), to_tensors(batch_of(family, processed(family, EE6D)))
    with paddle.no_grad():
        assert (to_array(policy(batch)["position"]) != to_array(policy(batch)["position"])).all()
        policy.eval()
        assert (to_array(policy(batch)["position"]) == to_array(policy(batch)["position"])).all()


def test_domains_are_listed_published_or_free():
    robots = [robot(name) for name in ("zebra", "libero", "mine", "ant")]
    family = Xvla(XvlaConfig(domains={"mine": 0}), robots)
    assert {name: family.slot(name) for name in family.robots} == {"mine": 0, "libero": 3, "ant": 1, "zebra": 2}


@pytest.mark.parametrize(
    ("settings", "robots", "message"),
    [
        ({}, [robot(width=7)], "action_mode=auto"),
        ({"action_mode": "auto"}, [robot(width=44)], "max_action_dim"),
        ({"max_state_dim": 8}, [robot()], "max_state_dim"),
        ({"views": 1}, [robot()], "model.views"),
        ({}, [robot(cameras=[])], "needs a camera"),
        ({"views": 10}, [robot()], "model.head.positions"),
        ({"scaling": "q99"}, [robot()], "must be identity"),
        ({"domains": {"arn": 1}}, [robot()], "Did you mean 'arm'"),
        ({"domains": {"arm": 30}}, [robot()], "0 to 29"),
        ({"num_domains": 1}, [robot(), robot("other")], "1 are free for arm, other"),
    ],
)
def test_settings_that_do_not_fit_the_robot_are_refused(settings, robots, message):
    with pytest.raises(UserError, match=message):
        Xvla(XvlaConfig(**settings), robots)


def test_a_gripper_outside_0_to_1_and_a_long_prompt_are_refused(tokenizer):
    family = small_family(EE6D, tokenizer)
    with pytest.raises(UserError, match="column 9"):
        family.check_data(next(iter(family.robots.values())), {"action": Summary.of(normal("action", 9, 20))})
    with pytest.raises(UserError, match="text_tokens"):
        processed(family, EE6D, ["put it down " * 3] * 3)

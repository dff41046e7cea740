"""Real-time chunking: against LeRobot in the model's units, and in the robot's units through `infer`."""

import numpy as np
import paddle
import pytest

from paddle_embodied import UserError, load_config, load_policy, train
from paddle_embodied.core.chunking import RampedChunking, Steering, TrainedChunking
from paddle_embodied.models.pi05 import Pi05, Pi05Config
from paddle_embodied.ops.arrays import to_tensors
from unittests.models import groot_cases, test_groot, test_pi05
from unittests.models.chunking_cases import DELAY, MAX_DELAY, OVERLAP, SCHEDULES, TRAINING_DELAYS
from unittests.named_values import normal, pixels
from unittests.parity import Reference, assert_close, total_loss


@pytest.fixture(scope="module")
def reference():
    return Reference("chunking")


def pi05_with(chunking):
    family = Pi05(Pi05Config(**test_pi05.SIZES, rtc=chunking), [test_pi05.ROBOT])
    policy = family.build_policy()
    Reference("pi05").load_into(policy, family.weight_map(policy).tensors)
    return family, policy


@pytest.mark.parametrize(
    ("case", "chunking"),
    [
        *((name, TrainedChunking(schedule=name)) for name in SCHEDULES),
        ("limited", TrainedChunking(max_guidance=3.0, overlap=OVERLAP - 2)),
        ("trained", TrainedChunking(max_delay=MAX_DELAY)),
    ],
)
def test_pi05_continues_a_chunk_as_lerobot_does(reference, case, chunking):
    family, policy = pi05_with(chunking)
    previous = np.pad(normal("previous", 2, OVERLAP, 7), ((0, 0), (0, 10 - OVERLAP), (0, 25)))
    steering = Steering.joined([chunking.steering(chunk, OVERLAP, DELAY, 10) for chunk in previous])
    batch = family.with_given_actions(test_pi05.reference_batch(family).observations, steering.clean_steps)
    with paddle.no_grad():
        actions, _ = policy.predict(to_tensors(batch), None, steering)
    assert_close(actions[..., :7], reference[case])


def test_pi05_trains_on_given_actions_as_lerobot_does(reference):
    family, policy = pi05_with(TrainedChunking(max_delay=MAX_DELAY))
    batch = to_tensors(test_pi05.reference_batch(family, TRAINING_DELAYS))
    loss = total_loss(policy(batch), batch.counts)
    loss.backward()
    assert_close(loss, reference["loss"])
    reference.check_gradients(policy, family.weight_map(policy).tensors)


def test_groot_continues_a_chunk_as_lerobot_does(reference, tmp_path):
    setup, overlap = test_groot.Setup("groot_n1_7", tmp_path), groot_cases.HORIZON - 1
    previous = np.pad(normal("previous", 1, overlap, groot_cases.ACTION_WIDTH)[0], ((0, 1), (0, 0)))
    steerings = [RampedChunking().steering(previous, overlap, 1, 4)]
    steerings += [Steering.free(*previous.shape)] * (len(setup.samples) - 1)
    with paddle.no_grad():
        actions, _ = setup.policy().predict(setup.batch().observations, None, Steering.joined(steerings))
    assert_close(actions[:1], reference["ramped"])
    assert_close(actions[1:], np.stack(setup.expected("sampled")[1:]))  # its neighbours in the batch are not steered


RELATIVE = "model.relative_action_dims=[0,1,2]"
GROOT_RELATIVE = (
    "model.embodiment={action_columns: {arm: [0, 3], spare: [3, 4], hand: [4, 7]}, state_columns: {arm: [0, 3]}, "
    "action_groups: [hand, arm], relative: [arm]}"
)
POLICIES = {
    "pi05 guided": ("pi05_tiny", RELATIVE),
    "pi05 trained": ("pi05_tiny", RELATIVE, "model.rtc.max_delay=3"),
    "groot ramped": ("groot_n1_7_tiny", GROOT_RELATIVE),
    "fastwam guided": ("fastwam_tiny", "model.inference_steps=10"),
    "cosmos3 guided": ("cosmos3_tiny", "model.inference_steps=10", "model.sampling_shift=1"),
}


def trained(folder, name, *dotlist):
    flags = {"dataset_format": "dummy", "train_iters": 1, "per_device_batch_size": 1, "visualdl": False}
    return load_policy(train(load_config(name, *dotlist, output_dir=folder, **flags)).folder)


def observation(policy, state):
    cameras = policy.metadata["robots"]["dummy"]["cameras"]
    images = {name: pixels(name, *size, 3) for name, size in cameras.items()}
    return {"images": images, "state": np.full(8, state), "prompt": "open the drawer"}


@pytest.mark.parametrize("case", POLICIES)
def test_a_chunk_starts_with_the_actions_that_are_already_on_their_way(case, tmp_path):
    """The state has moved since the old chunk, so relative actions must be taken from the new one."""
    policy = trained(tmp_path, *POLICIES[case])
    assert policy.metadata["real_time_chunking"]["method"] == case.split()[1]
    old = policy.infer(observation(policy, 0.0))["actions"]
    described = policy.metadata["robots"]["dummy"]
    assert old.shape == (described["horizon"], described["action_dim"])
    rest, now = 0.3 * old[1:], observation(policy, 0.1)  # scaled, to stay inside the ranges that GR00T clips to
    if "groot" in case:
        rest[:, :3] = 0.1
    policy.reset()
    unsteered = np.abs(policy.infer(now)["actions"][:2] - rest[:2]).mean()
    policy.reset()
    steered = np.abs(policy.infer(now | {"previous_actions": rest, "delay": 2})["actions"][:2] - rest[:2]).mean()
    assert steered < (0.1 if "guided" in case else 1e-5) * unsteered


def test_a_delay_beyond_the_trained_one_is_refused(tmp_path):
    policy = trained(tmp_path, *POLICIES["pi05 trained"])
    with pytest.raises(UserError, match="at most 3.*model.rtc.method=guided"):
        policy.infer(observation(policy, 0) | {"previous_actions": np.zeros((6, 7)), "delay": 4})


def test_a_family_that_cannot_continue_a_chunk_says_so(tmp_path):
    policy = trained(tmp_path, "xvla_tiny")
    assert policy.metadata["real_time_chunking"] is None
    with pytest.raises(UserError, match="blend the chunks"):
        policy.infer(observation(policy, 0) | {"previous_actions": np.zeros((3, 7)), "delay": 1})

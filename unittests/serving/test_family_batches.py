"""Each family warms up, and one that is batched gives each request the result that it gets alone."""

import numpy as np
import pytest

from unittests.models.shipped import POLICY_FAMILIES
from unittests.models.test_chunking import trained
from unittests.named_values import normal, pixels


@pytest.mark.parametrize("name", POLICY_FAMILIES)
def test_a_batch_changes_no_result(name, tmp_path):
    policy = trained(tmp_path, f"{name}_tiny")
    policy.warm_up()
    assert policy.can_batch != policy.metadata["streams"]
    if not policy.can_batch:
        return
    robot, observations = policy.metadata["robots"]["dummy"], []
    for prompt in ("open", "close the top drawer", "wait here"):
        images = {camera: pixels(prompt + camera, *size, 3) for camera, size in robot["cameras"].items()}
        observations.append(
            {"images": images, "state": normal(prompt, robot["state_dim"]), "prompt": prompt, "step": 0}
        )
    if policy.chunking:
        observations[1] |= {"previous_actions": normal("rest", 3, robot["action_dim"]), "delay": 1}
    requests = []
    for seed, observation in enumerate(observations):
        session = policy.session()
        session.reset(seed)
        requests.append(session.prepare(observation))
    alone = [policy.predict([request])[0] for request in requests]
    np.testing.assert_allclose(policy.predict(requests), alone, atol=1e-4)

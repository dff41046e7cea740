import dataclasses

import numpy as np
import pytest

from paddle_embodied import UserError, load_policy
from paddle_embodied.models.pi05 import Pi05
from unittests.models.shipped import POLICY_FAMILIES
from unittests.serving.test_server import observation


def test_steps_sets_the_number_of_denoising_steps(tiny_run):
    stored, fewer = load_policy(tiny_run), load_policy(tiny_run, steps=2)
    by_setting = load_policy(tiny_run, settings=["model.inference_steps=2"])
    actions = [policy.infer(observation())["actions"] for policy in (stored, fewer, by_setting)]
    np.testing.assert_array_equal(actions[1], actions[2])
    assert not np.allclose(actions[0], actions[1])
    assert fewer.metadata["denoising_steps"] == 2
    assert fewer.metadata["weights"] != stored.metadata["weights"]  # so that eval does not mix their episodes


@pytest.mark.parametrize("name", POLICY_FAMILIES)
def test_every_policy_family_names_its_setting(name):
    model, denoises = POLICY_FAMILIES[name], name != "act"
    assert (model.steps_setting in [field.name for field in dataclasses.fields(model.config_class)]) == denoises


def test_steps_is_refused_where_it_cannot_count(tiny_run, monkeypatch):
    with pytest.raises(UserError, match="--steps must be 1 or more"):
        load_policy(tiny_run, steps=0)
    with pytest.raises(UserError, match="only one of them"):
        load_policy(tiny_run, settings=["model.inference_steps=2"], steps=3)
    monkeypatch.setattr(Pi05, "steps_setting", "none")
    with pytest.raises(UserError, match="pi05 has no number of denoising steps"):
        load_policy(tiny_run, steps=3)

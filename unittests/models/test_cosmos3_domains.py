"""Which action layers each robot trains."""

import json

import pytest

from paddle_embodied import load_config, load_policy, train
from unittests.datasets import write_v3

COLLIDING = "model.domain_ids={a: 0}"  # the first that is free for `b`


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_v3(tmp_path_factory.mktemp("domains") / "data")


def run(dataset, folder, robots, *settings, **options):
    mixture = [{"path": str(dataset), "embodiment": name} for name in robots]
    flags = {"train_iters": 1, "per_device_batch_size": 1, "visualdl": False, "output_dir": folder} | options
    train(load_config("cosmos3_tiny", f"data.mixture={json.dumps(mixture)}", *settings, **flags))
    return folder


def domains(folder):
    family = load_policy(folder).family
    return {name: family.slot(name) for name in family.robots}


def test_robots_share_a_domain_only_on_purpose(dataset, tmp_path):
    assert domains(run(dataset, tmp_path / "apart", "ab", COLLIDING)) == {"a": 0, "b": 1}
    assert domains(run(dataset, tmp_path / "shared", "ab", COLLIDING, "model.domain_ids.b=0")) == {"a": 0, "b": 0}


def test_a_second_fine_tune_keeps_each_robots_domain(dataset, tmp_path):
    first = run(dataset, tmp_path / "first", "ab", "model.domain_ids={a: 1}")
    assert domains(first) == {"a": 1, "b": 0}
    second = run(dataset, tmp_path / "second", "cb", pretrained_checkpoint=first)
    assert domains(second) == {"c": 2, "b": 0}

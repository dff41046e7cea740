"""A user's family exports with no code for it, or is refused with the operation and the line."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
import pytest
from paddle.nn import functional

from paddle_embodied import UserError, export, load_config, load_policy, ops, register_model, train
from paddle_embodied.core.config import ModelConfig
from paddle_embodied.core.family import Family, ParallelPlan, TrainingBatch
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.nn.flow_policy import FlowPolicy
from paddle_embodied.nn.layers import Embedding, Linear
from paddle_embodied.nn.naming import upstream_names
from paddle_embodied.transforms.vectors import Normalize
from unittests.named_values import normal
from unittests.parity import assert_close


@dataclass(frozen=True)
class Config(ModelConfig):
    action_horizon: int = 4
    inference_steps: int = 5


@dataclass(frozen=True)
class Seen:
    state: Any
    tokens: Any
    ranges: Ranges
    noise: Any
    count: int


class Policy(FlowPolicy):
    plan = ParallelPlan()
    twist = staticmethod(lambda x, t, batch: x)

    def __init__(self, config):
        super().__init__(config.inference_steps, shift=2.0)
        self.words, self.stem, self.head = Embedding(512, 8, 1.0), paddle.nn.Linear(7, 8), Linear(8, 7)

    def observe(self, batch):
        words = self.words(batch.tokens).reshape([-1, 2, 4])
        return ops.attention(batch.state.reshape([-1, 2, 4]), words, words, batch.ranges).flatten(1), batch

    def velocity(self, x, t, context):
        return self.head(self.twist(self.stem(x) * (1 + t) + context[0][:, None], t, context[1]))

    def forward(self, batch):
        return {"action": self.velocity(batch.observations.noise, 0.5, self.observe(batch.observations)).sum()}


@register_model("own_flow")
class Own(Family[Config]):
    config_class = Config

    def build_policy(self):
        return Policy(self.config)

    def weight_map(self, policy):
        return WeightMap(upstream_names(policy))

    def transforms(self, robot, statistics):
        return [Normalize.fit(statistics[robot.embodiment], "mean_std")]

    def observation_batch(self, samples, draws):
        texts = [[0, *self.tokenizer.encode(sample.instruction)] for sample in samples]
        ends = np.cumsum(list(map(len, texts))).tolist()
        spans = [
            (i, i + 1, end - len(texts[i]), end) for i, end in enumerate(ends) if samples[i].instruction != "blind"
        ]
        noise = np.stack([draw.rng("flow").standard_normal((4, 7), np.float32) for draw in draws])
        state = np.concatenate([sample.state for sample in samples], dtype=np.float32)
        return Seen(state, np.concatenate(texts), Ranges(spans), noise, len(samples))

    def training_batch(self, samples, draws):
        return TrainingBatch(self.observation_batch(samples, draws), None, {"action": 1.0})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "own.yaml").write_text("model: {model_type: own_flow}")
    flags = {"dataset_format": "dummy", "train_iters": 1, "visualdl": False, "num_workers": 0}
    return train(load_config(folder / "own.yaml", output_dir=folder / "run", **flags)).folder


def actions(source, steps):
    """A query that sees no key gives zeros, wherever it is in the batch."""
    policy = load_policy(source, steps=steps)
    images = dict.fromkeys(policy.family.robots["dummy"].cameras, np.zeros((64, 64, 3), np.uint8))
    prompts = ("blind", "open the top drawer", "blind", "wait", "blind")
    seen = [{"images": images, "state": normal(str(i), 8), "prompt": prompt} for i, prompt in enumerate(prompts)]
    return np.stack(policy.predict([policy.session().prepare(item) for item in seen]))


def with_functions(x, t, batch):
    samples, steps, _ = x.shape
    first, second = paddle.split(x, [3, -1], axis=2)
    x = paddle.concat([functional.silu(second), -first.abs().clip(max=0.5)], axis=-1)
    x = paddle.where(x > 0.1, x.sin(), functional.gelu(x)) + paddle.full([samples, 1, 1], t * t)
    x = x + paddle.arange(samples * steps, dtype="float32").reshape([samples, steps, 1]) / 50
    weights = functional.softmax(paddle.matmul(x, x, transpose_y=True) / 8**0.5)
    x = functional.dropout(weights, 0.5, training=False) @ x + paddle.stack(x.unbind(1)[::-1], 1)
    x = x + x[..., ::2].tile([2]).mean(1, keepdim=True) + x[:, -1, None] * paddle.to_tensor([0.5] * 8)
    turned = ops.rotary(x.reshape([-1, 2, 4]), *[batch.state[:, :2].tile([1, steps]).reshape([-1, 2])] * 2, True)
    return ops.layer_norm(turned.reshape(x.shape)) + paddle.ones_like(x) * samples


@pytest.mark.parametrize("twist", [Policy.twist, with_functions])
def test_a_flow_policy_keeps_its_steps_however_it_uses_the_time(twist, run, tmp_path, monkeypatch):
    monkeypatch.setattr(Policy, "twist", staticmethod(twist))
    folder = export(run, tmp_path / "export", "onnx")
    for steps in (None, 7):
        assert_close(actions(folder, steps), actions(run, steps))


@pytest.mark.parametrize(
    ("twist", "message"),
    [
        (lambda x, t, batch: paddle.cumsum(x, 1), "paddle.cumsum"),
        (lambda x, t, batch: x.flip(1), "Tensor.flip"),
        (lambda x, t, batch: x + paddle.randn([8]), "paddle.randn"),
        (lambda x, t, batch: paddle.nn.GroupNorm(1, 4, weight_attr=False, bias_attr=False)(x), "this use of"),
        (lambda x, t, batch: x / float(x.abs().mean()), "reading a tensor's values on the host"),
        (lambda x, t, batch: x * np.sqrt(x.shape[0]), "a length that differs from batch to batch"),
        (lambda x, t, batch: x if x.shape[0] > 1 else -x, "a choice by a length"),
        (lambda x, t, batch: x if batch.count == 1 else -x, "the batch's `count`"),
    ],
)
def test_a_refusal_names_the_operation_and_the_line(twist, message, run, tmp_path, monkeypatch):
    monkeypatch.setattr(Policy, "twist", staticmethod(twist))
    concat = paddle.concat
    with pytest.raises(UserError, match=f"no ONNX form for {message}") as refusal:
        export(run, tmp_path / "export", "onnx")
    assert f"{__file__}:{twist.__code__.co_firstlineno}:" in str(refusal.value)
    assert paddle.concat is concat and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("twist", "message"),
    [
        (lambda x, t, batch: x.sin() if t > 0.5 else x, "whose operations depend on the time"),
        (lambda x, t, batch: x * (1 + isinstance(x, paddle.Tensor)), "scaled actions are off by"),
    ],
)
def test_a_graph_that_would_differ_from_its_policy_is_not_written(twist, message, run, tmp_path, monkeypatch):
    monkeypatch.setattr(Policy, "twist", staticmethod(twist))
    with pytest.raises(UserError, match=message):
        export(run, tmp_path / "export", "onnx")
    assert not list(tmp_path.iterdir())

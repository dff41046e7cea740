"""A user's family with Paddle's own layers, among them a batch norm. `normed.yaml` imports it."""

import math

from mlp_policy import MlpFamily, MlpPolicy
from paddle import nn

from paddle_embodied import register_model, register_trainer
from paddle_embodied.core.family import ParallelPlan
from paddle_embodied.nn.layers import Linear
from paddle_embodied.training import Trainer


class Block(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.fc1 = Linear(width, width, bias=False)
        self.norm = nn.BatchNorm1D(width, momentum=0.5)
        self.square = nn.Linear(width, width)

    def forward(self, x):
        return self.square(self.norm(self.fc1(x)).tanh())


class NormedPolicy(MlpPolicy):
    plan = ParallelPlan(recompute=("blocks.*",), lora_targets=("fc1",))

    def __init__(self, config, inputs, action_dim):
        super().__init__(config, inputs, action_dim)
        self.blocks = nn.LayerList(Block(config.width) for _ in range(6))


@register_model("normed_policy")
class NormedFamily(MlpFamily):
    def build_policy(self):
        (robot,) = self.robots.values()
        return NormedPolicy(self.config, robot.state_dim + 48 * len(robot.cameras), robot.action_dim)


@register_trainer("spoils_rank_1")
class SpoilsRank1(Trainer):
    """In the second step, one layer's output there is NaN."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.policy.blocks[3].square.register_forward_post_hook(
            lambda layer, inputs, output: output * math.nan if (self.world.rank, self.step) == (1, 1) else output
        )

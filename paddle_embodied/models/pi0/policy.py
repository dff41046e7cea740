"""π0's action expert. The rest of the network is π0.5's."""

import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones.gemma import GemmaLayer, KeyValues
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.models.pi0.config import Pi0Config
from paddle_embodied.models.pi05.policy import PiPolicy, Prefix, plan_with
from paddle_embodied.nn.layers import Linear, RMSNorm, feed_forward
from paddle_embodied.nn.positions import Angles


@ops.whole_stack
def _through_expert(layers: nn.LayerList, x: Tensor, cache: list[KeyValues], angles: Angles, ranges: Ranges) -> Tensor:
    for layer, past in zip(layers, cache, strict=True):
        x = layer(x, angles, ranges, False, past)[2]
    return x


class Pi0Policy(PiPolicy):
    plan = plan_with("state_proj", "action_in_proj", "action_out_proj", "action_time_mlp_in", "action_time_mlp_out")

    def __init__(self, config: Pi0Config, action_width: int, state_width: int) -> None:
        super().__init__(config, action_width)
        self.state_proj = Linear(state_width, config.expert_width)

    def _build_expert(self, action_width: int) -> None:
        size, width = self.config.expert, self.config.expert_width
        self.action_in_proj = Linear(action_width, width)
        self.action_time_mlp_in = Linear(2 * width, width)
        self.action_time_mlp_out = Linear(width, width)
        self.expert = nn.LayerList(GemmaLayer(size) for _ in range(size.layers))
        self.expert_norm = RMSNorm(width, plus_one=True)
        self.action_out_proj = Linear(width, action_width)

    def _run_expert(self, noisy: Tensor, time: Tensor, prefix: Prefix) -> Tensor:
        batch, horizon, width = prefix.batch, self.config.action_horizon, self.config.expert_width
        actions = self.action_in_proj(noisy.reshape([-1, noisy.shape[-1]]))
        timed = paddle.concat([actions, paddle.gather(time, batch.suffix_owners).astype(actions.dtype)], axis=1)
        actions = feed_forward(timed, [self.action_time_mlp_in], "silu", self.action_time_mlp_out)
        chunks = [self.state_proj(batch.state).reshape([-1, 1, width]), actions.reshape([-1, horizon, width])]
        x = paddle.concat(chunks, axis=1).reshape([-1, width])
        x = _through_expert(self.expert, x, prefix.cache, batch.suffix_angles, batch.suffix_ranges)
        actions = x.reshape([-1, 1 + horizon, width])[:, 1:].reshape([-1, width])
        return self.action_out_proj(self.expert_norm(actions)).reshape(noisy.shape)

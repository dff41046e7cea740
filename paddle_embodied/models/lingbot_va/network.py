"""Wan's transformer with a second way in and out, and a second time path, for actions."""

from paddle import Tensor

from paddle_embodied.backbones.wan_dit import TimePath, WanHead, WanTrunk
from paddle_embodied.backbones.wan_layout import PATCH, WanSize
from paddle_embodied.nn.layers import Linear


class Transformer(WanTrunk):
    def __init__(self, size: WanSize, action_width: int) -> None:
        super().__init__(size)
        self.patch_embedding_mlp = Linear(size.in_channels * PATCH**2, size.width)
        self.head = WanHead(size)
        self.action_embedder = Linear(action_width, size.width)
        self.action_time = TimePath(size)
        self.action_proj_out = Linear(size.width, action_width)

    def action_head(self, x: Tensor, embedding: Tensor, groups: Tensor) -> Tensor:
        return self.action_proj_out(self.head(x, embedding, groups, project=False))

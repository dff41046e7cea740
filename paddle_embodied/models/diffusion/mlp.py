"""A residual MLP over a whole chunk. For a few numbers of state it learns much faster than the U-Net."""

import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.models.diffusion.config import MlpSize
from paddle_embodied.nn.layers import MLP, LayerNorm, Linear, through


class Block(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.mlp = LayerNorm(width), MLP(width, 2 * width, "silu")

    @ops.whole_block()
    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.norm(x), residual=x)


class ChunkMlp(nn.Layer):
    def __init__(self, chunk: int, condition: int, size: MlpSize) -> None:
        super().__init__()
        self.stem = Linear(chunk + condition, size.width)
        self.blocks = nn.LayerList(Block(size.width) for _ in range(size.blocks))
        self.norm, self.head = LayerNorm(size.width), Linear(size.width, chunk)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        hidden = through(self.blocks, self.stem(paddle.concat([x.flatten(1), condition], axis=1)))
        return self.head(self.norm(hidden)).reshape(x.shape)

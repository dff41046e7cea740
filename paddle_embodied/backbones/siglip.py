"""SigLIP's vision tower."""

import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones.patch_grids import Resampling
from paddle_embodied.backbones.sizes import SiglipSize, Tiles
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.nn.layers import MLP, Embedding, LayerNorm, Linear, attend, project, through


class SelfAttention(nn.Layer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_size = width // heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, ranges: Ranges, residual: Tensor | None = None) -> Tensor:
        q, k, v = project(x, self.q_proj, self.k_proj, self.v_proj, head_size=self.head_size)
        return self.out_proj.added_to(residual, attend(q, k, v, ranges))


class EncoderLayer(nn.Layer):
    """A pre-norm transformer layer."""

    def __init__(self, width: int, heads: int, mlp: int, activation: str = "gelu_tanh", epsilon: float = 1e-6) -> None:
        super().__init__()
        self.layer_norm1 = LayerNorm(width, epsilon)
        self.self_attn = SelfAttention(width, heads)
        self.layer_norm2 = LayerNorm(width, epsilon)
        self.mlp = MLP(width, mlp, activation)

    @ops.whole_block()
    def forward(self, x: Tensor, ranges: Ranges) -> Tensor:
        x = self.self_attn(self.layer_norm1(x), ranges, residual=x)
        return self.mlp(self.layer_norm2(x), residual=x)


class ResizedPositions(Embedding):
    """A square table of learned positions that stretches to each image's grid of patches."""

    def __init__(self, side: int, width: int) -> None:
        super().__init__(side * side, width, std=width**-0.5)

    def forward(self, resampling: Resampling) -> Tensor:
        cells = (super().forward(resampling.rows).astype("float32") * resampling.weights).sum(1)
        return paddle.gather(cells, resampling.cells)


class SiglipVision(nn.Layer):
    def __init__(self, size: SiglipSize) -> None:
        super().__init__()
        kernel = (size.width, 3, size.patch, size.patch)
        self.patch_embedding = Linear(3 * size.patch**2, size.width, stored_as=kernel)
        self.position_embedding = Embedding(size.tokens, size.width, std=size.width**-0.5)
        self.layers = nn.LayerList(EncoderLayer(size.width, size.heads, size.mlp) for _ in range(size.layers))
        self.post_layernorm = LayerNorm(size.width)

    def forward(self, patches: Tensor, positions: Tensor, ranges: Ranges) -> Tensor:
        """`patches` come from `patchify`, and `positions` number them inside each image. Each image is one range."""
        x = self.patch_embedding(ops.signed_pixels(patches))
        return self.encode(x + self.position_embedding(positions), ranges)

    def encode(self, x: Tensor, ranges: Ranges) -> Tensor:
        return self.post_layernorm(through(self.layers, x, ranges))


class SmolVision(nn.Layer):
    """SmolVLM2's tower, and the layer that makes one language token of each square of patches."""

    def __init__(self, size: SiglipSize, pixel_shuffle: int, width: int) -> None:
        super().__init__()
        self.merged = size.width * pixel_shuffle**2
        self.tower = SiglipVision(size)
        self.connector = Linear(self.merged, width, bias=False)

    def forward(self, tiles: Tiles) -> list[Tensor]:
        return [self.connector(self.tower(tiles.patches, tiles.positions, tiles.ranges).reshape([-1, self.merged]))]

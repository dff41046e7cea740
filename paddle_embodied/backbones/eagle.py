"""Eagle 3's vision side: SigLIP2 at each image's own size, and the connector to the language model."""

from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones.eagle_inputs import MERGE, EagleInput
from paddle_embodied.backbones.siglip import EncoderLayer, ResizedPositions
from paddle_embodied.backbones.sizes import SiglipSize
from paddle_embodied.nn.layers import MLP, LayerNorm, Linear


class Connector(nn.Layer):
    """Makes one token of each square of patches. Their channels interleave, as after a pixel unshuffle."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.norm = LayerNorm(width * MERGE**2, epsilon=1e-5)
        self.mlp = MLP(width * MERGE**2, outputs, "gelu", outputs)

    def forward(self, x: Tensor) -> Tensor:
        squares = x.reshape([-1, MERGE**2, x.shape[1]])
        return self.mlp(self.norm(ops.permuted(squares, [0, 2, 1]).flatten(1)))


class EagleVision(nn.Layer):
    """`size.image_size` is the side that the table of positions was learnt at. Sharding units are `blocks.*`."""

    def __init__(self, size: SiglipSize, outputs: int) -> None:
        super().__init__()
        self.patch_embedding = Linear(3 * size.patch**2, size.width)
        self.position_embedding = ResizedPositions(size.image_size // size.patch, size.width)
        self.blocks = nn.LayerList(EncoderLayer(size.width, size.heads, size.mlp) for _ in range(size.layers))
        self.post_layernorm = LayerNorm(size.width)
        self.connector = Connector(size.width, outputs)

    def forward(self, images: EagleInput) -> list[Tensor]:
        """The image tokens, as the `images` of `Qwen3Model`."""
        x = self.patch_embedding(ops.signed_pixels(images.patches))
        x = x + self.position_embedding(images.positions).astype(x.dtype)
        for block in self.blocks:
            x = block(x, images.ranges)
        return [self.connector(self.post_layernorm(x))]

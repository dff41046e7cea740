"""Qwen3-VL's vision tower, under its names in transformers. Its language model is `Qwen3Model`."""

from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones.qwen3_inputs import VisionInput
from paddle_embodied.backbones.siglip import ResizedPositions
from paddle_embodied.backbones.sizes import Qwen3VisionSize
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.nn.layers import MLP, LayerNorm, Linear, attend, project
from paddle_embodied.nn.naming import Renames
from paddle_embodied.nn.positions import Angles

# The only names that differ. They apply wherever the tower is called `visual`.
VISION_RENAMES: Renames = [
    (r"(visual\.patch_embed)\.", r"\1.proj."),
    (r"(visual\.blocks\.\d+\.mlp)\.fc", r"\1.linear_fc"),
    (r"(visual\.(merger|deepstack_merger_list\.\d+))\.mlp\.fc", r"\1.linear_fc"),
]


class VisionAttention(nn.Layer):
    def __init__(self, size: Qwen3VisionSize) -> None:
        super().__init__()
        self.head_size = size.width // size.heads
        self.qkv = Linear(size.width, 3 * size.width)
        self.proj = Linear(size.width, size.width)

    def forward(self, x: Tensor, angles: Angles, ranges: Ranges, residual: Tensor | None = None) -> Tensor:
        q, k, v = project(x, self.qkv, parts=3, head_size=self.head_size)
        q, k = (ops.rotary(part, angles.cos, angles.sin) for part in (q, k))
        return self.proj.added_to(residual, attend(q, k, v, ranges))


class VisionBlock(nn.Layer):
    def __init__(self, size: Qwen3VisionSize) -> None:
        super().__init__()
        self.norm1, self.norm2 = LayerNorm(size.width), LayerNorm(size.width)
        self.attn = VisionAttention(size)
        self.mlp = MLP(size.width, size.mlp, "gelu_tanh")

    @ops.whole_block()
    def forward(self, x: Tensor, angles: Angles, ranges: Ranges) -> Tensor:
        x = self.attn(self.norm1(x), angles, ranges, residual=x)
        return self.mlp(self.norm2(x), residual=x)


class PatchMerger(nn.Layer):
    """Makes one token of each square of patches. The norm covers a patch, or the square if `norm_square`."""

    def __init__(self, size: Qwen3VisionSize, outputs: int, norm_square: bool) -> None:
        super().__init__()
        self.merged = size.width * size.merge**2
        self.normed = self.merged if norm_square else size.width
        self.norm = LayerNorm(self.normed)
        self.mlp = MLP(self.merged, self.merged, "gelu", outputs)

    @ops.whole_block()
    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.norm(x.reshape([-1, self.normed])).reshape([-1, self.merged]))


class Qwen3Vision(nn.Layer):
    """`outputs` is the language model's width. Sharding units are `blocks.*`."""

    def __init__(self, size: Qwen3VisionSize, outputs: int) -> None:
        super().__init__()
        self.deepstack = size.deepstack
        kernel = (size.width, 3, size.temporal_patch, size.patch, size.patch)
        self.patch_embed = Linear(3 * size.temporal_patch * size.patch**2, size.width, stored_as=kernel)
        self.pos_embed = ResizedPositions(size.position_side, size.width)
        self.blocks = nn.LayerList(VisionBlock(size) for _ in range(size.layers))
        self.merger = PatchMerger(size, outputs, norm_square=False)
        self.deepstack_merger_list = nn.LayerList(PatchMerger(size, outputs, norm_square=True) for _ in size.deepstack)

    def forward(self, images: VisionInput) -> list[Tensor]:
        """The image tokens, then the deep-stack features: the `images` of `Qwen3Model`."""
        x = self.patch_embed(ops.signed_pixels(images.patches))
        return self._encode(x + self.pos_embed(images.positions).astype(x.dtype), images.angles, images.ranges)

    @ops.whole_stack
    def _encode(self, x: Tensor, angles: Angles, ranges: Ranges) -> list[Tensor]:
        features: list[Tensor] = []
        for index, block in enumerate(self.blocks):
            x = block(x, angles, ranges)
            if index in self.deepstack:
                features.append(self.deepstack_merger_list[len(features)](x))
        return [self.merger(x), *features]

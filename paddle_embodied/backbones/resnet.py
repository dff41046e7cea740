"""torchvision's ResNet without its classifier: images [N, H, W, 3] to features [N, H / 32, W / 32, C]."""

import re

from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones.resnet_size import BLOCKS, Norm, ResNetSize
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.nn.convolutions import BatchNorm, Convolution, FrozenBatchNorm, GroupNorm
from paddle_embodied.nn.naming import Renames, upstream_names
from paddle_embodied.ops.grid_convolution import convolve, max_pool

_CHANNELS_IN_A_GROUP = 16
TORCHVISION: Renames = (
    (r"\bstem\.conv\.", "conv1."),
    (r"\bstem\.norm\.", "bn1."),
    (r"\.unit(\d)\.conv\.", r".conv\1."),
    (r"\.unit(\d)\.norm\.", r".bn\1."),
    (r"\.shortcut\.conv\.", ".downsample.0."),
    (r"\.shortcut\.norm\.", ".downsample.1."),
    (r"\._mean$", ".running_mean"),
    (r"\._variance$", ".running_var"),
)


def blocks_under(path: str) -> str:
    """For a `ParallelPlan`: the blocks of the ResNet at this path."""
    return f"{path}.layer?.*"


def float32_under(path: str) -> tuple[str, ...]:
    """Its norms, and its stem, among whose values the pooling would often choose another in bfloat16."""
    return f"{path}.stem", f"{blocks_under(path)}.*.norm"


def imagenet_map(policy: nn.Layer) -> WeightMap:
    """Every ResNet in the policy takes its weights from one file of timm's or torchvision's. The rest starts fresh."""
    paths = "|".join(re.escape(path) for path, layer in policy.named_sublayers() if isinstance(layer, ResNet))
    inside = rf"(?:{paths})\."
    names = upstream_names(policy, [*TORCHVISION, (f"^{inside}", "")])
    tensors = {name: upstream for name, upstream in names.items() if re.match(inside, name)}
    return WeightMap(tensors, ignored=(r"fc\..*", r".*\.num_batches_tracked"), optional=(f"(?!{inside}).*",))


class NormedConvolution(nn.Layer):
    def __init__(self, inputs: int, outputs: int, side: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.conv = Convolution(inputs, outputs, (side, side), stride, bias=False, std=(2 / outputs) ** 0.5 / side)
        self.norm: nn.Layer
        if norm == "group":
            self.norm = GroupNorm(outputs, max(1, outputs // _CHANNELS_IN_A_GROUP))
        else:
            self.norm = FrozenBatchNorm(outputs) if norm == "frozen" else BatchNorm(outputs)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(self.norm, FrozenBatchNorm):
            return convolve(x, *self.norm.folded_into(self.conv.weight), self.conv.stride, residual)
        y = self.norm(self.conv(x))
        return y if residual is None else y + residual


class Block(nn.Layer):
    def __init__(self, inputs: int, width: int, stride: int, is_bottleneck: bool, norm: Norm) -> None:
        super().__init__()
        self.outputs = 4 * width if is_bottleneck else width
        if is_bottleneck:
            self.unit1 = NormedConvolution(inputs, width, 1, 1, norm)
            self.unit2 = NormedConvolution(width, width, 3, stride, norm)
        else:
            self.unit1 = NormedConvolution(inputs, width, 3, stride, norm)
            self.unit2 = NormedConvolution(width, width, 3, 1, norm)
        self.unit3 = NormedConvolution(width, self.outputs, 1, 1, norm) if is_bottleneck else None
        changes_shape = stride > 1 or inputs != self.outputs
        self.shortcut = NormedConvolution(inputs, self.outputs, 1, stride, norm) if changes_shape else None

    @ops.whole_block(unless=lambda block: isinstance(block.unit1.norm, nn.BatchNorm2D))
    def forward(self, x: Tensor) -> Tensor:
        *first, last = filter(None, (self.unit1, self.unit2, self.unit3))
        residual = self.shortcut(x) if self.shortcut else x
        for unit in first:
            x = ops.activation(unit(x), "relu")
        return ops.activation(last(x, residual), "relu")


class ResNet(nn.Layer):
    def __init__(self, size: ResNetSize, norm: Norm) -> None:
        super().__init__()
        self.stem, inputs, stages = NormedConvolution(3, size.width, 7, 2, norm), size.width, []
        for stage, count in enumerate(BLOCKS[size.depth]):
            stages.append(blocks := nn.LayerList())
            for index in range(count):
                stride = 2 if stage and not index else 1
                blocks.append(Block(inputs, size.width << stage, stride, size.has_bottlenecks, norm))
                inputs = blocks[-1].outputs
        self.layer1, self.layer2, self.layer3, self.layer4 = stages

    def forward(self, images: Tensor) -> Tensor:
        x = ops.activation(max_pool(self.stem(images), 3, 2), "relu")  # as ReLU first, on a quarter of the cells
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return x

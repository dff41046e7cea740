"""The sizes of torchvision's ResNets. It imports no Paddle."""

from dataclasses import dataclass
from typing import Literal

from paddle_embodied.core.settings import setting

Norm = Literal["frozen", "batch", "group"]
BLOCKS = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
STRIDE = 32
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class ResNetSize:
    depth: Literal[10, 18, 34, 50, 101, 152] = setting(18, "Layers.")
    width: int = setting(64, "Channels of the first stage.", least=1)

    @property
    def has_bottlenecks(self) -> bool:
        return self.depth >= 50

    @property
    def outputs(self) -> int:
        return self.width * (32 if self.has_bottlenecks else 8)

    @property
    def name(self) -> str | None:
        """torchvision's, if it has this size."""
        return f"resnet{self.depth}" if self.width == 64 and self.depth >= 18 else None


def feature_grid(size: tuple[int, int]) -> tuple[int, int]:
    """The rows and columns of features that an image gives."""
    return -(-size[0] // STRIDE), -(-size[1] // STRIDE)

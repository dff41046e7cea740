"""An accelerator's time for a list of kernels. Both environments import it, so it needs only the standard library.

A kernel takes the longer of its arithmetic and its memory traffic, and 2 µs for each launch.
"""

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

LAUNCH_SECONDS = 2e-6
HOST_LINK = 25e9  # bytes a second
PRODUCTS = ("product", "attention", "convolution")


class Gpu(NamedTuple):
    """Rates that good kernels reach, in operations or bytes a second. They are not the data sheet's peaks."""

    bfloat16: float
    tf32: float
    float32: float
    convolution: float  # in TF32, which cuDNN uses by default. In bfloat16 it is twice as fast
    attention: float
    attention_backward: float
    memory: float
    processors: int


GPUS = {
    "h100": Gpu(650e12, 300e12, 48e12, 200e12, 300e12, 220e12, 2.7e12, 132),
    "4090": Gpu(150e12, 75e12, 48e12, 65e12, 130e12, 100e12, 0.88e12, 128),
}


class Kernel(NamedTuple):
    name: str
    kind: str
    seconds: float
    launches: int


def _kernel(gpu: Gpu, name: str, kind: str, traffic: int, arithmetic: float, launches: int) -> Kernel:
    return Kernel(name, kind, max(arithmetic, traffic / gpu.memory) + launches * LAUNCH_SECONDS, launches)


def element_wise(gpu: Gpu, name: str, traffic: int, launches: int = 1) -> Kernel:
    """Also norms, reductions and copies: whatever only memory limits."""
    return _kernel(gpu, name, "memory", traffic, 0, launches)


def transfer(name: str, size: int) -> Kernel:
    return Kernel(name, "transfer", size / HOST_LINK + 5e-6, 1)


def product(gpu: Gpu, name: str, traffic: int, flops: int, dtype: str) -> Kernel:
    return _kernel(gpu, name, "product", traffic, flops / getattr(gpu, dtype), 1)


def convolution(gpu: Gpu, name: str, traffic: int, flops: int, is_half: bool) -> Kernel:
    """cuDNN transposes its input, its weights and its result."""
    return _kernel(gpu, name, "convolution", 3 * traffic, flops / (gpu.convolution * (1 + is_half)), 4)


def attention(gpu: Gpu, traffic: int, pairs: int, heads: int, size: int, sequences: int, longest: int) -> Kernel:
    """A processor takes 64 queries of one head, so a few short sequences leave most of them idle."""
    busy = min(1, sequences * heads * math.ceil(longest / 64) / gpu.processors)
    return _kernel(gpu, "attention", "attention", traffic, 4 * pairs * heads * size / (gpu.attention * busy), 1)


def attention_backward(gpu: Gpu, traffic: int, pairs: int, heads: int, size: int) -> Kernel:
    return _kernel(gpu, "attention_grad", "attention", traffic, 10 * pairs * heads * size / gpu.attention_backward, 4)


def summary(kernels: Iterable[Kernel]) -> dict:
    by_name: dict[str, list] = collections.defaultdict(lambda: [0.0, 0])
    in_products = 0.0
    for name, kind, seconds, launches in kernels:
        by_name[name] = [by_name[name][0] + seconds, by_name[name][1] + launches]
        in_products += seconds * (kind in PRODUCTS)
    seconds, launches = map(sum, zip(*by_name.values(), strict=True))
    kernels_by_time = dict(sorted(by_name.items(), key=lambda item: -item[1][0]))
    return {"launches": launches, "device_s": seconds, "in_products": in_products / seconds, "kernels": kernels_by_time}

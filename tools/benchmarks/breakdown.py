"""Says where the time of a training step, or of an action chunk, goes at each `_bench` size.

python tools/benchmarks/breakdown.py [--chunk] [--dtype bfloat16] [FAMILY ...]
"""

import argparse
import collections
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).with_name("sides")))

from families import FAMILIES, VARIANTS, row
from ours import Ours, native

from paddle_embodied.ops.cpu.blocks.kernel_list import KernelList

# A kernel belongs to the first part that has a word of its name.
PARTS = {
    "Products": ("linear",),
    "Attention": ("attention",),
    "Convolutions": ("convolution", "depthwise", "unfold"),
    "Optimizer": ("adam", "sum_of_squares"),
    "Element-wise": ("",),
}
REST = "Python, dispatch and Paddle's own kernels"


def seconds_by_kernel(action: Callable[[], None]) -> collections.Counter:
    """A whole block's kernels are run one by one, so that each can be timed."""
    seconds, bind, run_list, lists = collections.Counter(), native.kernel, KernelList.run, []

    def timed(name: str, kernel: Callable[..., int], *arguments: int) -> int:
        started = time.perf_counter()
        result = kernel(*arguments)
        seconds[name] += time.perf_counter() - started
        return result

    def one_by_one(address: int, count: int, starts: int) -> int:
        for index, name in enumerate(lists[-1].names):
            timed(name, bind("run_kernels", 3, ()), address + index * lists[-1].calls.itemsize, 1, starts)
        return count

    def kernel(name: str, *signature: object) -> Callable[..., int]:
        return one_by_one if name == "run_kernels" else functools.partial(timed, name, bind(name, *signature))

    def run(own: KernelList, tensors: list) -> None:
        lists.append(own)
        run_list(own, tensors)

    with patch.object(native, "kernel", kernel), patch.object(KernelList, "run", run):
        action()
    return seconds


def shares(action: Callable[[], None]) -> list[str]:
    action(), action()
    parts, started = collections.Counter(), time.perf_counter()
    for name, spent in seconds_by_kernel(lambda: [action() for _ in range(3)]).items():
        parts[next(part for part, words in PARTS.items() if any(word in name for word in words))] += spent
    whole = time.perf_counter() - started
    return [f"{spent / whole:.0%}" for spent in (*(parts[part] for part in PARTS), whole - parts.total())]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    parser.add_argument("--chunk", action="store_true")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    arguments = parser.parse_args()
    print(row("Family", *PARTS, REST), "|---" * (len(PARTS) + 2) + "|", sep="\n")
    for family in arguments.families or [name for name in FAMILIES if name not in VARIANTS]:
        side = Ours({"family": family, "dtype": arguments.dtype})
        action = functools.partial(side.inference, arguments.dtype) if arguments.chunk else side.step
        print(row(f"`{family}`", *shares(action)), flush=True)

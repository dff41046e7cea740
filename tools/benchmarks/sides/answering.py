"""A side's end of the talk with `families.py`. It runs in both environments."""

import functools
import json
import os
import resource
import sys
import time
from collections.abc import Callable

RATE_SIDE = 1536  # of the square matrices whose product gives the matrix rate


def seconds_of(action: Callable[[], object]) -> float:
    clock = time.process_time if os.environ.get("BENCHMARK_CPU_TIME") else time.perf_counter
    started = clock()
    action()
    return clock() - started


def answer(make_side: Callable[[dict], object]) -> None:
    """The side has `describe()`, `product()` and a method for each timed request."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print
    side = make_side(json.loads(sys.argv[1]))
    for request, *words in map(str.split, sys.stdin):
        if request == "describe":
            reply = side.describe()
        elif request == "flops":
            reply = {"flops": side.flops(*words)}
        elif request == "peak":
            reply = {"mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
        elif request == "rate":
            product = side.product()
            reply = {"flops": 2 * RATE_SIDE**3 / min(seconds_of(product) for _ in range(8))}
        else:
            reply = {"seconds": seconds_of(functools.partial(getattr(side, request), *words))}
        print(json.dumps(reply), file=answers)

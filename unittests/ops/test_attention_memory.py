"""Attention's peak memory, as the operating system sees it, so that the kernels' own scratch space counts too."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TOKENS = (1000, 3000, 10_000)
HEAD_SIZE = 32
# Linux's counter is only good to about half a megabyte, so the smallest peak must be ten megabytes or so.
HEADS = {"cpp": 8, "plain": 1}


def resident_kb(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def peak_kb(tokens, heads):
    """Above the start, forward and backward, for two frames of which the second also sees the first."""
    import paddle

    from paddle_embodied import ops
    from paddle_embodied.core.ranges import Ranges

    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    before, frame = resident_kb("VmRSS"), tokens // 2
    q, k, v = (paddle.rand([tokens, heads, HEAD_SIZE]) for _ in range(3))
    q.stop_gradient = k.stop_gradient = v.stop_gradient = False
    output = ops.attention(q, k, v, Ranges((end - frame, end, 0, end) for end in range(frame, tokens + 1, frame)))
    output.sum().backward()
    return resident_kb("VmHWM") - before


def measure(form):
    """In a process whose allocator hands freed memory straight back."""
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}
    command = [sys.executable, "-m", "unittests.ops.test_attention_memory", form]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, timeout=200, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's peak memory counter")
def test_memory_grows_linearly_from_1000_to_10000_tokens(form):
    peaks = measure(form)
    print(f"{form}: peak kB at {TOKENS} tokens: {peaks}")
    per_token = [peak / tokens for peak, tokens in zip(peaks, TOKENS, strict=True)]
    assert min(per_token) > 3 * HEADS[form] * HEAD_SIZE * 4 / 1024  # the counter sees at least the inputs
    assert max(per_token[1:]) < 1.3 * per_token[0]  # it would be 10 times if the scores were kept


if __name__ == "__main__":
    from paddle_embodied import ops

    name = sys.argv[1]
    with ops.plain_forms(name == "plain"):
        peak_kb(TOKENS[0], HEADS[name])  # loads the libraries
        print([peak_kb(tokens, HEADS[name]) for tokens in TOKENS])

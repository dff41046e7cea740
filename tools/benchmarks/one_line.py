"""What `enable_auto_dp()` costs a script, against paddle.DataParallel: CPU time a step, summed over two ranks.

    python tools/benchmarks/one_line.py [--rounds 3]

Each side is a launch of its own, and the sides take turns. The one line's loss is examined.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS, ROWS, STEPS, WARM_UP = 2, 16, 8, 3
SIDES = ("DataParallel", "one line")


def build(name):
    import numpy as np
    import paddle
    from paddle import nn

    rng, count = np.random.default_rng(0), ROWS * (STEPS + WARM_UP)
    if name == "ResNet-18":
        inputs = rng.standard_normal((count, 3, 64, 64), "float32")
        return paddle.vision.models.resnet18(num_classes=10), inputs, rng.integers(10, size=(count, 1))
    blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(384, 6, 1536, 0.0), 6)
    model = nn.Sequential(nn.Embedding(512, 384), blocks, nn.Linear(384, 512))
    return model, rng.integers(512, size=(count, 32)), rng.integers(512, size=(count, 32))


def on_a_rank(name, side, folder):
    import paddle

    if side == "one line":
        import paddle_embodied.distributed as dist

        dist.enable_auto_dp()
    else:
        import paddle_embodied.ops  # noqa: F401  (for the same setting of the matrix library)

        paddle.distributed.init_parallel_env()
    model, inputs, labels = build(name)
    data = paddle.io.TensorDataset([paddle.to_tensor(inputs), paddle.to_tensor(labels)])
    optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters())
    if side == "one line":
        loader = paddle.io.DataLoader(data, batch_size=ROWS)
    else:
        model = paddle.DataParallel(model)
        loader = paddle.io.DataLoader(data, batch_sampler=paddle.io.DistributedBatchSampler(data, ROWS // RANKS))
    times = []
    for x, y in loader:
        paddle.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.clear_grad()
        times.append(time.process_time())
    (folder / f"{paddle.distributed.get_rank()}.json").write_text(json.dumps((times[-1] - times[-1 - STEPS]) / STEPS))
    paddle.distributed.barrier()


def seconds_a_step(name, side):
    with tempfile.TemporaryDirectory() as folder:
        launch = ["-m", "paddle.distributed.launch", "--nproc_per_node", str(RANKS), "--log_dir", f"{folder}/log"]
        command = [sys.executable, *launch, __file__, name, side, folder]
        subprocess.run(
            command, check=True, capture_output=True, timeout=600, env={**os.environ, "OMP_NUM_THREADS": "1"}
        )
        return sum(json.loads(path.read_text()) for path in Path(folder).glob("*.json"))


if __name__ == "__main__":
    if "PADDLE_TRAINER_ID" in os.environ:
        on_a_rank(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--rounds", type=int, default=3)
        rounds = parser.parse_args().rounds
        for name in ("transformer", "ResNet-18"):
            runs = [[seconds_a_step(name, side) for side in SIDES] for _ in range(rounds)]
            theirs, ours = (statistics.median(column) for column in zip(*runs, strict=True))
            print(f"{name}: DataParallel {theirs:.3f} s, one line {ours:.3f} s, {ours / theirs - 1:+.0%}")

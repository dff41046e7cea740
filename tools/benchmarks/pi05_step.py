"""Times a `pi05_bench` training step and an inference against LeRobot's, taking turns on the same threads.

    python tools/benchmarks/pi05_step.py [--threads 1 2] [--compiled]

A step is forward, backward, clipping and AdamW, on a batch of 2 that fills two of three camera slots.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[1]


def ours():
    from paddle_embodied.cli.console import import_paddle

    import_paddle()
    import paddle

    from paddle_embodied import load_config
    from paddle_embodied.api.assembly import Run
    from paddle_embodied.core.sample import Draw
    from paddle_embodied.data.loader import BatchMaker
    from paddle_embodied.ops.arrays import to_tensors
    from paddle_embodied.ops.machine import tune_allocator

    tune_allocator()
    run = Run(load_config("pi05_bench", dataset_format="dummy", train_iters=1000), Path(tempfile.gettempdir()))
    steps = run.training_steps()
    single = to_tensors(BatchMaker(run.data.train, run.data.family, run.pipeline, False)([(0, Draw(0, 0))]))
    return {
        "step": lambda: run.trainer.train_step(next(steps)),
        "inference": paddle.no_grad()(lambda: run.policy.predict(single, None)),
    }


def lerobot(slots, compiled):
    sys.path.insert(0, str(TOOLS / "references"))
    import torch
    from common import lerobot_features
    from pi05 import CAMERAS, PI05Config, build

    config = PI05Config(**lerobot_features(CAMERAS[:slots], (224, 224), 8, 7))
    policy = build(config, (384, 6, 3072, 8, 1, 48), (192, 6, 768, 8, 1, 48), (216, 9, 808, 3), 8192)
    if compiled:
        policy.model.forward = torch.compile(policy.model.forward)
    optimizer = torch.optim.AdamW(policy.parameters(), 2.5e-5, fused=True)
    batch = {name: torch.rand(2, 3, 224, 224) for name in CAMERAS[:2]} | {
        "observation.language.tokens": torch.randint(1, 8192, (2, 200)),
        "observation.language.attention_mask": torch.arange(200) < torch.tensor([[45], [56]]),
        "action": torch.randn(2, 50, 7),
    }

    def step():
        policy.train()
        policy(batch)[0].backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return {"step": step, "inference": lambda: policy.predict_action_chunk({k: v[:1] for k, v in batch.items()})}


SIDES = {
    "ours": ours,
    "LeRobot": lambda: lerobot(3, False),
    "LeRobot, no empty camera slot": lambda: lerobot(2, False),
    "LeRobot, compiled": lambda: lerobot(3, True),
}


def serve(side):
    """Runs what each line of input names, and answers with its seconds and the peak memory so far."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    actions = SIDES[side]()
    for line in sys.stdin:
        started = time.perf_counter()
        actions[line.strip()]()
        seconds = time.perf_counter() - started
        print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]), file=answers)


def compare(sides, threads, rounds, reference_python):
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1, "env": environment}
    workers = {
        side: subprocess.Popen(
            [sys.executable if side == "ours" else reference_python, __file__, "--serve", side], **pipes
        )
        for side in sides
    }
    results = {(side, action): [] for side in sides for action in ("step", "inference")}
    for action in ("step", "inference"):
        for _ in range(rounds + 1):
            for side, worker in workers.items():
                print(action, file=worker.stdin)
                results[side, action].append(json.loads(worker.stdout.readline()))
    for worker in workers.values():
        worker.communicate()
    medians = {key: statistics.median(seconds for seconds, _ in rows[1:]) for key, rows in results.items()}
    for side in sides:
        step, inference = medians[side, "step"], medians[side, "inference"]
        print(
            f"{threads} thread(s)  {side:<30} step {step:6.2f} s ({step / medians['ours', 'step']:.2f}x)  "
            f"inference {inference:5.2f} s  peak {results[side, 'step'][-1][1]:5.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3, help="timed, after one to warm up")
    parser.add_argument("--compiled", action="store_true", help="also torch.compile, which takes minutes to start")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments.serve)
    else:
        python = subprocess.check_output(["bash", TOOLS / "references" / "setup_env.sh"], text=True).strip()
        for count in arguments.threads:
            compare(list(SIDES)[: 4 if arguments.compiled else 3], count, arguments.rounds, python)

"""Times each family's `_bench` size against its baseline, and prints the tables of docs/performance.md.

    python tools/benchmarks/families.py [FAMILY ...] [--threads 1 2] [--rounds 7] [--no-compiled] [--dtype bfloat16]

Each side is a process, and the sides take turns. It needs an idle machine. The first run builds the reference
environment, and `torch.compile` takes minutes for each family and thread count.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[1]
IN_LEROBOT = ("pi05", "smolvla", "groot_n1_7", "lingbot_va", "fastwam", "xvla", "cosmos3", "act", "diffusion")
KEYPOINTS = ["data.cameras=[]", "data.dummy.state_dim=18", "model.environment_dims=16", "model.crop=null"]
VARIANTS = {
    "pi05_three_cameras": {"family": "pi05", "settings": ["data.dummy.cameras=3"]},
    "diffusion_keypoints": {"family": "diffusion", "settings": [*KEYPOINTS, "training.per_device_batch_size=64"]},
}
FAMILIES = (*IN_LEROBOT, *VARIANTS, "dreamzero", "groot_n1_6")
# What our commands set for themselves. Here the baseline gets it too.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_ARENA_MAX": "1"}
STEP_COLUMNS = ["Step", "Baseline: eager, compiled", "Ratio", "Share of matrix rate", "Ratio at the full rate"]
STEP_COLUMNS += ["With cached features", "Peak MB: ours, baseline"]
CHUNK_COLUMNS = ["Chunk", "Baseline", "Ratio", "Share of matrix rate", "Ratio at the full rate"]


class Side(contextlib.AbstractContextManager):
    """A process of `sides/`. It is told a job, and then answers one request at a time."""

    def __init__(self, python: str, script: str, threads: int, job: dict) -> None:
        command = [python, str(Path(__file__).with_name("sides") / script), json.dumps(job)]
        environment = os.environ | ALLOCATOR | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.process = subprocess.Popen(command, env=environment, **pipes)

    def ask(self, request: str) -> dict:
        time.sleep(0.25)  # until the threads of the side before have stopped spinning
        print(request, file=self.process.stdin)
        answer = self.process.stdout.readline()
        if not answer:
            sys.exit(f"{self.process.args[1]} failed on '{request}'. Its error is above.")
        return json.loads(answer)

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()


def in_turns(requests: dict[str, tuple[Side, str]], rounds: int) -> dict[str, float]:
    """The median seconds of each, after one round to warm up."""
    seconds = [{name: side.ask(what)["seconds"] for name, (side, what) in requests.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(row[name] for row in seconds[1:]) for name in requests}


def baselines(job: dict, threads: int, compiled: bool) -> dict[str, Side]:
    if job["family"] not in IN_LEROBOT:
        return {"eager": Side(sys.executable, "ours.py", threads, job | {"plain": True})}
    python = subprocess.check_output(["bash", TOOLS / "references" / "setup_env.sh"], text=True).strip()
    modes = ("eager", "compiled") if compiled else ("eager",)
    return {mode: Side(python, "theirs.py", threads, job | {"compiled": mode == "compiled"}) for mode in modes}


def against(ours: float, baseline: float, flops: float, rate: float) -> list[str]:
    """The ratio, our share of the matrix rate, and the ratio that the full rate would give."""
    share = f"{flops / rate / ours:.0%}: {flops / 1e9:.0f} GFLOP at {rate / 1e9:.0f}/s"
    return [f"{baseline / ours:.2f}", share, f"{baseline / (flops / rate):.2f}"]


def compare(family: str, threads: int, rounds: int, compiled: bool, dtype: str) -> tuple[list[str], list[str]]:
    """The cells for a training step, and those for an action chunk."""
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(
            Side(sys.executable, "ours.py", threads, VARIANTS.get(family, {"family": family}) | {"dtype": dtype})
        )
        job = ours.ask("describe")
        others = {mode: stack.enter_context(side) for mode, side in baselines(job, threads, compiled).items()}
        for side in others.values():
            trained = side.ask("describe")["trained"]
            if abs(trained / job["trained"] - 1) > 0.02:
                sys.exit(f"{family}: we train {job['trained']:,} parameters, and the baseline {trained:,}.")
        requests = {name: (side, "step") for name, side in ({"ours": ours} | others).items()}
        steps = in_turns(requests | ({"cached": (ours, "cached step")} if job["has_encoders"] else {}), rounds)
        memory = [ours.ask("peak")["mb"], min(side.ask("peak")["mb"] for side in others.values())]
        step_flops = ours.ask("step flops")["flops"]  # after the peak, since it runs each operation by itself
        # A busy host only lowers a reading, and a low one would flatter our share.
        rate = max(side.ask("matrix rate")["flops"] for _ in range(4) for side in (ours, others["eager"]))
        inference = in_turns({"ours": (ours, "inference"), "eager": (others["eager"], "inference")}, min(rounds, 3))
        chunk_flops = ours.ask("inference flops")["flops"]
    step = [f"{steps['ours']:.2f} s", ", ".join(f"{steps[mode]:.2f}" for mode in others) + " s"]
    step += against(steps["ours"], min(steps[mode] for mode in others), step_flops, rate)
    step += [f"{steps['cached']:.2f} s" if "cached" in steps else "", f"{memory[0]:,.0f}, {memory[1]:,.0f}"]
    chunk = [f"{seconds:.2f} s" for seconds in inference.values()]
    return step, chunk + against(inference["ours"], inference["eager"], chunk_flops, rate)


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def heading(columns: list[str]) -> str:
    return f"{row('Family', 'Threads', *columns)}\n{'|---' * (2 + len(columns))}|"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"Of {', '.join(FAMILIES)}. Unset: all.")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7, help="Timed steps, after one to warm up.")
    parser.add_argument("--compiled", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="Of a training step.")
    parser.add_argument(
        "--cpu-time", action="store_true", help="Time by the CPU's clock, on one thread. For a busy machine."
    )
    arguments = parser.parse_args()
    if arguments.cpu_time:
        os.environ["BENCHMARK_CPU_TIME"], arguments.threads = "1", [1]
    if strangers := set(arguments.families) - set(FAMILIES):
        parser.error(f"there is no family {', '.join(strangers)}")
    print(heading(STEP_COLUMNS))
    chunks = []
    for family, threads in itertools.product(arguments.families or FAMILIES, arguments.threads):
        step, chunk = compare(family, threads, arguments.rounds, arguments.compiled, arguments.dtype)
        print(row(f"`{family}`", threads, *step), flush=True)
        chunks.append(row(f"`{family}`", threads, *chunk))
    if arguments.dtype == "float32":
        print("", heading(CHUNK_COLUMNS), *chunks, sep="\n")


if __name__ == "__main__":
    main()

"""Times each family's `_bench` size against its baseline, and prints the table of docs/performance.md.

    python tools/benchmarks/families.py [FAMILY ...] [--threads 1 2] [--rounds 7] [--no-compiled]

Each side is a process, and the sides take turns. It needs an idle machine. The first run builds the reference
environment, and `torch.compile` takes minutes for each family and thread count.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[1]
IN_LEROBOT = ("pi05", "groot_n1_7", "lingbot_va", "fastwam", "xvla", "cosmos3")
FAMILIES = (*IN_LEROBOT, "dreamzero", "groot_n1_6")
COLUMNS = {
    "family": "Family",
    "threads": "Threads",
    "step": "Step",
    "baseline": "Baseline: eager, compiled",
    "ratio": "Ratio",
    "share": "Share of matrix rate",
    "ceiling": "Ratio at the full rate",
    "cached": "With cached features",
    "inference": "Inference: ours, baseline",
    "memory": "Peak MB: ours, baseline",
}


class Side(contextlib.AbstractContextManager):
    """A process of `sides/`. It is told a job, and then answers one request at a time."""

    def __init__(self, python: str, script: str, threads: int, job: dict) -> None:
        command = [python, str(Path(__file__).with_name("sides") / script), json.dumps(job)]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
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


def compare(family: str, threads: int, rounds: int, compiled: bool) -> dict[str, object]:
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(Side(sys.executable, "ours.py", threads, {"family": family}))
        job = ours.ask("describe")
        others = {mode: stack.enter_context(side) for mode, side in baselines(job, threads, compiled).items()}
        for side in others.values():
            trained = side.ask("describe")["trained"]
            if abs(trained / job["trained"] - 1) > 0.02:
                sys.exit(f"{family}: we train {job['trained']:,} parameters, and the baseline {trained:,}.")
        requests = {name: (side, "step") for name, side in ({"ours": ours} | others).items()}
        steps = in_turns(requests | ({"cached": (ours, "cached step")} if job["has_encoders"] else {}), rounds)
        memory = [ours.ask("peak")["mb"], min(side.ask("peak")["mb"] for side in others.values())]
        # A busy host only lowers a reading, and a low one would flatter our share.
        rate = max(side.ask("matrix rate")["flops"] for _ in range(4) for side in (ours, others["eager"]))
        inference = in_turns({"ours": (ours, "inference"), "eager": (others["eager"], "inference")}, min(rounds, 2))
    best, at_full_rate = min(steps[mode] for mode in others), job["flops"] / rate
    return {
        "family": f"`{family}`",
        "threads": threads,
        "step": f"{steps['ours']:.2f} s",
        "baseline": ", ".join(f"{steps[mode]:.2f}" for mode in others) + " s",
        "ratio": f"{best / steps['ours']:.2f}",
        "share": f"{at_full_rate / steps['ours']:.0%}: {job['flops'] / 1e9:.0f} GFLOP at {rate / 1e9:.0f}/s",
        "ceiling": f"{best / at_full_rate:.2f}",
        "cached": f"{steps['cached']:.2f} s" if "cached" in steps else "",
        "inference": f"{inference['ours']:.2f}, {inference['eager']:.2f} s",
        "memory": f"{memory[0]:,.0f}, {memory[1]:,.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"Of {', '.join(FAMILIES)}. Unset: all.")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7, help="Timed steps, after one to warm up.")
    parser.add_argument("--compiled", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    if strangers := set(arguments.families) - set(FAMILIES):
        parser.error(f"there is no family {', '.join(strangers)}")
    print(f"| {' | '.join(COLUMNS.values())} |\n{'|---' * len(COLUMNS)}|")
    for family in arguments.families or FAMILIES:
        for threads in arguments.threads:
            row = compare(family, threads, arguments.rounds, arguments.compiled)
            print(f"| {' | '.join(str(row[key]) for key in COLUMNS)} |", flush=True)


if __name__ == "__main__":
    main()

"""Times each family's `_bench` size against its baseline, and prints the tables of docs/performance.md.

    python tools/benchmarks/families.py [FAMILY ...] [--threads 1 2] [--rounds 7] [--no-compiled] [--dtype bfloat16]

Each side has a process for each type and mode, and they take turns. It needs an idle machine. The first run builds the
reference environment, and `torch.compile` takes minutes for each family, type and thread count.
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
from collections.abc import Callable, Sequence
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
AGAINST = ["Baseline", "Ratio", "In float32, our default", "Share of matrix rate", "Ratio at the full rate"]
STEP_COLUMNS = ["Step", *AGAINST, "With cached features", "Peak MB: ours, baseline", "Every mode"]
CHUNK_COLUMNS = ["Chunk", *AGAINST, "Every mode"]
TYPES = ("float32", "bfloat16")


class Side(contextlib.AbstractContextManager):
    """A process of `sides/`. It is told a job, and then answers one request at a time."""

    def __init__(self, python: str, script: str, threads: int, job: dict) -> None:
        command = [python, str(Path(__file__).with_name("sides") / script), json.dumps(job)]
        environment = os.environ | ALLOCATOR | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.process = subprocess.Popen(command, env=environment, **pipes)

    def ask(self, request: str) -> dict:
        time.sleep(0.1)  # until the threads of the side before have stopped spinning
        print(request, file=self.process.stdin)
        answer = self.process.stdout.readline()
        if not answer:
            sys.exit(f"{self.process.args[1]} failed on '{request}'. Its error is above.")
        return json.loads(answer)

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()


def step_seconds(side: Side, request: str) -> float:
    return side.ask(request)["seconds"]


def chunk_seconds(side: Side, request: str) -> float:
    """A short call is slower just after another process ran, and only some modes follow one. So it is made again."""
    seconds = step_seconds(side, request)
    return step_seconds(side, request) if seconds < 0.5 else seconds


def in_turns(
    requests: dict[str, tuple[Side, str]], rounds: int, timed: Callable[[Side, str], float] = step_seconds
) -> dict[str, float]:
    """The median seconds of each, after two rounds in which the heaps still grow."""
    seconds = [{name: timed(*request) for name, request in requests.items()} for _ in range(rounds + 2)]
    return {name: statistics.median(row[name] for row in seconds[2:]) for name in requests}


def baselines(job: dict, threads: int, types: Sequence[str], compiled: bool) -> dict[str, Side]:
    if job["family"] not in IN_LEROBOT:
        return {"float32": Side(sys.executable, "ours.py", threads, job | {"dtype": "float32", "plain": True})}
    python = subprocess.check_output(["bash", TOOLS / "references" / "setup_env.sh"], text=True).strip()
    modes = {dtype: {"dtype": dtype, "compiled": False} for dtype in types}
    modes |= {f"{dtype} compiled": {"dtype": dtype, "compiled": True} for dtype in types if compiled}
    return {name: Side(python, "theirs.py", threads, job | mode) for name, mode in modes.items()}


def against(seconds: dict[str, float], flops: float, rates: dict[str, float]) -> tuple[list[str], str, str]:
    """The cells for each side's fastest mode, and those two modes."""
    ours, theirs = (
        min((name for name in seconds if name.startswith(side)), key=seconds.get) for side in ("our ", "their ")
    )
    own, baseline, default = seconds[ours], seconds[theirs], seconds.get("our float32")
    rate = (
        max(rates.values())
        if ours == "our int8"
        else max(rates.get(f"{side} {ours[4:]}", 0) for side in ("our", "their"))
    )
    cells = [
        f"{own:.3f} s",
        f"{baseline:.3f} s",
        f"{baseline / own:.2f}",
        f"{baseline / default:.2f}" if default else "",
    ]
    cells += [
        f"{flops / rate / own:.0%}: {flops / 1e9:.0f} GFLOP at {rate / 1e9:.0f}/s",
        f"{baseline / (flops / rate):.2f}",
    ]
    return cells, ours, theirs


def listed(values: dict[str, float], form: str) -> str:
    return ", ".join(f"{name} {value:{form}}" for name, value in values.items())


def compare(family: str, threads: int, options: argparse.Namespace) -> tuple[list[str], list[str], dict[str, float]]:
    """The cells for a training step, those for an action chunk, and each side's matrix rates."""
    with contextlib.ExitStack() as stack:

        def our_side(dtype: str) -> Side:
            variant = VARIANTS.get(family, {"family": family})
            return stack.enter_context(Side(sys.executable, "ours.py", threads, variant | {"dtype": dtype}))

        types = [options.dtype] if options.dtype else TYPES
        first = our_side(types[0])
        job = first.ask("describe")
        sides = {f"our {types[0]}": first} | {
            f"our {dtype}": our_side(dtype) for dtype in types[1:] if job["has_bfloat16"]
        }
        for name, side in baselines(job, threads, types if has_bfloat16() else types[:1], options.compiled).items():
            sides[f"their {name}"] = stack.enter_context(side)
        for name, side in sides.items():
            trained = side.ask("describe")["trained"]
            if abs(trained / job["trained"] - 1) > 0.02:
                sys.exit(f"{family}: we train {job['trained']:,} parameters, and {name} {trained:,}.")
        requests = {name: (side, "step") for name, side in sides.items()}
        ours = [name for name in sides if name.startswith("our ")]
        requests |= {f"cached, {name}": (sides[name], "cached_step") for name in ours if job["has_encoders"]}
        steps = in_turns(requests, options.rounds)
        peaks = {name: side.ask("peak")["mb"] for name, side in sides.items()}
        step_flops = first.ask("flops step")["flops"]  # after the peak, since it runs each operation by itself
        eager = {name: side for name, side in sides.items() if not name.endswith("compiled")}
        rates = {name: side.ask("rate")["flops"] for name, side in eager.items()}
        served = [name[4:] for name in ours] + ["int8"] * (not options.dtype)
        requests = {f"our {dtype}": (first, f"inference {dtype}") for dtype in served}
        requests |= {name: (side, "inference") for name, side in eager.items() if name not in ours}
        requests |= {"ONNX": (first, "onnx")} if options.onnx and not job["has_encoders"] else {}
        chunks = in_turns(requests, min(options.rounds, 3), chunk_seconds)
        # A busy host only lowers a reading, and a low one would flatter our share.
        rates = {name: max(rates[name], side.ask("rate")["flops"]) for name, side in eager.items()}
        chunk_flops = first.ask("flops inference")["flops"]
    step, fastest, theirs = against(steps, step_flops, rates)
    cached = steps.get(f"cached, {fastest}")
    step += [f"{cached:.3f} s" if cached else "", f"{peaks[fastest]:,.0f}, {peaks[theirs]:,.0f}", listed(steps, ".3f")]
    return step, [*against(chunks, chunk_flops, rates)[0], listed(chunks, ".3f")], rates


def has_bfloat16() -> bool:
    """Without the instructions, PyTorch takes minutes for a step in that type."""
    return any(flag in Path("/proc/cpuinfo").read_text() for flag in ("avx512_bf16", "amx_bf16"))


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def heading(columns: list[str]) -> str:
    return f"{row('Family', 'Threads', *columns)}\n{'|---' * (2 + len(columns))}|"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"Of {', '.join(FAMILIES)}. Unset: all.")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7, help="Timed steps, after two to warm up.")
    parser.add_argument("--compiled", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--dtype", choices=TYPES, help="Unset: each side's fastest.")
    parser.add_argument("--onnx", action="store_true", help="Also time a chunk of an ONNX export.")
    parser.add_argument(
        "--cpu-time", action="store_true", help="Time by the CPU's clock, on one thread. For a busy machine."
    )
    arguments = parser.parse_args()
    if arguments.cpu_time:
        os.environ["BENCHMARK_CPU_TIME"], arguments.threads = "1", [1]
    if strangers := set(arguments.families) - set(FAMILIES):
        parser.error(f"there is no family {', '.join(strangers)}")
    print(heading(STEP_COLUMNS))
    chunks, rates = [], []
    for family, threads in itertools.product(arguments.families or FAMILIES, arguments.threads):
        step, chunk, seen = compare(family, threads, arguments)
        print(row(f"`{family}`", threads, *step), flush=True)
        chunks.append(row(f"`{family}`", threads, *chunk))
        rates.append(row(f"`{family}`", threads, listed({name: rate / 1e9 for name, rate in seen.items()}, ".0f")))
    print("", heading(CHUNK_COLUMNS), *chunks, "", heading(["GFLOP/s of a large product"]), *rates, sep="\n")


if __name__ == "__main__":
    main()

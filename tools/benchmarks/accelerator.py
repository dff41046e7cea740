"""Traces a published size on the simulated device, and models its time on a GPU. See docs/performance.md.

    python tools/benchmarks/accelerator.py NAME train|serve [section.key=value ...] [--lerobot] [--json]

NAME is a shipped config. Launches, peak memory and the host's time are counted, and the device's time is modelled.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[1]
SIDES = TOOLS / "benchmarks" / "sides"
sys.path[:0] = [str(TOOLS.parent), str(SIDES)]

from cost_model import GPUS  # noqa: E402

from paddle_embodied import load_config  # noqa: E402
from unittests import simulated_device  # noqa: E402

FRAMES = "data.dummy.image_size=[224,224]"
SETTINGS = {("pi05", "train"): ["data.dummy.cameras=3", "training.sharding_stage=3"]}
# LeRobot's X-VLA runs without dropout here, and the simulated device has no fused attention with dropout.
XVLA = ["model.action_mode=auto", "model.head.dropout=0", "model.language.dropout=0", "model.vision.drop_path=0"]
SETTINGS |= {("xvla", mode): XVLA for mode in ("train", "serve")}
LONG_EPISODES = "data.dummy.episode_frames=[1100,1100]"  # so that a video model gets whole clips
TIMEOUT = 1800


def ours(job: dict, ranks: int) -> dict:
    device = simulated_device.environment(SIM_TRACE=1, SIM_MEMORY_MB=10**6, SIM_RESHARD=0, SIM_DEVICES=max(2, ranks))
    variables = os.environ | device | {"PYTHONPATH": str(TOOLS.parent), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        launcher = ["-m", "paddle_embodied.cli.launcher", "sim", str(ranks), "--log_dir", folder] * (ranks > 1)
        command = [sys.executable, *launcher, SIDES / "ours_traced.py", json.dumps(job), folder]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=TIMEOUT)
        if done.returncode:
            sys.exit(done.stdout[-4000:] if ranks > 1 else done.stderr[-4000:])
        return json.loads(Path(folder, "result.json").read_text())


def lerobots(job: dict) -> dict:
    python = subprocess.check_output(["bash", TOOLS / "references" / "setup_env.sh"], text=True).strip()
    output = subprocess.check_output([python, SIDES / "theirs_traced.py", json.dumps(job)], text=True, timeout=TIMEOUT)
    return json.loads(output.splitlines()[-1])


def trace(
    name: str, mode: str, settings: list[str], gpu: str | None = None, ranks: int | None = None, lerobot: bool = False
) -> dict:
    settings = [FRAMES, *SETTINGS.get((name, mode), ()), *settings]
    config = load_config(name, *settings)
    encoders = [key for key in vars(config.model) if key.endswith("_weights")]
    settings = [LONG_EPISODES] * bool(encoders) + settings + [f"model.{key}=null" for key in encoders]
    ranks = ranks or (2 if mode == "train" and config.training.sharding_stage > 1 else 1)
    job = {"name": name, "mode": mode, "settings": settings, "gpu": gpu or {"train": "h100", "serve": "4090"}[mode]}
    result = ours(job | {"dry_run": True}, ranks) | {"gpu": job["gpu"], "ranks": ranks}
    shapes = result.pop("job")
    return result | {"lerobot": lerobots(job | shapes | {"ranks": ranks})} if lerobot else result


def describe(side: str, result: dict, kernels: int) -> str:
    line = f"{side}: {result['launches']:,} launches, {1e3 * result['device_s']:.0f} ms on the device"
    line += f" ({result['in_products']:.0%} in products, attention and convolutions)"
    if "host_s" in result:
        line += f", {1e3 * result['host_s']:.0f} ms on the host, {result['peak_gb']:.1f} GB at the peak"
    if "dry_run_gb" in result:
        line += f" (the dry run says {result['dry_run_gb']:.1f})"
    costliest = list(result["kernels"].items())[:kernels]
    return line + "".join(f"\n  {1e3 * time:8.1f} ms {count:6} x {name}" for name, (time, count) in costliest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("mode", choices=("train", "serve"))
    parser.add_argument("settings", nargs="*", metavar="section.key=value")
    parser.add_argument("--gpu", choices=GPUS, help="Unset: an H100 for training, and an RTX 4090 for serving.")
    parser.add_argument("--ranks", type=int, help="Unset: 2 at stage 2 or 3, and otherwise 1.")
    parser.add_argument("--lerobot", action="store_true", help="Also LeRobot's, on PyTorch's meta tensors.")
    parser.add_argument("--kernels", type=int, default=0, help="List so many of the costliest kernels.")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_intermixed_args()
    result = trace(given.name, given.mode, given.settings, given.gpu, given.ranks, given.lerobot)
    if given.json:
        print(json.dumps(result))
        return
    title = f"{given.name}, batch {result['batch']} on {result['ranks']} x {result['gpu']}"
    print(describe(title, result, given.kernels))
    if given.lerobot:
        print(describe("LeRobot", result["lerobot"], given.kernels))


if __name__ == "__main__":
    main()

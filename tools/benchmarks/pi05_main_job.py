"""Runs the README's π0.5 job from end to end on one process, and reports each stage's time and peak memory. Linux only.

    python tools/benchmarks/pi05_main_job.py DATASET [more arguments of `train`]

It builds stand-ins for `lerobot/pi05_base` and PaliGemma's tokenizer in a private hub cache: their layouts and sizes,
with random values. Then it trains adapters for two steps, serves one chunk, exports for LeRobot, and compares the
export with the tensors that LeRobot's PI05Policy asks for. With --onnx it exports to ONNX, and serves that. Nothing is
downloaded.
"""

import argparse
import contextlib
import functools
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors
from real_size import GIB, RESERVE_GIB, available_gib

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from paddle_embodied.checkpoint.exporting import save_tensors  # noqa: E402
from paddle_embodied.core.weights import LazyTensor  # noqa: E402
from paddle_embodied.serving.client import PolicyClient  # noqa: E402
from unittests.named_values import named_rng, pixels  # noqa: E402
from unittests.paligemma_tokenizer import write_tokenizer  # noqa: E402

STORED = ROOT / "unittests" / "published" / "pi05"  # written by LeRobot, through tools/references/pi05_folder.py
BASE, TOKENIZER = "lerobot/pi05_base", "google/paligemma-3b-pt-224"
NEEDED_GIB, NEEDED_DISK_GIB = 18, 35
VLM = "model.paligemma_with_expert.paligemma"
EMBEDDING = f"{VLM}.model.language_model.embed_tokens.weight"
FROZEN = f"{VLM}.model.multi_modal_projector.linear.weight"
ADAPTED = f"{VLM}.model.language_model.layers.0.self_attn.v_proj.weight"


def shapes_in(path: Path) -> dict[str, list[int]]:
    with safetensors.safe_open(path, "numpy") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def wanted_shapes(small: bool) -> dict[str, list[int]]:
    if small:
        return shapes_in(STORED / "lerobot" / "model.safetensors")
    return json.loads((STORED / "lerobot_shapes.json").read_text())


def random_values(name: str, shape: list[int]) -> np.ndarray:
    """Scaled so that activations keep their size. bfloat16 holds them exactly, so frozen ones can be compared."""
    values = named_rng(name).standard_normal(shape, np.float32)
    values *= math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.02
    if "vision_tower" in name and "norm" in name and name.endswith(".weight"):
        values += 1
    values.view(np.uint32)[...] &= 0xFFFF0000
    return values


def cached_repository(cache: Path, name: str) -> Path:
    """The folder in which the hub's library keeps that repository's newest files."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    return repository / "snapshots" / commit


def build(cache: Path, small: bool) -> None:
    """As on the hub, the tensors have openpi's names, and the embedding is stored only as `lm_head`."""
    shapes = wanted_shapes(small)
    write_tokenizer(cached_repository(cache, TOKENIZER), rows=shapes.pop(EMBEDDING)[0])
    folder = shutil.copytree(STORED / "lerobot_base", cached_repository(cache, BASE))
    if small:
        config = json.loads((folder / "config.json").read_text())
        config["image_resolution"] = json.loads((STORED / "lerobot" / "config.json").read_text())["image_resolution"]
        (folder / "config.json").write_text(json.dumps(config))
    tensors = {}
    for name, shape in shapes.items():
        old_name = name.removeprefix("model.").replace(".vision_tower.", ".vision_tower.vision_model.")
        tensors[old_name] = LazyTensor(tuple(shape), functools.partial(random_values, name, shape))
    save_tensors(folder / "model.safetensors", tensors)


@contextlib.contextmanager
def stage(name: str, command: list[object], cache: Path) -> Iterator[tuple[subprocess.Popen, dict]]:
    """Runs a command to its end. Then it prints one line of figures, with those that the block has added."""
    started, figures, ended = time.perf_counter(), {}, threading.Event()
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cache)}
    output = subprocess.PIPE if name == "serve" else sys.stderr
    process = subprocess.Popen(
        [sys.executable, *map(str, command)], env=environment, stdout=output, text=True, start_new_session=True
    )

    def guard_memory() -> None:  # or the kernel would pick a process to kill, and perhaps another
        while not ended.wait(0.05):
            if available_gib() < RESERVE_GIB:
                print(f"Stopping {name}: less than {RESERVE_GIB} GiB of memory is left.", file=sys.stderr)
                os.killpg(process.pid, signal.SIGKILL)
                return

    threading.Thread(target=guard_memory, daemon=True).start()
    try:
        yield process, figures
        _, status, usage = os.wait4(process.pid, 0)
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        raise
    finally:
        ended.set()
    process.returncode = os.waitstatus_to_exitcode(status)
    check(process.returncode == 0, f"The stage `{name}` failed.")
    measured = {
        "wall_s": round(time.perf_counter() - started, 1),
        "cpu_s": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_gib": round(usage.ru_maxrss * 1024 / GIB, 2),  # of the largest process
    }
    print(json.dumps({"stage": name, **measured, **figures}), flush=True)


def run_stage(name: str, command: list[object], cache: Path) -> None:
    with stage(name, command, cache):
        pass


def check(condition: object, message: str) -> None:
    if not condition:
        sys.exit(message)


def train(run: Path, cache: Path, dataset: str, more: list[str]) -> None:
    readme = f"--nproc 1 --model-name pi05 --pretrained-checkpoint {BASE} --sharding-stage 3".split()
    shorter = "--use-lora --per-device-batch-size 1 --train-iters 2 --lr-warmup-iters 0 --num-workers 0".split()  # noqa: SIM905
    places = ["--dataset-path", dataset, "--output-dir", run]
    run_stage("train", ["-m", "paddle_embodied", "train", *readme, *shorter, *places, *more], cache)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    check(len(rows) == 2 and not rows[-1]["skipped_steps"], "Training did not make two updates.")
    steps = {key: [round(row[key], 4) for row in rows] for key in ("loss", "grad_norm")}
    print(json.dumps({**steps, "step_wall_s": [round(1 / row["samples_per_s"], 1) for row in rows]}), flush=True)


def serve(run: Path, cache: Path) -> None:
    with stage("serve", ["-m", "paddle_embodied", "serve", run, "--port", 0], cache) as (server, figures):
        url = next((line.split()[-1] for line in server.stdout if line.startswith("Serving ")), None)
        check(url, "The server did not start.")
        with PolicyClient(url) as policy:
            (robot,) = policy.metadata["robots"].values()
            frames = {camera: pixels(camera, *size, 3) for camera, size in robot["cameras"].items()}
            observation = {"images": frames, "state": np.zeros(robot["state_dim"]), "prompt": "pick up the cup"}
            started = time.perf_counter()
            actions = policy.infer(observation)["actions"]
        figures |= {"chunk": list(actions.shape), "chunk_wall_s": round(time.perf_counter() - started, 1)}
        check(actions.shape == (50, robot["action_dim"]) and np.isfinite(actions).all(), "The chunk is not sound.")
        os.kill(server.pid, signal.SIGTERM)


def check_export(folder: Path, small: bool) -> None:
    files = sorted(path.name for path in folder.glob("model*"))
    check(files == ["model.safetensors"], f"LeRobot reads one file, and the export has {files}.")
    path = folder / files[0]
    found, wanted = shapes_in(path), wanted_shapes(small)
    differing = sorted(name for name in found | wanted if found.get(name) != wanted.get(name))
    check(not differing, f"{len(differing)} tensors are not as LeRobot asks, such as {differing[:3]}.")
    with safetensors.safe_open(path, "numpy") as file:
        frozen, adapted = (
            np.abs(file.get_tensor(name) - random_values(name, wanted[name])).max() for name in (FROZEN, ADAPTED)
        )
    check(frozen == 0, "A frozen tensor is not the base model's.")
    check(0 < adapted < 0.01, f"An adapted tensor should differ a little from the base model's, and does by {adapted}.")
    print(json.dumps({"tensors_as_lerobot_asks": len(found), "file_gib": round(path.stat().st_size / GIB, 2)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--small", action="store_true", help="a tiny model, to try the script itself")
    parser.add_argument("--onnx", action="store_true", help="export to ONNX in place of LeRobot's layout")
    parser.add_argument("--scratch", default=tempfile.gettempdir(), help="where its files lie while it runs")
    parser.add_argument("--build-into", type=Path, help=argparse.SUPPRESS)  # the first stage, in a process of its own
    arguments, more = parser.parse_known_args()
    if arguments.build_into:
        build(arguments.build_into, arguments.small)
        return
    if not arguments.small:
        check(available_gib() >= NEEDED_GIB, f"This needs {NEEDED_GIB} GiB of available memory.")
        free = shutil.disk_usage(arguments.scratch).free / GIB
        check(free >= NEEDED_DISK_GIB, f"This needs {NEEDED_DISK_GIB} GiB of disk in --scratch.")
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        cache, run, export = (Path(scratch) / name for name in ("hub", "run", "export"))
        run_stage("build", [__file__, *sys.argv[1:], "--build-into", cache], cache)
        train(run, cache, arguments.dataset, more)
        shutil.rmtree(cache)  # the run must stand alone, and the export needs the space
        layout = "onnx" if arguments.onnx else "lerobot"
        run_stage("export", ["-m", "paddle_embodied", "export", run, "--layout", layout, "--out", export], cache)
        serve(export if arguments.onnx else run, cache)
        if not arguments.onnx:
            check_export(export, arguments.small)


if __name__ == "__main__":
    main()

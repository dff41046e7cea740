"""Measures auto-DP's memory, its scaling and its checkpoints under kills.

python tools/benchmarks/sharding.py memory    # about 10 minutes; `memory default` for one allocator
python tools/benchmarks/sharding.py scaling   # about 5 minutes, on an idle machine with two cores and 16 GB
python tools/benchmarks/sharding.py scaling 5 3   # five rounds, and only stage 3
python tools/benchmarks/sharding.py kills     # about 8 minutes
python tools/benchmarks/sharding.py many_ranks 16  # about 2 minutes on two cores, and 6 GB
"""

import itertools
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing import connection
from pathlib import Path

from paddle_embodied.cli.supervisor import launcher

TRAIN = [sys.executable, "-m", "paddle_embodied", "train", "--dataset-format", "dummy", "--no-visualdl"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
# Over 200 million trained parameters in 16 large layers, with few tokens so that activations do not hide the state.
LARGE = ["model.language={layers: 17, width: 512, heads: 4, head_size: 16, mlp: 8192}", "model.vision.image_size=14"]
UNIT_MB = 4 * (3 * 512 * 8192 + 512 * 160) / 2**20
WARM_UP = 3  # steps, after which the ranks follow a schedule
ALLOCATORS = {"default": {}, "returning": {"MALLOC_MMAP_THRESHOLD_": "1048576"}}
BYTES = [lambda n: 16, lambda n: 8 + 8 / n, lambda n: 4 + 12 / n, lambda n: 16 / n]


def megabytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def memory_of_one_rank(folder, stage):
    """Trains and saves, or resumes from that and trains on. The idle level is the memory after a tiny run."""
    from paddle_embodied import load_config, train
    from paddle_embodied.checkpoint.reading import Checkpoint, list_checkpoints
    from paddle_embodied.distributed.comm.world import world

    flags = {"dataset_format": "dummy", "per_device_batch_size": 1, "sharding_stage": stage, "visualdl": False}
    train(load_config("pi05_tiny", output_dir=f"{folder}/idle-{stage}-{world().size}", train_iters=1, **flags))
    idle, run = megabytes("VmRSS"), Path(folder) / "run"
    saved = list_checkpoints(run)
    steps = (Checkpoint(saved[-1]).step if saved else 0) + 2
    train(load_config("pi05_tiny", *LARGE, output_dir=run, train_iters=steps, resume=bool(saved), keep_last=1, **flags))
    peaks = world().all_gather_object("the peak", megabytes("VmHWM") - idle)
    if world().rank == 0:
        parameters = sum(map(math.prod, Checkpoint(list_checkpoints(run)[-1]).shapes.values()))
        (Path(folder) / "peak.json").write_text(json.dumps([max(peaks), parameters]))


def memory(*allocators):
    print("Peak MB above idle on the busiest rank, loading and saving included. The limit is 1.25 x table + two units.")
    for label in allocators or ALLOCATORS:
        with tempfile.TemporaryDirectory() as folder:
            for ranks, stage in ((ranks, stage) for ranks in (2, 4) for stage in range(4)):
                command = [*launcher(ranks, Path(folder, "log")), __file__, "memory_of_one_rank", folder, str(stage)]
                subprocess.run(command, env=os.environ | ALLOCATORS[label], check=True, timeout=1800, **QUIET)
                peak, parameters = json.loads((Path(folder) / "peak.json").read_text())
                table = parameters * BYTES[stage](ranks) / 2**20
                figures = f"peak {peak:5.0f}  table {table:5.0f}  limit {1.25 * table + 2 * UNIT_MB:5.0f}"
                print(
                    f"allocator {label:<10} {parameters / 1e6:.0f}M  {ranks} ranks  stage {stage}  {figures}",
                    flush=True,
                )


def steps_on_request(address, stage):
    """One rank or independent process. It takes a step whenever `scaling` says so, and answers with its seconds."""
    from paddle_embodied import load_config
    from paddle_embodied.api.assembly import assemble
    from paddle_embodied.ops.cpu.machine import tune_allocator

    tune_allocator()
    config = load_config("pi05_bench", dataset_format="dummy", train_iters=1000, sharding_stage=stage)
    run = assemble(config, Path(address).parent)
    steps = run.training_steps()
    with connection.Client(address) as line:
        while line.recv():
            started = time.perf_counter()
            run.trainer.train_step(next(steps))
            line.send(time.perf_counter() - started)


def scaling(rounds="12", stages="0123"):
    """All layouts stay alive and take turns, so that a slow minute of the machine slows each of them alike."""
    options = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, **QUIET}
    with tempfile.TemporaryDirectory() as folder, connection.Listener(f"{folder}/turns") as listener:
        script, pairs, processes = [__file__, "steps_on_request", listener.address], {}, []
        two_ranks = launcher(2, Path(folder, "log"))
        for stage in (None, *stages):
            commands = [[*two_ranks, *script, stage]] if stage else [[sys.executable, *script, "0"]] * 2
            processes += [subprocess.Popen(command, **options) for command in commands]
            pairs[stage] = listener.accept(), listener.accept()

        def rate(stage):
            for line in pairs[stage]:
                line.send(True)
            seconds = [line.recv() for line in pairs[stage]]
            return 2 / max(seconds) if stage else sum(1 / each for each in seconds)

        rates = [{stage: rate(stage) for stage in pairs} for _ in range(int(rounds) + WARM_UP)][WARM_UP:]
        for line in itertools.chain(*pairs.values()):
            line.send(False)
        for process in processes:
            process.wait(60)
    for stage in stages:
        low, middle, high = statistics.quantiles(row[stage] / row[None] for row in rates)
        print(f"stage {stage}: {middle:.0%} of two independent processes (quartiles {low:.0%} and {high:.0%})")


def many_ranks(count="16"):
    """Many real ranks at stage 3 against one process, on a batch that does not divide."""
    from paddle_embodied.checkpoint.reading import Checkpoint, list_checkpoints

    command = [*TRAIN, "--model-name", "pi05_tiny", "--train-iters", "6", "--global-batch-size", str(int(count) + 3)]
    command += ["--sharding-stage", "3", "--num-workers", "0", "--lr-warmup-iters", "0", "--optimizer", "SGD"]
    with tempfile.TemporaryDirectory() as name:
        losses, checkpoints = [], []
        for size in ("1", count):
            run = Path(name) / size
            subprocess.run([*command, "--nproc", size, "--output-dir", run], check=True, timeout=1800, **QUIET)
            losses.append([json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()])
            checkpoints.append(Checkpoint(list_checkpoints(run)[-1]))
        alone, many = checkpoints
        weights = max(abs(alone.read(name) - many.read(name)).max() for name in alone.shapes)
    loss = max(abs(first - second) for first, second in zip(*losses, strict=True))
    print(f"{count} ranks against one process, over 6 steps: losses differ by {loss:.1e}, weights by {weights:.1e}")


def kills(count="30"):
    """A save follows every step and takes about half of the time, so many kills land in one."""
    from paddle_embodied.checkpoint.reading import Checkpoint, damaged_files, list_checkpoints

    rng, during_saves = random.Random(0), 0
    command = [*TRAIN, "--model-name", "pi05_tiny", "--nproc", "2", "--sharding-stage", "3", "--save-interval", "1"]
    command += ["--keep-last", "2", "--lr-decay-iters", "100"]
    with tempfile.TemporaryDirectory() as name:
        run, whole, newest = Path(name) / "killed", Path(name) / "whole", 0
        for attempt in range(int(count)):
            flags = ["--output-dir", run, "--train-iters", "100000", *["--resume"] * bool(attempt)]
            process = subprocess.Popen([*command, *flags, *["--async-save"] * (attempt % 2)], **QUIET)
            while not (run / "checkpoints").exists() or all(int(p.name[5:]) <= newest for p in list_checkpoints(run)):
                assert process.poll() is None, "the run did not resume"
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 0.4))
            seen = int(list_checkpoints(run)[-1].name[5:])
            process.kill()
            process.wait()
            time.sleep(0.5)
            during_saves += (run / "checkpoints" / ".partial").exists()
            assert not any(map(damaged_files, list_checkpoints(run)))
            newest = Checkpoint(list_checkpoints(run)[-1]).step
            assert newest >= seen
        for flags in (["--output-dir", run, "--resume"], ["--output-dir", whole]):
            subprocess.run([*command, *flags, "--train-iters", str(newest + 2)], check=True, timeout=1800, **QUIET)
        found, wanted = (Checkpoint(list_checkpoints(folder)[-1]) for folder in (run, whole))
        assert all(found.read(name).tobytes() == wanted.read(name).tobytes() for name in wanted.shapes)
    print(f"{count} kills, {during_saves} inside a save: no checkpoint lost, and the weights equal an unbroken run's.")


if __name__ == "__main__":
    measures = {
        measure.__name__: measure
        for measure in (memory, memory_of_one_rank, scaling, steps_on_request, many_ranks, kills)
    }
    if sys.argv[1:2] and sys.argv[1] in measures:
        measures[sys.argv[1]](*sys.argv[2:])
    else:
        sys.exit(__doc__)

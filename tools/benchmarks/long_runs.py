"""Checks that training stays sound for a long time. It needs Linux.

    python tools/benchmarks/long_runs.py memory [STEPS [RANKS [MODEL]]]   memory growth a step, at stages 0 and 3
    python tools/benchmarks/long_runs.py kills [COUNT]                    kills at random moments lose nothing
    python tools/benchmarks/long_runs.py open_files [DATASETS]            a large mixture under `ulimit -n 256`

Paddle is imported once, and the ranks are forked from this process, so a start costs a fraction of a second.
"""

import collections
import contextlib
import json
import logging
import multiprocessing
import os
import random
import resource
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
os.environ.update(OMP_NUM_THREADS="1", GLOG_minloglevel="2")

import numpy as np
import psutil

import paddle_embodied.api.assembly  # noqa: F401  (with Paddle, so that no rank has to)
from paddle_embodied import load_config, register_trainer, train
from paddle_embodied.checkpoint.reading import Checkpoint, damaged_files, list_checkpoints
from paddle_embodied.core.processes import die_with_parent
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.training import Trainer
from unittests.data.recordings import record, write
from unittests.training.runs import metrics

SMALL_MODEL = Path(__file__).resolve().parents[2] / "examples/extension/mlp_policy.yaml"
TIME_LIMIT = 3600  # seconds for any one run
SMALL_DATA = ("data.dummy.image_size=[16,16]", "data.dummy.cameras=1")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_ranks(count, config, log):
    """With the variables that Paddle's launcher sets."""
    endpoints = [f"127.0.0.1:{free_port()}" for _ in range(count)]

    def run_rank(rank):
        die_with_parent()
        with log.open("a") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        if count > 1:
            os.environ["PADDLE_TRAINER_ID"], os.environ["PADDLE_TRAINERS_NUM"] = str(rank), str(count)
            os.environ["PADDLE_CURRENT_ENDPOINT"], os.environ["PADDLE_MASTER"] = endpoints[rank], endpoints[0]
            os.environ["PADDLE_TRAINER_ENDPOINTS"] = ",".join(endpoints)
            os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
        train(config)
        if count > 1:
            world().barrier("the end of the run")  # a forked process skips the exit handler that does this

    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(rank,)) for rank in range(count)]
    for process in ranks:
        process.start()
    return ranks


def run_to_the_end(count, config, log):
    ranks = start_ranks(count, config, log)
    for process in ranks:
        process.join(TIME_LIMIT)
        process.kill()
    assert all(process.exitcode == 0 for process in ranks), log.read_text()[-3000:]


def private_bytes(process):
    """Anonymous memory, in RAM or swapped out. Unlike the unique set size, it ignores pages shared since a fork."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "VmSwap")))


@register_trainer("measuring")
class Measuring(Trainer):
    def train_step(self, batches):
        if self.step % 50 == 0:
            own = psutil.Process()
            with open(f"{self.config.output_dir}/memory-{self.world.rank}", "a") as file:
                print(self.step, private_bytes(own), sum(map(private_bytes, own.children())), file=file)
        return super().train_step(batches)


def memory(folder, steps="5000", ranks="2", model=SMALL_MODEL):
    """The slope of a line through the memory at every 50th step, after the first fifth."""
    data = write(record("v2", [30] * 40), folder / "data")  # more videos than may be open at once
    count = int(ranks)
    for stage in (0, 3):
        run = folder / f"stage-{stage}-on-{count}"
        flags = {"dataset_format": "auto", "dataset_path": data, "output_dir": run, "train_iters": int(steps)}
        flags |= {"sharding_stage": stage, "trainer_type": "measuring", "save_interval": 500, "keep_last": 1}
        flags |= {"global_batch_size": 2, "num_workers": 1, "dataloader_multiprocessing_context": "fork"}
        run_to_the_end(count, load_config(model, "data.frame_cache_gb=0.00005", **flags), folder / "log")
        tables = [np.loadtxt(run / f"memory-{rank}") for rank in range(count)]
        slopes = [np.polyfit(rows[:, 0], rows[:, 1:], 1)[0] for rows in (table[len(table) // 5 :] for table in tables)]
        rank, worker = np.max(slopes, axis=0)
        print(
            f"stage {stage} on {count} rank(s): {rank:.0f} bytes a step in a rank, {worker:.0f} in a worker", flush=True
        )


def kill_once(run, config, count, rng, log):
    """Starts the run, and kills some or all of its ranks. Returns the newest step that was saved before."""

    def newest():
        return max((int(path.name.removeprefix("step_")) for path in list_checkpoints(run)), default=0)

    before, ranks = newest(), start_ranks(count, config, log)
    deadline = time.monotonic() + TIME_LIMIT
    if rng.random() < 0.85 or not before:  # the other kills fall while the run starts and loads its checkpoint
        while newest() <= before:
            assert all(process.is_alive() for process in ranks), log.read_text()[-3000:]
            assert time.monotonic() < deadline
            time.sleep(0.02)
    time.sleep(rng.uniform(0, 0.3))
    saved = newest()
    for process in rng.sample(ranks, rng.randint(1, count)):
        os.kill(process.pid, signal.SIGKILL)
    for process in ranks:
        process.join(0.3)  # the others may notice and end by themselves, before the launcher would kill them
        process.kill()
        process.join()
    return saved


def kills(folder, count="300"):
    """A save follows every step, so many kills land in one. Each layout is one run, killed again and again."""
    rng, tally = random.Random(0), collections.Counter()
    layouts = [(1, 0), (2, 0), (2, 1), (2, 2), (2, 3), (3, 3)]
    for ranks, stage in layouts:
        run, whole, log = folder / f"killed-{ranks}-{stage}", folder / f"whole-{ranks}-{stage}", folder / "log"
        flags = {"sharding_stage": stage, "global_batch_size": 3, "lr_decay_iters": 1000, "ema_decay": 0.9}
        flags |= {"trainer_type": "default", "visualdl": False, "keep_last": 2}

        def config(flags=flags, **more):
            return load_config(SMALL_MODEL, *SMALL_DATA, **flags, **more)

        for attempt in range(int(count) // len(layouts)):
            saving = {"save_interval": 1, "async_save": bool(attempt % 2), "resume": attempt > 0}
            saved = kill_once(run, config(output_dir=run, train_iters=10**6, **saving), ranks, rng, log)
            tally.update(kills=1, in_saves=(run / "checkpoints/.partial").exists())
            assert not any(map(damaged_files, list_checkpoints(run)))
            assert Checkpoint(list_checkpoints(run)[-1]).step >= saved
        steps = Checkpoint(list_checkpoints(run)[-1]).step + 2
        run_to_the_end(ranks, config(output_dir=run, train_iters=steps, resume=True), log)
        run_to_the_end(ranks, config(output_dir=whole, train_iters=steps), log)
        for averaged in (False, True):
            found, wanted = (Checkpoint(list_checkpoints(path)[-1], averaged) for path in (run, whole))
            assert all(found.read(name).tobytes() == wanted.read(name).tobytes() for name in wanted.shapes)
        curves = [[(row["step"], row["loss"]) for row in metrics(path)] for path in (run, whole)]
        assert curves[0] == curves[1]
        print(
            f"{ranks} rank(s) at stage {stage}: after {steps} steps, weights and losses equal an unbroken run's",
            flush=True,
        )
    print(f"{tally['kills']} kills, {tally['in_saves']} of them inside a save: no checkpoint lost")


def open_files(folder, count="200"):
    sources = [write(record(format, [4] * 6), folder / format) for format in ("v2", "v3", "aloha")]
    entries = [
        {"path": str(shutil.copytree(sources[number % 3], folder / f"set-{number}")), "embodiment": "arm"}
        for number in range(int(count))
    ]
    for entry in entries[2::3]:
        entry["rename_cameras"] = {"front": "observation.images.front"}
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    for workers in (0, 2):
        flags = {"dataset_format": "auto", "output_dir": folder / f"run-{workers}", "train_iters": 150}
        flags |= {"global_batch_size": 32, "num_workers": workers, "dataloader_multiprocessing_context": "fork"}
        config = load_config(SMALL_MODEL, f"data.mixture={json.dumps(entries)}", "data.frame_cache_gb=0", **flags)
        run_to_the_end(1, config, folder / "log")
        print(f"{count} datasets, {workers} workers: 150 steps of 32 samples with at most 256 open files", flush=True)


if __name__ == "__main__":
    checks = {check.__name__: check for check in (memory, kills, open_files)}
    if not sys.argv[1:] or sys.argv[1] not in checks:
        sys.exit(__doc__)
    logging.basicConfig()
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        checks[sys.argv[1]](Path(name), *sys.argv[2:])
    used = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    print(f"{sum(usage.ru_utime + usage.ru_stime for usage in used):.0f} CPU-seconds")

"""Real processes: late, dead, signalled and killed."""

import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from paddle_embodied import load_config, train
from paddle_embodied.checkpoint.reading import Checkpoint, list_checkpoints
from unittests.launching import finish, start
from unittests.training.runs import curves, metrics, saved_steps


def command(folder, *more, steps=3):
    base = ["train", "--nproc", 2, "--model-name", "pi05_tiny", "--dataset-format", "dummy", "--sharding-stage", 3]
    return [
        sys.executable,
        "-m",
        "paddle_embodied",
        *base,
        "--output-dir",
        folder,
        "--train-iters",
        steps,
        "--no-visualdl",
        *more,
    ]


def faulty(folder, fault, *more):
    trainer = ["--import", Path(__file__).with_name("faulty_trainers.py"), "--trainer-type", "faulty"]
    return finish(start(command(folder, *trainer, *more), FAULT=fault, SOME_TOKEN="secret-4711"))


def wait_for_step(process, folder, step):
    """Returns the processes that the run consists of."""
    deadline, path = time.monotonic() + 600, folder / "metrics.jsonl"
    while not path.exists() or path.read_text().count("\n") < step:
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return psutil.Process(process.pid).children(recursive=True)


def assert_all_end(processes):
    alive = psutil.wait_procs(processes, timeout=5)[1]
    assert [process.cmdline() for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_rank_later_than_gloos_limit_is_awaited(tmp_path):
    status, output = faulty(tmp_path, "35")
    assert status == 0, output
    assert metrics(tmp_path)[1]["communication_s"] > 30


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("mistake", "a mistake on rank 1"),
        ("600", "Rank 1 did not arrive within 15 s"),
        ("raise", "ZeroDivisionError: only on rank 1"),
        ("kill", "ank 1 "),
    ],
)
def test_a_failing_rank_ends_the_job_and_is_named_once(tmp_path, fault, message):
    status, output = faulty(
        tmp_path, fault, *{"600": ["--rank-timeout", 15], "mistake": ["--max-restarts", 1]}.get(fault, [])
    )
    assert status == 1
    assert output.count(message) == 1, output
    assert saved_steps(tmp_path) == ([1] if fault in ("mistake", "raise") else []), output
    if fault == "raise":
        flags = {"dataset_format": "dummy", "train_iters": 3, "global_batch_size": 8}
        train(load_config("pi05_tiny", output_dir=tmp_path / "whole", **flags))
        train(load_config(output_dir=tmp_path, resume=True, trainer_type="default"))
        np.testing.assert_allclose(curves(tmp_path), curves(tmp_path / "whole"), rtol=1e-4)
    assert not any(b"secret-4711" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_stopped_and_killed_a_run_still_ends_bit_for_bit_the_same(tmp_path):
    whole, broken = (command(tmp_path / name, "--save-interval", 7, steps=40) for name in ("whole", "broken"))
    assert finish(start(whole))[0] == 0

    status, output = faulty(
        tmp_path / "restarted",
        "kill once",
        "--max-restarts",
        1,
        "--save-interval",
        1,
        "--train-iters",
        3,
        "--lr-decay-iters",
        40,
        "--lr-warmup-iters=5",
    )
    assert status == 0 and "restart 1 of 1" in output and "Resuming from" in output, output
    assert curves(tmp_path / "restarted") == curves(tmp_path / "whole")[:3]

    process = start([*broken, "--num-workers", 1])
    children = wait_for_step(process, tmp_path / "broken", 2)
    process.send_signal(signal.SIGTERM)
    assert finish(process)[0] == 128 + signal.SIGTERM
    assert_all_end(children)
    stopped_at = Checkpoint(list_checkpoints(tmp_path / "broken")[-1]).step
    assert stopped_at == len(metrics(tmp_path / "broken")) < 40

    process = start([*broken, "--resume", "--num-workers", 1, "--async-save"])
    children = wait_for_step(process, tmp_path / "broken", stopped_at + 9)
    launcher = next(child for child in children if "--log_dir" in child.cmdline()).cmdline()
    private_folder = Path(launcher[launcher.index("--log_dir") + 1])  # it holds a copy of the environment
    assert private_folder.is_dir()
    process.kill()
    finish(process)
    assert_all_end(children)
    assert not private_folder.exists()

    assert finish(start([*broken, "--resume"]))[0] == 0
    assert curves(tmp_path / "broken") == curves(tmp_path / "whole")
    found, wanted = (Checkpoint(tmp_path / name / "checkpoints/step_40") for name in ("broken", "whole"))
    assert all(found.read(name).tobytes() == wanted.read(name).tobytes() for name in wanted.shapes)

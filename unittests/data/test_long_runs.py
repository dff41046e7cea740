"""What befalls a long run: a hung worker, a full disk, a flipped bit, and a second run in its folder."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import threading
import time
from types import SimpleNamespace

import paddle
import pytest

from paddle_embodied import UserError, load_config, register_trainer, train
from paddle_embodied.checkpoint.reading import Checkpoint, damaged_files, list_checkpoints
from paddle_embodied.data import loader
from paddle_embodied.data.windows import Windows
from paddle_embodied.training import Trainer
from paddle_embodied.training.run_folder import claimed
from unittests.training.runs import metrics

FLAGS = {"dataset_format": "dummy", "per_device_batch_size": 1, "num_workers": 0}


def wait_until_no_child_is_left():
    deadline = time.monotonic() + 30
    while multiprocessing.active_children():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_run_whose_worker_hangs_and_saves_it(tmp_path, monkeypatch, number):
    trainer_pid, load = os.getpid(), Windows.load

    def hang_at_the_third_step(self, index, draw, **options):
        if draw.step == 2:
            while not (tmp_path / "metrics.jsonl").exists() or (tmp_path / "metrics.jsonl").read_text().count("\n") < 2:
                time.sleep(0.05)
            time.sleep(0.5)
            os.kill(trainer_pid, number)
            time.sleep(3600)
        return load(self, index, draw, **options)

    monkeypatch.setattr(Windows, "load", hang_at_the_third_step)
    monkeypatch.setattr(loader, "STOP_GRACE", 0.1)
    flags = FLAGS | {"num_workers": 1, "dataloader_multiprocessing_context": "fork", "visualdl": False}
    with pytest.raises(UserError, match=r"has not answered for \d+ s. It was asked for dummy-\w+ episode \d+ frame"):
        train(load_config("pi05_tiny", output_dir=tmp_path, train_iters=9, **flags))
    assert Checkpoint(list_checkpoints(tmp_path)[-1]).step == 2
    wait_until_no_child_is_left()


def freeze_while_sending(order):
    if not order:
        return None
    time.sleep(0.2)  # so that the first step's answer has gone
    threading.Timer(0.002, os.kill, (os.getpid(), signal.SIGSTOP)).start()
    return bytes(100_000_000)


def test_a_frozen_worker_is_given_up_on_after_the_time_out():
    threads = threading.active_count()
    with pytest.raises(UserError, match="It was asked for sample 7"):
        list(loader.load_steps(freeze_while_sending, [[[]], [[(7, None)]]], 1, "fork", loader.LoadTimeout(timeout=0.5)))
    wait_until_no_child_is_left()
    for thread in threading.enumerate()[threads:]:
        thread.join(30)
        assert not thread.is_alive()


def test_a_full_disk_names_the_metrics_file_and_the_run_resumes(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    @register_trainer("fills_the_disk")
    class FillsTheDisk(Trainer):
        def train_step(self, batches):
            if self.step == 2:
                resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "metrics.jsonl").stat().st_size + 50, limits[1]))
            return super().train_step(batches)

    flags = FLAGS | {"output_dir": tmp_path, "train_iters": 4, "save_interval": 2}
    try:
        with pytest.raises(UserError, match=r"Could not write .*metrics\.jsonl: .*--resume"):
            train(load_config("pi05_tiny", trainer_type="fills_the_disk", **flags))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    train(load_config("pi05_tiny", resume=True, trainer_type="default", **flags))
    assert [row["step"] for row in metrics(tmp_path)] == [1, 2, 3, 4]


def test_any_bit_flipped_in_a_manifest_is_seen_as_damage(tiny_run, tmp_path, said):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    file = run / "checkpoints/step_4/manifest.json"
    intact = file.read_bytes()
    # Every bit of the start, which has the version and the counters, and of the end; and a spread of the rest.
    bits = [*range(8 * 90), *range(8 * 90, 8 * len(intact), 499), *range(8 * (len(intact) - 30), 8 * len(intact))]
    for bit in bits:
        flipped = bytearray(intact)
        flipped[bit // 8] ^= 1 << bit % 8
        file.write_bytes(flipped)
        assert damaged_files(file.parent) == ["manifest.json"], flipped[max(0, bit // 8 - 20) : bit // 8 + 20]
    file.write_bytes(intact.replace(b'"samples": 1', b'"samples": 3', 1))
    with pytest.raises(UserError, match=r"manifest\.json is damaged"):
        Checkpoint(file.parent)
    stored = json.loads((run / "run.json").read_text())["training"]
    train(load_config("pi05_tiny", **stored | {"output_dir": run, "resume": True, "num_workers": 0}))
    assert "Resuming from " + str(run / "checkpoints/step_2") in said.text
    assert [row["loss"] for row in metrics(run)] == [row["loss"] for row in metrics(tiny_run)]


def test_of_two_runs_started_together_the_second_is_refused(tmp_path):
    alone, is_claimed = SimpleNamespace(rank=0, size=1), threading.Event()

    def short_run():
        with claimed(tmp_path, False, alone):
            is_claimed.set()
            time.sleep(0.5)
            (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')

    first = threading.Thread(target=short_run)
    first.start()
    assert is_claimed.wait(60)
    with pytest.raises(UserError, match="holds a run"), claimed(tmp_path, False, alone):
        pass
    first.join()


def test_steps_make_no_tensor_by_the_calls_that_leak(tmp_path, monkeypatch):
    """Paddle leaks memory in each `Tensor()` and `_slice`. tools/benchmarks/long_runs.py measures the growth itself."""
    leaking, by_step = [], []

    def counted(function):
        return lambda *arguments, **options: leaking.append(function) or function(*arguments, **options)

    @register_trainer("counts_leaking_calls")
    class Counting(Trainer):
        def train_step(self, batches):
            by_step.append(len(leaking))
            return super().train_step(batches)

    for name in ("__init__", "_slice"):
        monkeypatch.setattr(paddle.Tensor, name, counted(getattr(paddle.Tensor, name)))
    paddle.zeros([2])._slice(0, 1)
    assert leaking
    flags = FLAGS | {"output_dir": tmp_path, "train_iters": 4, "sharding_stage": 3, "ema_decay": 0.9, "visualdl": False}
    train(load_config("pi05_tiny", trainer_type="counts_leaking_calls", **flags))
    assert by_step[1] == by_step[3]

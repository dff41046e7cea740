"""While a run on one machine trains, nothing of it is open to other machines or other users."""

import re
import shutil
import stat
import subprocess
import sys

import psutil
import pytest

from unittests.launching import ROOT, finish, launcher, start
from unittests.training.test_faults import assert_all_end, wait_for_step

TOKEN = "fake-token-4711"
SCRIPT = """
import sys, pathlib, paddle
{first}
dist.enable_auto_dp()
model = paddle.nn.Linear(2, 2)
optimizer = paddle.optimizer.SGD(parameters=model.parameters())
while True:
    model(paddle.ones([2, 2])).mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    with pathlib.Path("run/metrics.jsonl").open("a") as file:
        print(file=file)
"""
STARTS = {
    "a script": "import paddle_embodied.distributed as dist",
    "a script that starts the ranks first": (
        "paddle.distributed.init_parallel_env()\nimport paddle_embodied.distributed as dist"
    ),
}


def listeners(processes):
    """Their own sockets. Only `ss` shows that one is bound to an interface, as in `0.0.0.0%lo:80`."""
    found = []
    for process in processes:
        for item in process.net_connections("tcp"):
            if item.status == psutil.CONN_LISTEN:
                line = subprocess.check_output(["ss", "-ltnH", f"sport = :{item.laddr.port}"], text=True)
                found.append(line.split()[3])
    return found


def is_open_to_others(file, top):
    folders = [folder for folder in file.parents if folder.is_relative_to(top) and folder != top]
    may_enter = all(folder.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH) for folder in folders)
    return may_enter and file.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)


@pytest.mark.skipif(not shutil.which("ss"), reason="it needs `ss`, from iproute2")
@pytest.mark.parametrize("how", ["--nproc", "Paddle's launcher", *STARTS])
def test_no_listener_is_outside_loopback_and_no_token_can_be_read(tmp_path, monkeypatch, how):
    monkeypatch.chdir(tmp_path)
    for name in ("run", "temporary"):
        (tmp_path / name).mkdir()
    train = [ROOT / "tools/train.py", "-c", ROOT / "examples/extension/mlp_policy.yaml", "--output-dir", "run"]
    train += ["--train-iters", 10**6, "--no-visualdl"]
    if how in STARTS:
        (tmp_path / "script.py").write_text(SCRIPT.format(first=STARTS[how]))
        train = ["script.py"]
    command = [sys.executable, *train, "--nproc", 2] if how == "--nproc" else [*launcher(2, "log"), *train]
    process = start(command, HF_TOKEN=TOKEN, TMPDIR=str(tmp_path / "temporary"))
    try:
        children = wait_for_step(process, tmp_path / "run", 2)
        addresses = listeners([psutil.Process(process.pid), *children])
        copies = [file for file in tmp_path.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]
        readable = [file for file in copies if is_open_to_others(file, tmp_path)]
    finally:
        process.terminate()
        finish(process, 120)
    assert addresses and [item for item in addresses if not re.match(r"127\.|\[::1\]|.*%lo:", item)] == []
    assert copies and readable == []
    assert_all_end(children)

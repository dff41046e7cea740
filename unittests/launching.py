"""Runs scripts on several ranks, with a time limit, and leaves no process behind."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def start(command, **environment):
    variables = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), env=variables, start_new_session=True, **pipes)


def finish(process, timeout=900):
    """The exit status and the output."""
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        process.terminate()  # the launcher passes it on to its ranks
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(45)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        raise
    return process.returncode, output


def launcher(ranks, folder, *options):
    return [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", ranks, "--log_dir", folder, *options]


def run_cases(script, ranks, folder, *arguments, **environment):
    """Launches a script that ends with `report_cases`. Returns case -> each rank's result."""
    status, output = finish(start([*launcher(ranks, folder / "log"), script, folder, *arguments], **environment))
    logs = "\n".join(path.read_text()[-3000:] for path in sorted((folder / "log").glob("workerlog.*")))
    crashes = re.findall(r"code -?\d+ log \S+", output)  # a signal may leave nothing in a rank's own log
    assert status == 0, f"{logs or output}\n{crashes}"
    return read_cases(folder, ranks)


def read_cases(folder, ranks):
    results = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]
    return {case: [result[case] for result in results] for case in results[0]}


def report_cases(cases):
    """In a launched script: runs each of name -> function, and stores what they return."""
    results = {}
    for name, case in cases.items():
        try:
            results[name] = case()
        except Exception:
            traceback.print_exc()
            print(f"in case {name}", flush=True)
            os._exit(1)
    (Path(sys.argv[1]) / f"rank{os.environ.get('PADDLE_TRAINER_ID', 0)}.json").write_text(json.dumps(results))

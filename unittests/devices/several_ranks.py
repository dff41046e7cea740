"""Launched on several devices: `several_ranks.py FOLDER STARTS RUNS`, where RUNS is JSON: label -> [name, flags].

The flag `without_wait` plants a fault: nothing waits for the collectives of that name.
"""

import contextlib
import functools
import json
import sys
from pathlib import Path
from unittest.mock import patch

import paddle

from paddle_embodied.distributed.comm.collectives import ProcessGroup
from unittests.devices.runs import config_from, watched_run
from unittests.launching import report_cases


@contextlib.contextmanager
def never_waiting_for(collective):
    launch, unfinished = ProcessGroup._launch, []

    def launch_and_forget(group, name, *tensors):
        wait = launch(group, name, *tensors)
        if name != collective:
            return wait
        unfinished.append((wait, tensors))  # or a late result would land in memory that has other uses by then
        return lambda: None

    with patch.object(ProcessGroup, "_launch", launch_and_forget):
        yield
    paddle.device.synchronize()


def run(start, folder, without_wait=None, **flags):
    if without_wait is None:
        return watched_run(config_from(start, folder, **flags))
    with never_waiting_for(without_wait):
        return watched_run(
            config_from(start, folder, **flags, check_for_nan_in_loss_and_grad=False, loss_spike_threshold=1e38)
        )


if __name__ == "__main__":
    paddle.distributed.init_parallel_env()
    folder, starts = map(Path, sys.argv[1:3])
    runs = json.loads(sys.argv[3]).items()
    report_cases({key: functools.partial(run, starts / name, folder / key, **flags) for key, (name, flags) in runs})

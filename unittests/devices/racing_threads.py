"""Launched on several devices: one thread waits for collectives while another launches more."""

import contextlib
import threading
import time
from unittest.mock import patch

import paddle

from paddle_embodied.distributed.comm.device_tasks import DeviceTask
from unittests.devices.harness import counted
from unittests.launching import report_cases


def overlaps(lock):
    group, device = paddle.distributed.new_group().process_group, paddle.get_device()
    tensors, later = [paddle.ones([4]) for _ in range(10)], []

    def launch(tensor):
        return DeviceTask(group.all_reduce, (tensor, paddle.base.core.ReduceOp.SUM))

    def launch_more():
        paddle.set_device(device)
        later.extend(map(launch, tensors[5:]))

    with patch.object(DeviceTask, "_lock", lock):
        before, earlier, thread = (
            counted("overlaps"),
            list(map(launch, tensors[:5])),
            threading.Thread(target=launch_more),
        )
        thread.start()
        for task in earlier:
            time.sleep(0.03)
            task.wait()
        thread.join()
    return counted("overlaps") - before


if __name__ == "__main__":
    paddle.distributed.init_parallel_env()
    report_cases(
        {"with the lock": lambda: overlaps(DeviceTask._lock), "without it": lambda: overlaps(contextlib.nullcontext())}
    )

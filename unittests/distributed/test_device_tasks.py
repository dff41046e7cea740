"""A device's collective keeps its buffers until it has been waited for."""

import weakref

import numpy as np
import pytest

from paddle_embodied.distributed.comm.device_tasks import DeviceTask


@pytest.mark.parametrize("is_wanted", [True, False])
def test_buffers_outlive_the_wait_even_if_the_result_is_dropped(is_wanted, monkeypatch):
    monkeypatch.setattr(DeviceTask, "_latest", None)
    buffer, alive_at_waits = np.zeros(3), []
    reference = weakref.ref(buffer)

    class Task:
        def wait(self):
            alive_at_waits.append(reference() is not None)

    task = DeviceTask(lambda *_: Task(), (buffer,))
    del buffer
    if is_wanted:
        task.wait()
    del task
    assert alive_at_waits == [True] and reference() is None

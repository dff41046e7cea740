"""A simulated accelerator for Paddle's CPU wheel: see README.md. Importing this does not import Paddle."""

import contextlib
import ctypes
import functools
import json
import os
from pathlib import Path
from typing import NamedTuple

from unittests.simulated_device.build import LIBRARY_NAME, build

SETTINGS = ("SIM_DEVICES", "SIM_MEMORY_MB", "SIM_DELAY_MS", "SIM_TIMEOUT_S", "SIM_RESHARD", "SIM_FUSED", "SIM_NAME")
SETTINGS += ("SIM_TRACE", "SIM_LAUNCH_MS")


def environment(**settings):
    """The variables that give a subprocess the devices sim:0, sim:1, ... The first call may compile the plug-in."""
    unknown = sorted(set(settings) - set(SETTINGS))
    if unknown:
        raise TypeError(f"The simulated device has no setting {unknown[0]}. It has {', '.join(SETTINGS)}.")
    return {"CUSTOM_DEVICE_ROOT": str(build()), **{name: str(value) for name, value in settings.items()}}


class Counters(NamedTuple):
    """In the order of csrc/counters.h."""

    uploads: int
    uploaded_bytes: int
    downloads: int
    downloaded_bytes: int
    synchronizations: int
    kernels: int
    collectives: int
    overlaps: int  # waits on one thread during a collective's launch on another, which NCCL's group does not allow
    reserved_bytes: int  # what Paddle's allocator holds, with its cache
    peak_bytes: int

    def since(self, earlier):
        return Counters(*(now - then for now, then in zip(self, earlier, strict=True)))


def counters():
    """Inside such a subprocess, after Paddle is imported: what it has asked of the device so far."""
    return Counters(*map(_library().sim_counter, range(len(Counters._fields))))


def reset_peak():
    """Starts `peak_bytes` again from `reserved_bytes`."""
    _library().sim_reset_peak()


def skip_kernels():
    """With SIM_TRACE=1: from now on kernels and collectives only get memory for their results."""
    _library().sim_skip(True)


@contextlib.contextmanager
def noting():
    """After `skip_kernels`: yields a list that afterwards has a dict for each kernel and copy of the block."""
    notes = []
    _library().sim_start_notes()
    yield notes
    notes += map(json.loads, _library().sim_end_notes().splitlines())


@functools.cache
def _library():
    library = ctypes.CDLL(str(Path(os.environ["CUSTOM_DEVICE_ROOT"], LIBRARY_NAME)))
    library.sim_counter.restype = ctypes.c_int64
    library.sim_end_notes.restype = ctypes.c_char_p
    return library

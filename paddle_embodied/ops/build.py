"""Compiles the C++ kernels for this processor, once for all ranks and later runs."""

import os
import platform
import shlex
import subprocess
from pathlib import Path

from filelock import FileLock

from paddle_embodied.core.files import cache_root, digest, replacing
from paddle_embodied.ops.machine import cpu_features

_SOURCES = Path(__file__).parent / "csrc"
_FLAGS = ["-O3", "-std=c++17", "-fPIC", "-shared", "-fopenmp", "-fno-math-errno", "-fno-trapping-math"]
# Fastest first: the processor features that a build needs, which are also its -m flags.
INSTRUCTION_SETS = {"avx512": ("avx512f", "avx512dq", "avx512vl", "fma"), "avx2": ("avx2", "fma"), "baseline": ()}


class BuildError(Exception):
    pass


def supported_instruction_sets() -> list[str]:
    return [name for name, features in INSTRUCTION_SETS.items() if cpu_features().issuperset(features)]


def build_kernels(instruction_set: str) -> Path:
    flags = [*_FLAGS, "-ffp-contract=fast", *(f"-m{feature}" for feature in INSTRUCTION_SETS[instruction_set])]
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    sources = [path.read_bytes() for path in sorted(_SOURCES.iterdir())]
    key = digest(compiler, flags, platform.machine(), platform.libc_ver(), sources)
    library = cache_root() / "kernels" / f"{instruction_set}-{key}.so"
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():  # another rank may have built it while this one waited
                with replacing(library) as temporary:
                    command = [*compiler, *flags, *map(str, sorted(_SOURCES.glob("*.cc"))), "-o", str(temporary)]
                    subprocess.run(command, check=True, capture_output=True, text=True)
    except subprocess.CalledProcessError as error:
        reason = next((line for line in error.stderr.splitlines() if "error" in line), "no message")
        raise BuildError(f"{compiler[0]} failed: {reason}") from None
    except OSError as error:
        raise BuildError(f"{error.filename}: {error.strerror}") from None
    return library

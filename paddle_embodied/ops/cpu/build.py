"""Compiles the C++ kernels for this processor, once for all ranks and later runs."""

import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

from paddle_embodied.core.files import cache_root, digest, replacing
from paddle_embodied.ops.cpu.machine import cpu_features

_SOURCES = Path(__file__).parent / "csrc"
_FLAGS = ["-O3", "-std=c++17", "-fPIC", "-shared", "-fopenmp", "-fno-math-errno", "-fno-trapping-math"]
# Fastest first: the processor features that a build needs, which without underscores are its -m flags.
_AVX512 = ("avx512f", "avx512dq", "avx512vl", "avx512bw", "fma")
INSTRUCTION_SETS = {
    "avx512_bf16": (*_AVX512, "avx512_bf16", "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": ("avx2", "fma"),
    "baseline": (),
}


class BuildError(Exception):
    """Says why there are no kernels, and what to do about it."""


class NoCompiler(BuildError):
    pass


def supported_instruction_sets() -> list[str]:
    return [name for name, features in INSTRUCTION_SETS.items() if cpu_features().issuperset(features)]


def build_kernels(instruction_set: str) -> Path:
    features = INSTRUCTION_SETS[instruction_set]
    flags = [*_FLAGS, "-ffp-contract=fast", *(f"-m{feature.replace('_', '')}" for feature in features)]
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    sources = [path.read_bytes() for path in sorted(_SOURCES.iterdir())]
    key = digest(compiler, flags, platform.machine(), platform.libc_ver(), sources)
    library = cache_root() / "kernels" / f"{instruction_set}-{key}.so"
    if library.exists():
        return library
    if shutil.which(compiler[0]) is None:
        raise NoCompiler(f"There is no compiler named {compiler[0]}. Install g++, or set CXX.")
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():  # another rank may have built it while this one waited
                with replacing(library) as temporary:
                    command = [*compiler, *flags, *map(str, sorted(_SOURCES.glob("*.cc"))), "-o", str(temporary)]
                    subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except subprocess.CalledProcessError as error:
        lines = error.stderr.splitlines() or [f"exit status {error.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise BuildError(
            f"{compiler[0]} could not compile them ({reason}). Set CXX to GCC 10 or later, or to Clang with OpenMP."
        ) from None
    except OSError as error:
        raise BuildError(
            f"They could not be built in {library.parent} ({error}). PADDLE_EMBODIED_CACHE names another folder."
        ) from None
    return library

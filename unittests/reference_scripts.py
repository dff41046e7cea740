"""Runs a script of tools/references in the PyTorch environment, for tests that hand our files to an upstream."""

import os
import subprocess
from pathlib import Path

import pytest

_ENVIRONMENT = os.environ.get("PADDLE_EMBODIED_REFERENCE_ENV")


def needs_reference(test):
    """tools/test_upstream.sh runs these."""
    return pytest.mark.upstream(
        pytest.mark.skipif(not _ENVIRONMENT, reason="PADDLE_EMBODIED_REFERENCE_ENV is not set")(test)
    )


def run_reference(script, *arguments):
    """The script must succeed. What it prints shows with `pytest -s`."""
    path = Path(__file__).parents[1] / "tools" / "references" / script
    subprocess.run([Path(_ENVIRONMENT) / "bin" / "python", path, *arguments], check=True, timeout=900)

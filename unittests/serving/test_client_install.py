"""The client's install and the ONNX one have no Paddle, and may be on Python 3.10. ruff checks that syntax."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from unittests.launching import ROOT, finish, start

RUN = ROOT / "unittests/formats/v2/run"
_IMPORT_ALL = """
import importlib, pkgutil, sys
import paddle_embodied.cli.commands.eval, paddle_embodied.evaluation, paddle_embodied.serving.client
import paddle_embodied.serving.recorder
for module in pkgutil.walk_packages(paddle_embodied.evaluation.__path__, "paddle_embodied.evaluation."):
    importlib.import_module(module.name)
import paddle_embodied.api.open_loop, paddle_embodied.cli.commands.serve, paddle_embodied.serving.groot.server
import paddle_embodied.serving.server
paddle_embodied.api.configs.known_models()
assert "paddle" not in sys.modules
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("paddle_embodied")), sep="\\n")
"""
NEWER_THAN_3_10 = {
    "typing": {"Self", "Never", "assert_never", "assert_type", "LiteralString", "NotRequired", "Required", "Unpack"},
    "asyncio": {"timeout", "TaskGroup", "Runner"},
    "contextlib": {"chdir"},
    "datetime": {"UTC"},
    "enum": {"StrEnum"},
    "hashlib": {"file_digest"},
    "logging": {"getLevelNamesMapping"},
    "tomllib": {"load", "loads"},
}


@pytest.fixture(scope="module")
def client_files():
    printed = subprocess.run([sys.executable, "-c", _IMPORT_ALL], check=True, stdout=subprocess.PIPE, timeout=300)
    return [Path(line) for line in printed.stdout.decode().splitlines()]


def names_used(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield node.value.id, node.attr


def test_the_client_and_eval_use_nothing_newer_than_python_3_10(client_files):
    assert {"streaming.py", "robotwin.py"} <= {path.name for path in client_files}
    newer = [
        f"{path.name}: {module}.{name}"
        for path in client_files
        for module, name in names_used(ast.parse(path.read_text()))
        if name in NEWER_THAN_3_10.get(module, ())
    ]
    assert newer == ["encoders.py: hashlib.file_digest"]  # of frozen encoders, which need Paddle


@pytest.mark.parametrize(
    ("command", "mend"), [("serve run", "export --layout onnx"), ("train --model-name pi05_tiny", "Install it again")]
)
def test_a_command_that_needs_paddle_says_so(command, mend):
    code = "import sys; sys.modules['paddle'] = None; from paddle_embodied.cli import main; sys.exit(main())"
    status, output = finish(start([sys.executable, "-c", code, *command.replace("run", str(RUN)).split()]))
    assert status == 1 and "which this install lacks" in output and mend in output and "Traceback" not in output, output

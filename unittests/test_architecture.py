"""Imports run one way, as docs/architecture.md lays out."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import paddle_embodied

PACKAGE = Path(paddle_embodied.__file__).parent
MAY_IMPORT = {
    "core": set(),
    "robots": set(),
    "layouts": {"backbones", "checkpoint"},
    "transforms": set(),
    "data": {"transforms"},
    "packing": set(),
    "ops": set(),
    "nn": {"ops"},
    "backbones": {"nn", "ops", "transforms"},
    "models": {"backbones", "layouts", "nn", "ops", "transforms", "packing"},
    "distributed": {"ops"},
    "checkpoint": {"distributed", "ops"},
    "training": {"distributed", "checkpoint", "ops", "transforms"},
    "serving": {"transforms", "data", "nn"},
    "onnx_export": {"ops", "nn", "serving"},
    "evaluation": {"transforms", "serving", "data"},
}
MAY_IMPORT["api"] = set(MAY_IMPORT)
MAY_IMPORT["cli"] = set(MAY_IMPORT)
VARIANT_OF = {"pi0": "pi05"}
WITHOUT_PADDLE = ("core", "robots", "layouts", "transforms", "data", "packing", "evaluation")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_lies_below_it(folder):
    for path in (PACKAGE / folder).rglob("*.py"):
        for first, *rest in imports(path):
            assert first != "torch", path
            assert first != "paddle" or folder not in WITHOUT_PADDLE, path
            if first == "paddle_embodied" and rest[0] in MAY_IMPORT:
                assert rest[0] in {"core", "robots", folder, *MAY_IMPORT[folder]}, path
                if folder == rest[0] == "models":  # a folder that starts with _ is shared by the versions of a family
                    family = path.relative_to(PACKAGE).parts[1]
                    assert rest[1] in (family, VARIANT_OF.get(family)) or rest[1].startswith("_"), path


def test_families_and_datasets_load_without_paddle():
    families = [f"paddle_embodied.models.{path.parent.name}" for path in PACKAGE.glob("models/*/__init__.py")]
    code = f"import sys, paddle_embodied.api, {', '.join(families)}; sys.exit('paddle' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


def module_imports():
    """Each module with those of the package that it imports, also inside functions and for annotations."""
    names = {path: ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in PACKAGE.rglob("*.py")}
    modules = {name.removesuffix(".__init__") for name in names.values()}
    graph = {}
    for path, name in names.items():
        imported = (".".join(parts) if ".".join(parts) in modules else ".".join(parts[:-1]) for parts in imports(path))
        graph[name.removesuffix(".__init__")] = {item for item in imported if item in modules}
    return graph


def test_the_layers_of_auto_dp_import_one_way():
    for module, imported in module_imports().items():
        layers = {name.split(".")[2] for name in imported if name.startswith("paddle_embodied.distributed.")}
        own = re.match(r"paddle_embodied\.distributed\.(\w+)", module)
        assert layers <= {"comm": {"comm"}, "scripts": layers}.get(own and own[1], {"comm", "sharding"}), module


def test_there_is_no_import_circle():
    graphlib.TopologicalSorter(module_imports()).prepare()

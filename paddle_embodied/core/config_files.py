"""Reads YAML files and dotlists into one nested mapping. Later sources win.

OmegaConf is not used, because it refuses files that work here: text with a literal `${...}`, a default such as
`${env:DATA,/data (copy)}` or one in Chinese, and a list that replaces a mapping.
"""

import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from paddle_embodied.core.errors import UserError, require, unknown
from paddle_embodied.core.files import read_text
from paddle_embodied.core.registry import canonical, module_path

SECTIONS = ("model", "data", "training")
MAX_NODES = 2_000_000  # keys and values, after YAML aliases are expanded
_ENVIRONMENT = re.compile(r"\$\{(?:oc\.)?env:(\w+)(?:,([^}]*))?\}")


def shipped_configs() -> dict[str, Path]:
    """The YAML files that come with the package, by name."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path.resolve() for path in sorted(folder.glob("*.yaml"))}


def named_config(name: str) -> Path:
    shipped = shipped_configs()
    if canonical(name) not in shipped:
        raise unknown("model name", name, shipped)
    return shipped[canonical(name)]


def merge(base: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in override.items():
        both_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_nested else value
    return merged


class _TooLarge(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """Refuses a key that is set twice, and a small file whose aliases unfold into a huge one."""

    def construct_document(self, node: yaml.Node) -> Any:
        @functools.cache
        def unfolded_size(node: yaml.Node) -> int:
            if isinstance(node, yaml.MappingNode):
                return 1 + sum(unfolded_size(key) + unfolded_size(value) for key, value in node.value)
            if isinstance(node, yaml.SequenceNode):
                return 1 + sum(unfolded_size(item) for item in node.value)
            return 1

        if unfolded_size(node) > MAX_NODES:
            raise _TooLarge
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a name or a number", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, where: str) -> Any:
    """Safe YAML, with `${env:NAME}` and `${env:NAME,default}` filled in."""

    def lookup(match: re.Match[str]) -> str:
        value = os.environ.get(match[1], match[2])
        require(value is not None, f"{where} reads the environment variable {match[1]}, which is not set.")
        return value

    def expand(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: expand(item) for key, item in value.items()}
        if isinstance(value, list):
            return [expand(item) for item in value]
        return _ENVIRONMENT.sub(lookup, value) if isinstance(value, str) else value

    try:
        return expand(yaml.load(text, _Loader))
    except _TooLarge:
        raise UserError(
            f"{where} holds more than {MAX_NODES:,} keys and values once its aliases are expanded."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise UserError(f"{where}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{where} is not valid YAML: {str(error).splitlines()[0]}.") from None


def read_config_file(
    path: Path, children: tuple[Path, ...] = (), is_wanted: Callable[[Path], bool] = lambda file: True
) -> dict[str, Any]:
    """The file's sections over those of its `base:`, and `imports:` with file paths made absolute."""
    path = path.expanduser().resolve()
    require(path not in children, f"{path} inherits from itself through `base:`.")
    values = parse_yaml(read_text(path), str(path))
    require(isinstance(values, dict), f"{path} must hold the sections {', '.join(SECTIONS)}.")
    values = {key: value for key, value in values.items() if value is not None}
    for key, value in values.items():
        if key not in (*SECTIONS, "base", "imports"):
            raise unknown(f"section in {path}:", key, (*SECTIONS, "base", "imports"))
        require(key not in SECTIONS or isinstance(value, dict), f"In {path}, `{key}:` must hold `key: value` pairs.")
    listed = values.get("imports", [])
    names = map(str, listed if isinstance(listed, list) else [listed])
    imports = [str(module_path(name, path.parent) or name) for name in names]
    inherited: dict[str, Any] = {"imports": []}
    if "base" in values:
        base = str(values.pop("base"))
        parent = path.parent / base if base.endswith((".yaml", ".yml")) else named_config(base)
        inherited = read_config_file(parent, (*children, path), is_wanted)
    if not is_wanted(path):
        return inherited
    return merge(inherited, {**values, "imports": inherited["imports"] + imports})


def parse_dotlist(items: Iterable[str], sections: Collection[str] = SECTIONS) -> dict[str, Any]:
    """`section.key=value` pairs. A plain value stays text until its field's type is known."""
    values: dict[str, Any] = {}
    for item in items:
        key, equals, text = item.partition("=")
        require(equals and "." in key, f"'{item}' is neither a flag nor a setting like training.lr_base=1e-4.")
        parts = key.split(".")
        if parts[0] not in sections:
            raise unknown("section", parts[0], sections)
        value: Any = parse_yaml(text, f"The value of {key}") if text.startswith(("[", "{")) else text
        for part in reversed(parts):
            value = {part: value}
        values = merge(values, value)
    return values

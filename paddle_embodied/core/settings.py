"""Turns plain values (from YAML, flags or JSON) into frozen, typed dataclasses."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from paddle_embodied.core.errors import UserError, unknown

T = TypeVar("T")


def setting(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    most: float | None = None,
    inherit: bool = True,
    robot: bool | str = False,
) -> Any:
    """A dataclass field with its help text and its allowed range.

    A model setting passes from a checkpoint to a run that starts from it, unless `inherit` is off. Turn that off for
    what concerns only training, such as freezing and dropout.

    With `robot`, its value is stored with each robot, and passes on only for that robot. True is for a key of a
    `RobotConfig`. A name is for another way to give that key, or `slot`, or with `*` all keys: for every robot, or
    by robot if the default is `{}`.
    """
    metadata = {"help": help, "least": least, "most": most, "inherit": inherit, "robot": robot}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def build(kind: type[T], values: Any, path: str, base: T | None = None) -> T:
    """`kind` from a mapping; what the mapping leaves out comes from `base` or the defaults."""
    if not isinstance(values, Mapping):
        raise UserError(f"{path} must hold `key: value` pairs, not {values!r}.")
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    hints = typing.get_type_hints(kind)
    given = {}
    for key, value in values.items():
        if key in getattr(kind, "refused_settings", ()):  # name -> what to say, where the nearest name would mislead
            raise UserError(f"There is no {path}.{key}. {kind.refused_settings[key]}")  # type: ignore[attr-defined]
        if key not in fields:
            raise unknown("setting", f"{path}.{key}", (f"{path}.{name}" for name in fields))
        default = fields[key].default if base is None else getattr(base, key)
        given[key] = _convert(hints[key], value, f"{path}.{key}", default)
        _check_range(fields[key], given[key], f"{path}.{key}")
    if base is not None:
        return dataclasses.replace(base, **given)  # type: ignore[type-var]
    for name, field in fields.items():
        if name not in given and field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise UserError(f"{path}.{name} must be set.")
    return kind(**given)


def _check_range(field: dataclasses.Field, value: Any, path: str) -> None:
    least, most = field.metadata.get("least"), field.metadata.get("most")
    if value is not None and least is not None and value < least:
        raise UserError(f"{path} must be at least {least}, not {value}.")
    if value is not None and most is not None and value > most:
        raise UserError(f"{path} must be at most {most}, not {value}.")


def _convert(hint: Any, value: Any, path: str, default: Any = None) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        if value is None or (isinstance(value, str) and value in ("null", "None")):
            return None
        return _convert(arguments[0], value, path, default)
    if origin is Literal:
        for choice in arguments:
            if str(choice).lower() == str(value).lower():
                return choice
        raise unknown(f"value of {path}", value, map(str, arguments))
    if origin is tuple:
        return _convert_tuple(arguments, value, path)
    if origin in (dict, Mapping):
        return {str(key): _convert(arguments[1], item, f"{path}.{key}") for key, item in _pairs(value, path).items()}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return build(hint, value, path, default if isinstance(default, hint) else None)
    return _convert_scalar(hint, value, path)


def _split(text: str) -> list[str]:
    return [part.strip().strip("'\"") for part in text.strip().strip("[]{}").split(",") if part.strip()]


def _convert_tuple(arguments: tuple, value: Any, path: str) -> tuple:
    items = _split(value) if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    hints = [arguments[0]] * len(items) if arguments[-1] is ... else arguments
    if len(hints) != len(items):
        raise UserError(f"{path} must have {len(hints)} values, not {len(items)}.")
    return tuple(_convert(hint, item, f"{path}[{i}]") for i, (hint, item) in enumerate(zip(hints, items, strict=True)))


def _pairs(value: Any, path: str) -> Mapping:
    if isinstance(value, Mapping):
        return value
    entries = _split_entries(value) if isinstance(value, str) else None
    if entries is None or not all("=" in entry for entry in entries):
        raise UserError(f"{path} must be a mapping, or text like a=1,b=2; not {value!r}.")
    pairs = {}
    for entry in entries:
        if _has_open_quote(entry):
            raise UserError(f"In {path}, the quote in {entry!r} is never closed.")
        key, _, text = _unquoted(entry.strip(", ")).partition("=")
        pairs[_unquoted(key)] = _unquoted(text)
    return pairs


def _split_entries(text: str) -> list[str]:
    """Splits `a=1,b=2`. A comma belongs to a value if it is inside quotes, or if no `key=` follows it."""
    text = text.strip()
    if text[:1] + text[-1:] in ("{}", "[]"):
        text = text[1:-1]
    entries: list[str] = []
    for part in text.split(","):
        if entries and ("=" not in part or _has_open_quote(entries[-1])):
            entries[-1] += f",{part}"
        elif part.strip():
            entries.append(part)
    return entries


def _has_open_quote(entry: str) -> bool:
    value = entry.partition("=")[2].lstrip()
    return value.startswith(("'", '"')) and value.count(value[0]) == 1


def _unquoted(text: str) -> str:
    text = text.strip()
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]
    return text[1:-1] if is_quoted else text


def _convert_scalar(hint: type, value: Any, path: str) -> Any:
    if hint is bool and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if hint is str and isinstance(value, str):
        return value
    if hint is int and type(value) is int:
        return value
    if hint in (int, float) and type(value) in (int, float, str):
        try:
            number = float(value)  # PyYAML reads 1e-4 as text
        except ValueError:
            number = math.nan
        if not math.isnan(number) and (hint is float or number.is_integer()):
            return hint(number)
    wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text (quote it)"}[hint]
    raise UserError(f"{path} must be {wanted}, not {value!r}.")

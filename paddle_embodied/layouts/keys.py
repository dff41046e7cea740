"""The keys of other projects' files. One table of rows serves both to read a file and to write it."""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from typing_extensions import Self

from paddle_embodied.core.config_files import merge
from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import cannot_express


class Fields:
    """The keys of one of a folder's files. Each must be taken, expected or ignored: `finish` refuses the rest."""

    def __init__(self, values: Any, where: str) -> None:
        require(isinstance(values, Mapping), f"{where} must hold `key: value` pairs. Download it again.")
        self.where, self._left = where, dict(values)

    @classmethod
    def of(cls, folder: Folder, file: str) -> Self:
        return cls(folder.read_json(file), folder.location(file))

    def take(self, key: str, *default: Any) -> Any:
        """The key's value. Without a default, it must be there."""
        require(default or key in self._left, f"{self.where} lacks `{key}`.")
        return self._left.pop(key, *default)

    def take_as(self, key: str, kind: type, default: Any = None) -> Any:
        """For a value that the reader itself looks into. Null counts as absent."""
        value = self.take(key, None)
        if value is not None and not isinstance(value, kind):
            raise self.refusal(key, value, f"it must be a {kind.__name__}")
        return default if value is None else value

    def expect(self, key: str, *supported: Any) -> None:
        """For a setting of which only some values can be honoured. If it is absent, it has one of those."""
        value = self._left.pop(key, supported[0])
        if value not in supported:
            raise self.refusal(key, value, f"only {brief(map(repr, supported))} can be")

    def ignore(self, *keys: str) -> None:
        """For keys that do not change what the policy computes, such as its optimizer's."""
        for pattern in keys:
            for key in fnmatch.filter(map(str, self._left), pattern):
                del self._left[key]

    def forget(self, key: str, value: Any) -> None:
        """Counts the key as absent if it has this value."""
        if self._left.get(key) == value:
            self._left.pop(key, None)

    def take_rest(self) -> dict[str, Any]:
        rest, self._left = self._left, {}
        return rest

    def refusal(self, key: str, value: Any, reason: str) -> UserError:
        return UserError(f"{self.where} sets `{key}` to {repr(value)[:200]}, which is not supported: {reason}.")

    def finish(self) -> None:
        require(
            not self._left,
            f"{self.where} has settings that this release does not know, and so cannot honour: {brief(self._left)}. "
            "Upgrade paddle-embodied, or remove them from a copy if you know that they change nothing.",
        )


class Conversion(NamedTuple):
    """Between their form of a value and ours. `read` raises a `ValueError` or a `TypeError` for one that has none."""

    read: Callable[[Any], Any] = lambda value: value
    write: Callable[[Any], Any] = lambda value: value
    demand: str = ""  # what their value must be


def checked(test: Callable[[Any], bool], demand: str) -> Conversion:
    def read(value: Any) -> Any:
        if not test(value):
            raise ValueError
        return value

    return Conversion(read, demand=demand)


def renamed(**theirs: str) -> Conversion:
    """Their word for each of ours."""
    return Conversion(lambda word: list(theirs)[list(theirs.values()).index(word)], theirs.get, brief(theirs.values()))


def _side(size: Any) -> Any:
    height, width = size
    if height != width:
        raise ValueError
    return height


COUNT = checked(lambda value: isinstance(value, int) and value > 0, "a whole number above 0")
SQUARE = Conversion(_side, lambda side: [side, side], "a square")
NEEDED: Any = object()  # in place of a default


class Key(NamedTuple):
    """`ours` may have dots, as `rtc.max_delay` has. `default` is their code's, in their form."""

    theirs: str
    ours: str
    default: Any = NEEDED
    conversion: Conversion = Conversion()


class Fixed:
    """A key of which only these values can be honoured. The first is their default, and is `written` on request."""

    def __init__(self, theirs: str, *values: Any, written: bool = False) -> None:
        self.theirs, self.values, self.written = theirs, values, written


class Always(NamedTuple):
    """What their code always does. It sets our key when reading, and refuses another value when writing."""

    ours: str
    value: Any


class Section(NamedTuple):
    """A nested map of keys. If it is optional, an absent one counts as empty."""

    theirs: str
    table: "Table"
    is_optional: bool = False


# Text lists the keys that change nothing. Only those of optimizers, schedulers and compilers may have a `*`.
Table = Sequence[Key | Fixed | Always | Section | str]


def says(folder: Folder, key: str, file: str = "config.json") -> Any:
    """For `Layout.recognises`: the key's value, or None if there is no such file or key."""
    values = folder.read_json(file) if folder.has(file) else None
    return values.get(key) if isinstance(values, dict) else None


def section(fields: Fields, key: str, is_optional: bool = False) -> Fields:
    return Fields((fields.take(key, None) or {}) if is_optional else fields.take(key), f"`{key}` in {fields.where}")


def read_keys(fields: Fields, table: Table) -> dict[str, Any]:
    """Our settings, nested. The keys that the table does not list stay in `fields`."""
    settings: dict[str, Any] = {}
    for row in table:
        if isinstance(row, str):
            fields.ignore(*row.split())
        elif isinstance(row, Fixed):
            fields.expect(row.theirs, *row.values)
        elif isinstance(row, Section):
            inner = section(fields, row.theirs, row.is_optional)
            settings = merge(settings, read_keys(inner, row.table))
            inner.finish()
        else:
            value = row.value if isinstance(row, Always) else _value_of(fields, row)
            for part in reversed(row.ours.split(".")):
                value = {part: value}
            settings = merge(settings, value)
    return settings


def _value_of(fields: Fields, key: Key) -> Any:
    value = fields.take(key.theirs) if key.default is NEEDED else fields.take(key.theirs, key.default)
    try:
        return key.conversion.read(value)
    except (TypeError, ValueError):
        raise fields.refusal(key.theirs, value, f"it must be {key.conversion.demand}") from None


def write_keys(settings: Any, table: Table, layout: str = "") -> dict[str, Any]:
    """Their keys, from our settings as a dataclass or a nested map."""
    settings, written = settings if isinstance(settings, Mapping) else dataclasses.asdict(settings), {}
    for row in table:
        if isinstance(row, Section):
            written[row.theirs] = write_keys(settings, row.table, layout)
        elif isinstance(row, Fixed) and row.written:
            written[row.theirs] = row.values[0]
        elif isinstance(row, Key | Always):
            value = functools.reduce(lambda inner, part: inner[part], row.ours.split("."), settings)
            if isinstance(row, Key):
                written[row.theirs] = row.conversion.write(value)
            elif value != row.value:
                raise cannot_express(layout, f"model.{row.ours}={value}, since its code always has {row.value}")
    return written

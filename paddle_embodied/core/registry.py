"""Tables of the things that users can add: model families, trainers, dataset readers and benchmarks."""

import importlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from paddle_embodied.core.errors import UserError, unknown

T = TypeVar("T", bound=type)


def canonical(name: str) -> str:
    """Names ignore case and treat `-` as `_`."""
    return name.lower().replace("-", "_")


class Registry:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.entries: dict[str, Any] = {}

    def register(self, name: str) -> Callable[[T], T]:
        def add(entry: T) -> T:
            taken = self.entries.get(canonical(name), entry)
            if (taken.__module__, taken.__qualname__) != (entry.__module__, entry.__qualname__):
                raise UserError(f"The {self.kind} name '{name}' belongs to {taken.__module__}. Pick another.")
            self.entries[canonical(name)] = entry
            return entry

        return add

    def __contains__(self, name: str) -> bool:
        return canonical(name) in self.entries

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise unknown(self.kind, name, self.entries)
        return self.entries[canonical(name)]


MODELS = Registry("model type")
TRAINERS = Registry("trainer type")
READERS = Registry("dataset format")
BENCHMARKS = Registry("benchmark")

register_model = MODELS.register
register_trainer = TRAINERS.register
register_reader = READERS.register
register_benchmark = BENCHMARKS.register


def module_path(name: str, folder: Path) -> Path | None:
    """The file or package folder that `name` stands for in `folder`. The `.py` may be left out."""
    return next((path.resolve() for path in (folder / f"{name}.py", folder / name) if path.exists()), None)


def import_extensions(names: Iterable[str]) -> None:
    """Imports the user's modules, files or package folders, so that what they register becomes known."""
    for name in names:
        if path := module_path(name, Path()):
            sys.path += [] if str(path.parent) in sys.path else [str(path.parent)]
            name = path.stem
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise UserError(f"Cannot import '{name}': {error}. Give a module's name, or a path.") from None

"""Loads the code that a user names on the command line or in a config file."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from paddle_embodied.core.errors import UserError


def import_extensions(names: Iterable[str]) -> None:
    """Imports the user's modules, files or package folders, so that what they register becomes known."""
    for name in names:
        path = Path(name).resolve()
        if path.exists():
            sys.path += [] if str(path.parent) in sys.path else [str(path.parent)]
            name = path.stem
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise UserError(f"Cannot import '{name}': {error}. Give a module's name, or a path.") from None

"""The `paddle-embodied` command. Each module of `commands` is one subcommand, with `add_arguments` and `run`."""

import argparse
import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from paddle_embodied import __version__
from paddle_embodied.cli import commands, console
from paddle_embodied.core.errors import UserError, unknown
from paddle_embodied.core.processes import report_failure


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def parse_all(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Flags and settings may come in any order, and a misspelt flag gets the nearest one."""
        known = [flag for action in self._actions for flag in action.option_strings]
        for argument in arguments:
            if argument.startswith("--") and argument.partition("=")[0] not in (*known, "--"):
                raise unknown("flag", argument.partition("=")[0], known)
        return self.parse_intermixed_args(arguments)


def _run(arguments: Sequence[str]) -> int:
    found = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    names = {name.replace("_", "-"): f"{commands.__name__}.{name}" for name in found}
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: paddle-embodied COMMAND [--help] ...\n\nFine-tune, serve and evaluate robot foundation models.\n")
        for name in names:
            print(f"  {name:<12}{str(importlib.import_module(names[name]).__doc__).splitlines()[0]}")
        return 0 if arguments else 2
    if arguments[0] == "--version":
        print(__version__)
        return 0
    if arguments[0] not in names:
        raise unknown("command", arguments[0], names)
    command = importlib.import_module(names[arguments[0]])
    parser = Parser(f"paddle-embodied {arguments[0]}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    parsed = parser.parse_all(arguments[1:])
    parsed.arguments = list(arguments[1:])
    return command.run(parsed) or 0


def main(arguments: Sequence[str] | None = None) -> int:
    with console.messages():
        try:
            return _run(sys.argv[1:] if arguments is None else list(map(os.fspath, arguments)))
        except UserError as error:
            report_failure(error, f"Error: {error}")
            return 1
        except OSError as error:
            if not error.strerror:
                raise
            report_failure(error, f"Error: {error.strerror}{f': {error.filename}' if error.filename else ''}.")
            return 1
        except ModuleNotFoundError as error:
            if importlib.util.find_spec("paddle"):
                raise
            mend = "Install it again without PADDLE_EMBODIED_INSTALL, or run this command where the policy is."
            report_failure(error, f"Error: This needs {error.name}, which this install lacks. {mend}")
            return 1
        except KeyboardInterrupt:
            return 130

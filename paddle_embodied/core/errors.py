"""Errors that are the user's to mend."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Names the cause and the mend. The command line prints it without a traceback."""


class ServerUnreachable(UserError):
    """The connection failed, or the server did not answer in time."""


class RankError(UserError):
    """Another rank has failed, or does something else than this one."""


class LostRankError(RankError):
    """Another rank has crashed, is too late or cannot be reached. Starting the ranks again may mend it."""


def brief(items: Iterable[object], limit: int = 8) -> str:
    """Joins the first few items and counts the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest if texts else "none"


def one_line(error: Exception) -> str:
    """The start of a library's long message, for quoting in one of ours."""
    return " ".join(str(error).split())[:200]


def unknown(kind: str, name: object, known: Iterable[str]) -> UserError:
    """The error for a name that does not exist: it offers the nearest one, or else the choices."""
    choices = sorted(known)
    near = difflib.get_close_matches(str(name), choices, n=1)
    hint = f"Did you mean '{near[0]}'?" if near else f"Choose from: {brief(choices, 40)}."
    return UserError(f"Unknown {kind} '{name}'. {hint}")


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)

"""Marks the operations that have an ONNX form of their own. `onnx_export.forms` states those forms."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

Operation = TypeVar("Operation", bound=Callable[..., Any])
Forms = Mapping[Callable[..., Any], Callable[..., Any]]

_forms: contextvars.ContextVar[Forms | None] = contextvars.ContextVar("onnx_forms", default=None)


def exportable(operation: Operation) -> Operation:
    """An operation without this mark is exported through its plain form."""

    @functools.wraps(operation)
    def call(*args: Any, **kwargs: Any) -> Any:
        forms = _forms.get()
        return (operation if forms is None else forms[call])(*args, **kwargs)

    return cast(Operation, call)


@contextlib.contextmanager
def using_forms(forms: Forms) -> Iterator[None]:
    token = _forms.set(forms)
    try:
        yield
    finally:
        _forms.reset(token)

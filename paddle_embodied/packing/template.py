"""A model's chat template, rendered in Jinja's sandbox: it comes with a download, so it is not trusted."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paddle_embodied.core.errors import UserError
from paddle_embodied.packing.conversations import PLACEHOLDER, Turn
from paddle_embodied.packing.lines import BadRow

_PROBE = (Turn("system", "Be brief."), Turn("user", "Which one?"), Turn("assistant", "That one."))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _parts(text: str) -> list[dict[str, str]]:
    parts = []
    for index, piece in enumerate(text.split(PLACEHOLDER)):
        parts += [{"type": "image"}] * (index > 0) + [{"type": "text", "text": piece}] * bool(piece)
    return parts or [{"type": "text", "text": ""}]


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], where: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        # transformers' own tag only marks the answers, which are found another way here.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
        try:
            self.template = environment.from_string(source, {**special_tokens, "raise_exception": _raise_exception})
        except jinja2.TemplateError as error:
            raise UserError(f"The chat template of {where} is not valid: {error}") from None
        self.template.globals = dict(self.template.globals)  # copying Jinja's chained map is half of a rendering
        self.plain_roles = self._plain_roles(where)

    def _plain_roles(self, where: str) -> tuple[str, ...]:
        """Some templates take a list of parts only from the user, and would drop or misprint the other turns."""
        fault = "it does not print the turns"
        for roles in ((), ("system",), ("system", "assistant")):
            self.plain_roles = roles
            try:
                text = self.render(_PROBE)
            except BadRow as error:
                fault = str(error)
                continue
            if all(turn.text in text for turn in _PROBE) and "'type'" not in text:
                return roles
        raise UserError(f"The chat template of {where} cannot be used: {fault}.")

    def render(self, turns: Sequence[Turn], asks_for_answer: bool = False) -> str:
        messages: list[dict[str, Any]] = [
            {"role": role, "content": text if role in self.plain_roles else _parts(text)} for role, text in turns
        ]
        try:
            return self.template.render(messages=messages, add_generation_prompt=asks_for_answer)
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow(f"the chat template failed ({type(error).__name__}: {error})") from None

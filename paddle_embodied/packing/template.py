"""A model's chat template, rendered in Jinja's sandbox: it comes with a download, so it is not trusted."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paddle_embodied.core.errors import UserError
from paddle_embodied.packing.conversations import Turn
from paddle_embodied.packing.lines import BadRow
from paddle_embodied.packing.row_formats import PLACEHOLDER

_PROBE = (Turn("system", "Be brief."), Turn("user", "Which one?"), Turn("assistant", "That one."))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _parts(text: str) -> list[dict[str, str]]:
    parts = []
    for index, piece in enumerate(text.split(PLACEHOLDER)):
        if index > 0:
            parts.append({"type": "image"})
        if piece:
            parts.append({"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]


def _with_tools_in_system_turn(turns: Sequence[Turn], tools: Sequence[Any]) -> list[Turn]:
    listing = "\n".join(["<tools>", *(json.dumps(tool, ensure_ascii=False) for tool in tools), "</tools>"])
    if turns[0].role != "system":
        return [Turn("system", listing), *turns]
    return [Turn("system", f"{turns[0].text}\n\n{listing}".lstrip()), *turns[1:]]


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
        self.prints_tools = self._prints_tools()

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

    def _prints_tools(self) -> bool:
        tool = {"type": "function", "function": {"name": "probe_tool", "description": "", "parameters": {}}}
        try:
            return "probe_tool" in self._render(_PROBE, False, [tool])
        except BadRow:
            return False

    def render(self, turns: Sequence[Turn], asks_for_answer: bool = False) -> str:
        tools = [tool for turn in turns if turn.role == "tools" for tool in json.loads(turn.text)]
        turns = [turn for turn in turns if turn.role != "tools"]
        if tools and not self.prints_tools:
            return self._render(_with_tools_in_system_turn(turns, tools), asks_for_answer, None)
        return self._render(turns, asks_for_answer, tools or None)

    def _render(self, turns: Sequence[Turn], asks_for_answer: bool, tools: list[Any] | None) -> str:
        messages: list[dict[str, Any]] = [
            {"role": role, "content": text if role in self.plain_roles else _parts(text)} for role, text in turns
        ]
        try:
            return self.template.render(messages=messages, tools=tools, add_generation_prompt=asks_for_answer)
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow(f"the chat template failed ({type(error).__name__}: {error})") from None

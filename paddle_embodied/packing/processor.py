"""From a conversation to tokens, by the files of a model's folder. Counting and training share it, so they agree."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from typing_extensions import Self

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import digest, read_text
from paddle_embodied.core.hub import locate
from paddle_embodied.packing.conversations import Turn
from paddle_embodied.packing.image_rules import ImageLimits, ImagePlan, read_rule
from paddle_embodied.packing.lines import BadRow
from paddle_embodied.packing.template import ChatTemplate

_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else IMAGE }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_SPECIAL = ["<system>", "<user>", "<assistant>", "<end>", "<image>", "<fence>", "<overview>", *_TILES]
_SMOLVLM = {
    "processor_class": "SmolVLMProcessor",
    "size": {"longest_edge": 64},
    "max_image_size": {"longest_edge": 32},
    "image_seq_len": 4,
}
_QWEN3_VL = {"processor_class": "Qwen3VLProcessor", "patch_size": 8, "min_pixels": 32**2, "max_pixels": 64**2}
BUILTIN = {"builtin": (_SMOLVLM, "<image>"), "builtin:qwen3_vl": (_QWEN3_VL, "<fence><image><fence>")}


def byte_tokenizer(special: Sequence[str], merges: Sequence[tuple[str, str]] = ()) -> str:
    """A tokenizer.json: the 256 bytes, then the merges, then the special tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]  # the format spells the rest from 256 on
    pieces = [*map(chr, [*printable, *range(256, 512 - len(printable))]), *map("".join, merges)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = {"special": True} | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": len(pieces) + index, "content": text, **flags} for index, text in enumerate(special)]
    model = {"type": "BPE", "vocab": {piece: index for index, piece in enumerate(pieces)}, "merges": merges}
    return json.dumps(
        {"version": "1.0", "added_tokens": added, "pre_tokenizer": level, "decoder": level, "model": model}
    )


def builtin_files(name: str) -> dict[str, str]:
    settings, image = BUILTIN[name]
    names = {"image_token": "<image>", "fake_image_token": "<fence>", "global_image_token": "<overview>"}
    return {
        "tokenizer.json": byte_tokenizer(_SPECIAL),
        "tokenizer_config.json": json.dumps({**names, "eos_token": "<end>"}),
        "preprocessor_config.json": json.dumps({**settings, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}),
        "chat_template.jinja": _TEMPLATE.replace("IMAGE", repr(image)),
    }


FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
)
_MODELS = {"hunyuan": "hunyuan_vl", "qwen3vl": "qwen3_vl", "smolvlm": "smolvlm", "idefics3": "smolvlm"}
_PIECE_CHARACTERS = 1 << 17
_TOKENS_ADDED_BY_A_CUT = 256  # at most: a cut can break one long token into its bytes


class FarTooLong(BadRow):
    """A row whose tokens were not all counted."""


@dataclass(frozen=True)
class Encoded:
    tokens: np.ndarray
    is_answer: np.ndarray  # the assistant's text and the token that ends its turn


def _open_tokenizer(text: str, where: str) -> Any:
    """A tokenizer that neither pads nor truncates."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the work is spread over processes instead
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises the bare class
        raise UserError(f"The tokenizer.json of {where} is not a tokenizer: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class ChatProcessor:
    """`files` maps names in `FILES` to their text. No code of the folder is run."""

    def __init__(self, files: Mapping[str, str], limits: ImageLimits, where: str) -> None:
        self.files, self.limits, self.where = dict(files), limits, where
        for needed in (["tokenizer.json"], ["preprocessor_config.json", "processor_config.json"]):
            require(files.keys() & needed, f"{where} has no {needed[0]}. Give a vision-language model's folder.")
        combined = self._json("processor_config.json")
        self.settings = {**self._json("preprocessor_config.json"), **combined, **combined.get("image_processor", {})}
        self.model, self.names = self._model(), self._special_tokens()
        try:
            self.rule = read_rule(self.model, self.settings, self.names, limits)
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(f"The image settings of {where} are damaged ({error}).") from None
        self.template = ChatTemplate(self._template_source(), self.names, where)
        self.tokenizer = _open_tokenizer(files["tokenizer.json"], where)
        self.image_id = self.tokenizer.token_to_id(self.rule.token)
        require(self.image_id is not None, f"The tokenizer of {where} lacks the image token {self.rule.token}.")

    @classmethod
    def load(cls, source: str | os.PathLike[str], limits: ImageLimits | None = None) -> Self:
        """A model's folder or hub name, `builtin` or `builtin:qwen3_vl`."""
        if source in BUILTIN:
            return cls(builtin_files(str(source)), limits or ImageLimits(), str(source))
        folder = locate(source, "model folder", FILES)
        files = {name: read_text(folder / name) for name in FILES if (folder / name).is_file()}
        return cls(files, limits or ImageLimits(), str(source))

    def __reduce__(self) -> tuple:
        return type(self), (self.files, self.limits, self.where)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in self.files.items():
            (folder / name).write_text(text, encoding="utf-8")

    def fingerprint(self) -> str:
        return digest(sorted(self.files.items()), self.rule)

    def _json(self, name: str) -> dict[str, Any]:
        try:
            values = json.loads(self.files.get(name, "{}"))
        except ValueError as error:
            raise UserError(f"The {name} of {self.where} is not valid JSON: {error}.") from None
        require(isinstance(values, dict), f"The {name} of {self.where} must hold a JSON object.")
        return values

    def _model(self) -> str:
        stated = [self._json("config.json").get("model_type")]
        stated += [self.settings.get(key) for key in ("processor_class", "image_processor_type")]
        for name in filter(None, stated):
            for start, model in _MODELS.items():
                if str(name).lower().replace("_", "").startswith(start):
                    return model
        kind = next(filter(None, stated), "model of no stated type")
        raise UserError(f"{self.where} holds a {kind}. Tokens can be counted for HunyuanOCR, Qwen3-VL and SmolVLM2.")

    def _special_tokens(self) -> dict[str, str]:
        config = {**self._json("special_tokens_map.json"), **self._json("tokenizer_config.json")}
        for group in ("extra_special_tokens", "model_specific_special_tokens"):
            config |= config[group] if isinstance(config.get(group), dict) else {}
        texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
        return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}

    def _template_source(self) -> str:
        holders = ("chat_template.json", "processor_config.json", "tokenizer_config.json")
        for source in (self.files.get("chat_template.jinja"), *(self._json(n).get("chat_template") for n in holders)):
            if isinstance(source, str):
                return source
        raise UserError(f"{self.where} has no chat template. Add the model's chat_template.jinja.")

    def _text(self, turns: Sequence[Turn], plans: Sequence[ImagePlan], asks_for_answer: bool = False) -> str:
        """The rendered conversation. One image token stands for each long run of them, which saves tokenizing it."""
        if self.model == "hunyuan_vl" and turns[0].role != "system":
            turns = [Turn("system", ""), *turns]  # it is trained and prompted with an empty system turn
        first, *rest = self.template.render(turns, asks_for_answer).split(self.rule.token)
        if len(rest) != len(plans):
            raise BadRow(f"its text has the model's image token {self.rule.token} {len(rest)} times, not {len(plans)}")
        return first + "".join(plan.text + piece for plan, piece in zip(plans, rest, strict=True))

    def _token_count(self, text: str) -> int:
        (encoding,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return len(encoding)

    def count(self, turns: Sequence[Turn], plans: Sequence[ImagePlan], limit: int | None = None) -> int:
        """Raises `FarTooLong` for a huge text that is surely over `limit`. Tokenizing it whole would take gigabytes."""
        text = self._text(turns, plans)
        if limit is not None and len(text) > _PIECE_CHARACTERS:
            at_least = 0
            for start in range(0, len(text), _PIECE_CHARACTERS):
                at_least += self._token_count(text[start : start + _PIECE_CHARACTERS]) - _TOKENS_ADDED_BY_A_CUT
                if at_least > limit:
                    raise FarTooLong(f"it is too long: {len(text):,} characters, and the limit is {limit} tokens")
        return self._token_count(text) + sum(plan.runs * (plan.run - 1) for plan in plans)

    def encode_turns(self, turns: Sequence[Turn], plans: Sequence[ImagePlan]) -> Encoded:
        """If the user speaks last, the tokens end with the opening of an answer."""
        text = self._text(turns, plans, asks_for_answer=turns[-1].role == "user")
        tokens = self.encode(text, special_tokens=False)
        is_answer = np.zeros(len(tokens), bool)
        for asked, answered in self._answers(turns, plans, text):
            # A token that straddles the prompt and the answer belongs to the answer.
            start = len(os.path.commonprefix([self.encode(asked, special_tokens=False), tokens]))
            is_answer[start : len(self.encode(answered, special_tokens=False))] = True
        repeats = np.ones(len(tokens), int)
        repeats[np.equal(tokens, self.image_id)] = [plan.run for plan in plans for _ in range(plan.runs)]
        return Encoded(np.repeat(tokens, repeats), np.repeat(is_answer, repeats))

    def _answers(self, turns: Sequence[Turn], plans: Sequence[ImagePlan], text: str) -> Iterator[tuple[str, str]]:
        """For each answer: the text before it, and the text up to its end without trailing white space."""
        images = 0
        for index, turn in enumerate(turns):
            images += turn.images
            if turn.role == "assistant":
                asked = self._text(turns[:index], plans[:images], asks_for_answer=True)
                answered = self._text(turns[: index + 1], plans[:images])
                if not (answered.startswith(asked) and text.startswith(answered)):
                    raise BadRow("the chat template rewrites earlier turns, so its answers cannot be told apart")
                yield asked, answered.rstrip()

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=special_tokens).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True)

    def end_of_answer(self) -> int:
        """The token with which the template closes an answer."""
        encoded = self.encode_turns([Turn("user", "Which one?"), Turn("assistant", "That one.")], [])
        return int(encoded.tokens[encoded.is_answer][-1])

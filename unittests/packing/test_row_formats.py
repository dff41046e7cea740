"""Rows as LLaVA, ShareGPT and OpenAI write them, and images of more than 8 bits."""

import json

import numpy as np
import pytest
from PIL import Image

from paddle_embodied.packing.conversations import parse_conversation, parse_standard
from paddle_embodied.packing.image_rules import ImageLimits
from paddle_embodied.packing.images import load_image
from paddle_embodied.packing.lines import BadRow
from paddle_embodied.packing.processor import ChatProcessor, builtin_files
from paddle_embodied.packing.row_formats import standard_row


def sharegpt(*turns, **more):
    return {"conversations": [{"from": name, "value": text} for name, text in turns], **more}


def openai(*turns, **more):
    return {"messages": [{"role": name, "content": text} for name, text in turns], **more}


QUESTION, ANSWER = {"type": "text", "text": "\nWhich?"}, [{"type": "text", "text": "Red", "index": None}]
SAME_ROW = {
    "ours": sharegpt(("system", "Brief."), ("human", "<image>\nWhich?"), ("gpt", "Red"), image_path=["a.png"]),
    "LLaVA": sharegpt(("human", "<image>\nWhich?"), ("gpt", "Red"), image="a.png", system="Brief.", video=None),
    "no placeholder": sharegpt(("Human", "Which?"), ("GPT", "Red"), image=["a.png"], system="Brief.", tools="[]"),
    "LLaMA-Factory": openai(("user", "<image>\nWhich?"), ("assistant", "Red"), images=["a.png"], system="Brief."),
    "TRL": openai(
        ("system", "Brief."),
        ("user", [{"type": "image", "text": None, "index": 0}, QUESTION]),
        ("assistant", ANSWER),
        images=[{"path": "a.png", "bytes": None}],
    ),
    "Qwen": openai(
        ("system", "Brief."), ("user", [{"type": "image", "image": "a.png"}, QUESTION]), ("assistant", "Red")
    ),
    "OpenAI": openai(
        ("developer", "Brief."),
        ("user", [{"type": "image_url", "image_url": {"url": "file:///data/a.png"}}, QUESTION]),
        ("assistant", "Red"),
    ),
}


@pytest.mark.parametrize("layout", SAME_ROW)
def test_every_layout_means_the_same_in_a_file_and_in_a_pack(layout):
    for found in (
        parse_conversation(SAME_ROW[layout], "/data"),
        parse_standard(standard_row(SAME_ROW[layout], "/data"), ""),
    ):
        assert found.turns == (("system", "Brief."), ("user", "<image>\nWhich?"), ("assistant", "Red"))
        assert found.images == ("/data/a.png",)


def test_parts_may_take_the_listed_images_in_another_order():
    parts = [{"type": "image", "index": index} for index in (1, 0)]
    row = openai(("user", parts), ("assistant", "Yes"), images=["a", "b"])
    assert parse_conversation(row, "").images == ("b", "a")


TOOL = {"name": "weather", "parameters": {}}
CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("北京", "Oslo")]
TOOL_ROWS = {
    "ShareGPT": sharegpt(
        ("human", "Rain?"),
        ("function_call", json.dumps(CALLS)),
        *[("observation", "yes"), ("observation", "no"), ("gpt", "Partly.")],
        system="Brief.",
        tools=json.dumps([TOOL]),
    ),
    "OpenAI": openai(
        *[("system", "Brief."), ("user", "Rain?"), ("assistant", None)],
        *[("tool", "yes"), ("tool", "no"), ("assistant", "Partly.")],
        tools=[{"type": "function", "function": TOOL}],
    ),
}
TOOL_ROWS["OpenAI"]["messages"][2]["tool_calls"] = [
    {"id": "1", "type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}} for call in CALLS
]


@pytest.mark.parametrize("layout", TOOL_ROWS)
@pytest.mark.parametrize("template_has_tools", [False, True])
def test_tool_calls_are_trained_on_and_their_results_are_not(layout, template_has_tools):
    files = builtin_files("builtin")
    if template_has_tools:
        listing = "{% for tool in tools or [] %}Use {{ tool.function.name }}.{% endfor %}"
        files["chat_template.jinja"] = listing + files["chat_template.jinja"]
    processor = ChatProcessor(files, ImageLimits(), "test")
    turns = parse_standard(standard_row(TOOL_ROWS[layout], ""), "").turns
    encoded = processor.encode_turns(turns, [])
    assert processor.count(turns, []) == len(encoded.tokens)
    assert processor.decode(encoded.tokens[encoded.is_answer]) == (
        '<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>Partly.'
    )
    listed = f'Brief.\n\n<tools>\n{{"type": "function", "function": {json.dumps(TOOL)}}}\n</tools>'
    assert processor.decode(encoded.tokens[~encoded.is_answer]) == (
        ("Use weather.Brief." if template_has_tools else listed)
        + "Rain?<tool_response>\nyes\n</tool_response>\n<tool_response>\nno\n</tool_response>"
    )


EXCHANGE = ("user", "a"), ("assistant", "b")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (openai(("system", "One."), *EXCHANGE, system="Two."), "`system` and its system turn differ"),
        (openai(*EXCHANGE, videos=["a.mp4"]), "`videos`, which cannot be trained on"),
        (openai(*EXCHANGE, images=["https://example.com/a.png"]), "save the image"),
        (openai(*EXCHANGE, tools="search the web"), "`tools` must be JSON"),
        (openai(("user", [{"type": "input_audio"}]), EXCHANGE[1]), "part of type 'input_audio'"),
        (openai(("user", [{"type": "image", "image": "a"}]), EXCHANGE[1], images=["b"]), "lists other images"),
        (openai(("user", [{"type": "image", "index": 1}]), EXCHANGE[1], images=["b"]), "asks for image 1"),
        (openai(EXCHANGE[0], ("function_call", "{}")), "needs a `name`"),
        ({"messages": [{"role": "assistant", "content": "b", "weight": 0}]}, "asks not to be trained on"),
        ({"messages": [{"role": "assistant", "content": "b", "reasoning_content": "c"}]}, "`reasoning_content`"),
    ],
)
def test_what_cannot_be_honoured_is_named(row, message):
    with pytest.raises(BadRow, match=message):
        parse_conversation(row, "")


def test_a_wrong_value_anywhere_is_a_bad_row_or_harmless():
    def variants(value):
        yield from (None, 3, True, "", "x", [], [3], [[]], {}, {"type": []})
        if isinstance(value, dict):
            yield from ({**value, key: other} for key in value for other in variants(value[key]))
        if isinstance(value, list):
            for index, item in enumerate(value):
                yield from ([*value[:index], other, *value[index + 1 :]] for other in variants(item))

    refused = 0
    for row in (*SAME_ROW.values(), *TOOL_ROWS.values()):
        for variant in variants(row):
            try:
                parse_conversation(variant, "")
            except BadRow:
                refused += 1
    assert refused > 1000


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        *[(name, "<u2", 65535) for name in ("a.png", "a.tiff", "a.pgm")],
        *[("a.tiff", ">u2", 65535), ("a.tiff", "i4", 255), ("a.tiff", "i4", 10**6), ("a.tiff", "f4", 1)],
    ],
)
def test_a_deep_grey_ramp_loads_as_a_ramp(tmp_path, name, dtype, white):
    Image.fromarray(np.linspace(0, white, 256).astype(dtype)[None]).save(tmp_path / name)
    np.testing.assert_allclose(np.asarray(load_image(str(tmp_path / name)))[0, :, 1], np.arange(256), atol=1)

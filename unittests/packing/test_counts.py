import json
import zlib

import pytest
from PIL import Image, ImageFile

from paddle_embodied.core.errors import UserError
from paddle_embodied.packing.conversations import Turn, parse_conversation
from paddle_embodied.packing.image_rules import ImageLimits
from paddle_embodied.packing.images import image_size, load_image
from paddle_embodied.packing.lines import BadRow
from paddle_embodied.packing.processor import ChatProcessor
from unittests.packing.cases import STAND_INS, varied_samples, write_image, write_model
from unittests.parity import Reference

EXCHANGE = [Turn("user", "a"), Turn("assistant", "b")]


@pytest.fixture(scope="module")
def conversations(tmp_path_factory):
    return [parse_conversation(row, "") for row in varied_samples(tmp_path_factory.mktemp("images"))]


@pytest.mark.parametrize("model", STAND_INS)
def test_counts_and_tokens_match_transformers(conversations, tmp_path, model):
    reference = Reference("packing")
    processor = ChatProcessor.load(write_model(tmp_path, model, **reference.facts["changes"].get(model, {})))
    inputs = [(item.turns, [processor.rule.plan(*image_size(path)) for path in item.images]) for item in conversations]
    assert [processor.count(*item) for item in inputs] == reference[f"{model}/counts"].tolist()
    checksums = [zlib.crc32(processor.encode_turns(*item).tokens) for item in inputs]
    assert checksums == reference[f"{model}/checksums"].tolist()


def test_hunyuan_has_six_tokens_besides_its_parts(tmp_path):
    processor = ChatProcessor.load(write_model(tmp_path, "hunyuan_vl"))
    turns = [Turn("user", "<image>"), Turn("assistant", "")]
    counts = [processor.count(turns, [processor.rule.plan(*size)]) for size in [(224, 224), (480, 640), (1080, 1920)]]
    assert counts == [6 + 274, 6 + 317, 6 + 2076]
    with pytest.raises(BadRow, match="at most 200 times"):
        processor.rule.plan(10, 2001)


def test_limits_replace_the_folders_settings(tmp_path):
    folder = write_model(tmp_path, "qwen3_vl")
    assert ChatProcessor.load(folder, ImageLimits(64**2, 128**2)).rule.plan(640, 640).run == 16
    assert ChatProcessor.load(folder, ImageLimits(min_pixels=512**2)).rule.plan(64, 64).run == 256


def test_settings_and_template_may_sit_in_the_newer_and_older_files(tmp_path):
    before = ChatProcessor.load(write_model(tmp_path, "qwen3_vl"))
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": STAND_INS["qwen3_vl"]["images"]}))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": STAND_INS["qwen3_vl"]["template"]}))
    for name in ("preprocessor_config.json", "chat_template.jinja"):
        (tmp_path / name).unlink()
    after = ChatProcessor.load(tmp_path)
    assert (after.rule, after.count(EXCHANGE, [])) == (before.rule, before.count(EXCHANGE, []))


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_the_header_gives_the_upright_size(tmp_path, monkeypatch, kind, orientation):
    path = write_image(tmp_path / f"a.{kind}", 30, 50, orientation)
    upright = (50, 30) if orientation > 4 else (30, 50)
    assert load_image(path).size[::-1] == upright
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("The pixels were decoded."))
    assert image_size(path) == upright


def test_a_png_may_have_its_exif_last_and_a_jpeg_may_have_a_trailer(tmp_path):
    write_image(png := tmp_path / "a.png", 30, 50, orientation=6)
    data = png.read_bytes()
    start, end = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
    png.write_bytes(data[:start] + data[end:-12] + data[start:end] + data[-12:])
    assert image_size(str(png)) == (50, 30)
    Image.new("L", (50, 30)).save(jpeg := tmp_path / "a.jpg")
    jpeg.write_bytes(jpeg.read_bytes() + bytes(100))
    assert image_size(str(jpeg)) == (30, 50)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("chat_template.jinja", "{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("chat_template.jinja", "{% if %}", "is not valid"),
        ("chat_template.jinja", "nothing", "does not print the turns"),
        ("chat_template.jinja", None, "has no chat template"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "is not a tokenizer"),
        ("preprocessor_config.json", '{"processor_class": "LlavaProcessor"}', "holds a LlavaProcessor"),
        ("preprocessor_config.json", "{", "is not valid JSON"),
    ],
)
def test_a_faulty_model_folder_is_refused(tmp_path, name, text, message):
    file = write_model(tmp_path, "qwen3_vl") / name
    file.unlink() if text is None else file.write_text(text)
    with pytest.raises(UserError, match=message):
        ChatProcessor.load(tmp_path)


def test_a_template_that_takes_plain_answers_and_marks_them(tmp_path):
    (write_model(tmp_path, "qwen3_vl") / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content[0].text }}:"
        "{% else %}{% generation %}{{ m.content + eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
    )
    assert ChatProcessor.load(tmp_path).encode_turns(EXCHANGE, []).is_answer.tolist() == [False, False, True, True]

"""Model folders, images and conversations for the packing tests and the scripts that store their references.

The folders are stand-ins: the published image settings and prompt formats, with a small tokenizer.
"""

import json

import numpy as np
from PIL import Image

from paddle_embodied.packing.processor import byte_tokenizer
from unittests.named_values import named_rng

MERGES = [("Ċ", "Ċ"), ("Ġ", "Ġ"), ("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("e", "r"), ("Ġ", "a"), ("o", "n")]
WORDS = [
    "the",
    "table",
    "in",
    "order",
    "on",
    "a",
    "page",
    "提取",
    "文档",
    "é",
    "😀",
    "12.50",
    "  7",
    "\n",
    "\n\n",
    "<td>",
    "{{x}}",
]
SIZES = [(224, 224), (480, 640), (1080, 1920), (2300, 2000), (1, 1), (20, 3900), (513, 511), (48, 80), (1025, 256)]
DISTRIBUTIONS = {  # of lengths, for packs of 20480
    "log-normal": lambda rng, count: rng.lognormal(np.log(3000), 0.6, count).astype(int).clip(1, 20480),
    "uniform 3000-6000": lambda rng, count: rng.integers(3000, 6001, count),
    "uniform 300-1500": lambda rng, count: rng.integers(300, 1501, count),
    "uniform 300-16000": lambda rng, count: rng.integers(300, 16001, count),
    "uniform 3100-5700": lambda rng, count: rng.integers(3100, 5701, count),
    "uniform 1500-2500": lambda rng, count: rng.integers(1500, 2501, count),
    "uniform 2500-4000": lambda rng, count: rng.integers(2500, 4001, count),
    "uniform 5000-9000": lambda rng, count: rng.integers(5000, 9001, count),
    "normal 4500": lambda rng, count: rng.normal(4500, 400, count).astype(int),
    "three page sizes": lambda rng, count: rng.choice([1100, 4200, 6500], count) + rng.geometric(1 / 300, count),
}


def hunyuan(number):
    return f"<｜hy_place▁holder▁no▁{number}｜>"


def _parts(image):
    return (
        "{% for part in message['content'] %}{% if part['type'] == 'image' %}" + image + "{% else %}{{ part['text'] }}"
        "{% endif %}{% endfor %}"
    )


_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
STAND_INS = {
    "hunyuan_vl": {
        "names": {
            "bos_token": "<｜hy_begin▁of▁sentence｜>",
            "eos_token": "<｜hy_Assistant｜>",
            "pad_token": "<｜hy_▁pad▁｜>",
        },
        "extra": {"image_token": hunyuan(102), "image_start_token": hunyuan(100), "image_end_token": hunyuan(101)},
        "others": [hunyuan(3), "<｜hy_User｜>"],
        "template": "{{ bos_token }}{% for message in messages %}{% if message['content'] is string %}"
        "{{ message['content'] }}{% else %}" + _parts(hunyuan(100) + hunyuan(102) + hunyuan(101)) + "{% endif %}"
        "{{ {'system': '" + hunyuan(3) + "', 'user': '<｜hy_User｜>', 'assistant': eos_token}[message['role']] }}"
        "{% endfor %}",
        "images": {
            "processor_class": "HunYuanVLProcessor",
            "image_processor_type": "HunYuanVLImageProcessor",
            "min_pixels": 512**2,
            "max_pixels": 2048**2,
            "patch_size": 16,
            "merge_size": 2,
        },
    },
    "qwen3_vl": {
        "names": {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
        "extra": {},
        "others": ["<|im_start|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"],
        "template": "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
        + _parts("<|vision_start|><|image_pad|><|vision_end|>")
        + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
        "images": {
            "processor_class": "Qwen3VLProcessor",
            "image_processor_type": "Qwen2VLImageProcessor",
            "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
            "patch_size": 16,
            "merge_size": 2,
            **_HALVES,
        },
    },
    "smolvlm": {
        "names": {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"},
        "extra": {},
        "others": ["<image>", "<fake_token_around_image>", "<global-img>", *_TILES],
        "template": "<|im_start|>{% for message in messages %}{{ message['role'] | capitalize }}"
        "{{ ':' if message['content'][0]['type'] == 'image' else ': ' }}" + _parts("<image>") + "<end_of_utterance>\n"
        "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}",
        "images": {
            "processor_class": "SmolVLMProcessor",
            "image_processor_type": "SmolVLMImageProcessor",
            "size": {"longest_edge": 2048},
            "max_image_size": {"longest_edge": 512},
            "resample": 1,
            **_HALVES,
        },
        "processor": {"image_seq_len": 64},
    },
}
TINY = {  # image settings that fit vlm_tiny and vlm_qwen3_vl_tiny
    "smolvlm": {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 4},
    "qwen3_vl": {"size": {"shortest_edge": 32**2, "longest_edge": 64**2}, "patch_size": 8},
}


def write_model(folder, model, **changes):
    case = STAND_INS[model]
    special = [*case["names"].values(), *case["extra"].values(), *case["others"]]
    processor = {key: changes.pop(key, value) for key, value in case.get("processor", {}).items()}
    tokens = {"tokenizer_class": "PreTrainedTokenizerFast", **case["names"], "extra_special_tokens": case["extra"]}
    files = {
        "tokenizer.json": byte_tokenizer(special, MERGES),
        "tokenizer_config.json": json.dumps(tokens),
        "preprocessor_config.json": json.dumps(case["images"] | changes),
        "processor_config.json": json.dumps(processor),
        "chat_template.jinja": case["template"],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def write_image(path, height, width, orientation=1, mode="RGB"):
    """Smooth random colours. The EXIF orientations 5 to 8 swap the sides."""
    cells = named_rng(path.name).integers(0, 256, (6, 6, 4), dtype=np.uint8)
    image = Image.fromarray(cells).convert(mode).resize((width, height), Image.Resampling.BILINEAR)
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(path, **({"exif": exif} if orientation > 1 else {}), compress_level=1)
    return str(path)


def sample(*texts, images=(), system=None):
    turns = [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]
    opening = [] if system is None else [{"from": "system", "value": system}]
    return {"image_path": list(images), "conversations": opening + turns}


def varied_samples(folder, count=200):
    """One to four exchanges and up to three images, in several formats, sizes and orientations."""
    rng = named_rng("varied")
    sizes = [*SIZES, *rng.integers(30, 1000, (15, 2)).tolist()]
    kinds = ["jpg", "jpg", "jpg", "jpg", "png", "webp", "tiff", "png"]
    images = [write_image(folder / f"{n}.{kinds[n % 8]}", *size, 1 + 3 * n % 7) for n, size in enumerate(sizes)]

    def text(most):
        return " ".join(rng.choice(WORDS, rng.integers(most)))

    samples = []
    for _ in range(count):
        texts = [text(60 if turn % 2 else 12) for turn in range(2 * rng.choice([1, 1, 2, 4]))]
        chosen = rng.choice(images, rng.choice([0, 1, 1, 1, 1, 2, 3])).tolist()
        for turn in 2 * rng.integers(len(texts) // 2, size=len(chosen)):
            texts[turn] = rng.choice(["<image>\n%s", "<image>%s", "%s <image> and"]) % texts[turn]
        samples.append(sample(*texts, images=chosen, system=text(8) if rng.random() < 0.2 else None))
    return samples


def model_samples(folder):
    """Two images and two exchanges; no image; a transparent image after a system turn."""
    wide, turned = write_image(folder / "wide.png", 30, 70), write_image(folder / "turned.png", 40, 90, orientation=6)
    clear = write_image(folder / "clear.png", 50, 47, mode="RGBA")
    return [
        sample("<image>\nWhat is on the page?", "a table", "And in <image>?", "提取 the order", images=[wide, turned]),
        sample("Count to three.", "1, 2, 3"),
        sample("<image>Read it.", "the end", images=[clear], system="Be brief."),
    ]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]

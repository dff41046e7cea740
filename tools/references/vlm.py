"""Stores what transformers' SmolVLM and Qwen3-VL compute at a tiny size, one conversation at a time.

With a folder as argument, loads that export of vlm_tiny or vlm_qwen3_vl_tiny strictly instead.
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from chat_inputs import inputs, open_processor
from common import gradients, randomise, shapes, store

from unittests.packing.cases import TINY, model_samples, write_model


def decoder(layers: int, width: int, heads: int, key_heads: int, head_size: int, mlp: int, vocab: int) -> dict:
    names = (
        "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim intermediate_size vocab_size"
    )
    return dict(zip(names.split(), (layers, width, heads, key_heads, head_size, mlp, vocab), strict=True))


def smolvlm(language: tuple, vision: tuple, shuffle: int, ids: dict) -> torch.nn.Module:
    names = "num_hidden_layers hidden_size num_attention_heads intermediate_size patch_size image_size"
    config = transformers.SmolVLMConfig(
        text_config={"model_type": "llama", **decoder(*language), "rope_theta": 1e5, "rms_norm_eps": 1e-5},
        vision_config=dict(zip(names.split(), vision, strict=True)),
        scale_factor=shuffle,
        image_token_id=ids.get("<image>", 0),
        pad_token_id=None,
        tie_word_embeddings=False,
    )
    return transformers.SmolVLMForConditionalGeneration(config)


def qwen3_vl(language: tuple, vision: tuple, sections: list[int], ids: dict) -> torch.nn.Module:
    names = "depth hidden_size num_heads intermediate_size patch_size num_position_embeddings deepstack_visual_indexes"
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections, "mrope_interleaved": True}
    config = transformers.Qwen3VLConfig(
        text_config={**decoder(*language), "rope_parameters": rope},
        vision_config={**dict(zip(names.split(), vision, strict=True)), "out_hidden_size": language[1]},
        image_token_id=ids.get("<|image_pad|>", 0),
        tie_word_embeddings=True,
    )
    return transformers.Qwen3VLForConditionalGeneration(config)


MODELS = {  # the builder, the vision sizes of the tiny config, and the published sizes
    "smolvlm": (
        smolvlm,
        ((2, 32, 2, 64, 8, 32), 2),
        ((30, 576, 9, 3, 64, 1536, 49280), (12, 768, 12, 3072, 16, 512), 4),
    ),
    "qwen3_vl": (
        qwen3_vl,
        ((2, 32, 2, 64, 8, 36, [0]), [4, 2, 2]),
        ((28, 2048, 16, 8, 128, 6144, 151936), (24, 1024, 16, 4096, 16, 2304, [5, 11, 17]), [24, 20, 20]),
    ),
}
TINY_LANGUAGE, TEST_LANGUAGE = (2, 64, 4, 2, 16, 128, 512), (2, 24, 4, 2, 16, 32, 320)


def labels_of(processor: transformers.ProcessorMixin, row: dict, tokens: torch.Tensor) -> torch.Tensor:
    """Each answer runs from the end of the prompt that asks for it to the next end-of-turn token."""
    labels = torch.full_like(tokens, -100)
    for index, turn in enumerate(row["conversations"]):
        if turn["from"] == "gpt":
            start = inputs(processor, row, index)["input_ids"].shape[1]
            end = tokens.tolist().index(processor.tokenizer.eos_token_id, start) + 1
            labels[start:end] = tokens[start:end]
    return labels


def record(name: str, folder: Path) -> None:
    build, tiny, published = MODELS[name]
    processor = open_processor(write_model(folder / name, name, **TINY[name]), "pil")
    model = build(TEST_LANGUAGE, *tiny, processor.tokenizer.get_vocab()).eval()
    recipe, rows, total, labels = randomise(model), model_samples(folder), 0, []
    for row in rows:
        given = inputs(processor, row)
        labels.append(labels_of(processor, row, given["input_ids"][0])[1:])
        total += torch.nn.functional.cross_entropy(model(**given).logits[0, :-1], labels[-1], reduction="sum")
    targets = torch.cat(labels)[torch.cat(labels) >= 0]
    (total / len(targets)).backward()
    prompt = inputs(processor, rows[0], 3)
    generated = model.generate(**prompt, max_new_tokens=12, do_sample=False, eos_token_id=[-1], pad_token_id=0)
    arrays = {"loss": total / len(targets), "targets": targets, "generated": generated[0, -12:], **gradients(model)}
    with torch.device("meta"):
        published_shapes = shapes(build(*published, {}))
    store(f"vlm_{name}", arrays, weights=recipe, shapes=shapes(model), published=published_shapes)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        from safetensors.torch import load_file

        weights = load_file(Path(sys.argv[1]) / "model.safetensors")
        build, tiny, _ = MODELS["qwen3_vl" if "model.visual.pos_embed.weight" in weights else "smolvlm"]
        print(build(TINY_LANGUAGE, *tiny, {}).load_state_dict(weights, strict=True))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for model_name in MODELS:
                record(model_name, Path(scratch))

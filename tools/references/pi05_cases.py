"""What the scripts that write and load π0.5 and π0 folders share: the sizes, and the checks of what was loaded."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch
from common import ROOT, randomise
from safetensors.torch import load_file

from unittests.models.pi05_robots import largest_error

PUBLISHED = ROOT / "unittests" / "published"
# The heads are the published ones, because no upstream folder states them.
TINY = {
    "vision": {"layers": 2, "width": 32, "heads": 16, "mlp": 24},
    "language": {"layers": 2, "width": 24, "heads": 8, "key_heads": 1, "head_size": 4, "mlp": 40},
    "expert_width": 16,
    "expert_mlp": 20,
    "vocab_size": 400,
}


def gemma_sizes(sizes: dict) -> dict[str, tuple[int, ...]]:
    """For each variant, the arguments of the upstreams' Gemma config."""
    language = sizes["language"]
    heads = (language["heads"], language["key_heads"], language["head_size"])
    return {
        "gemma_2b": (language["width"], language["layers"], language["mlp"], *heads),
        "gemma_300m": (sizes["expert_width"], language["layers"], sizes["expert_mlp"], *heads),
    }


@contextlib.contextmanager
def smaller_backbones(module: ModuleType, vlm_class: str, expert_class: str, sizes: dict) -> Iterator[None]:
    """The vision tower's sizes and the vocabulary are constants upstream, so the two constructors are wrapped."""
    make_vlm, make_expert, vision = getattr(module, vlm_class), getattr(module, expert_class), sizes["vision"]

    def vlm(config):
        tower = config.vision_config
        tower.hidden_size, tower.intermediate_size = vision["width"], vision["mlp"]
        tower.num_hidden_layers, tower.num_attention_heads = vision["layers"], vision["heads"]
        tower.projection_dim, config.text_config.vocab_size = config.text_config.hidden_size, sizes["vocab_size"]
        return make_vlm(config=config)

    def expert(config):
        config.vocab_size = sizes["vocab_size"]
        return make_expert(config=config)

    with patch.multiple(module, **{vlm_class: vlm, expert_class: expert}):
        yield


@torch.no_grad()
def randomise_in_bfloat16(model: torch.nn.Module) -> None:
    """Stores the weights in half the space. Buffers, such as the rotary frequencies, keep their precision."""
    randomise(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()


def require_all_loaded(model: torch.nn.Module, folder: Path) -> None:
    """Every parameter holds a tensor of the file, so none was left at its random start."""
    stored = load_file(folder / "model.safetensors")
    for name, parameter in model.named_parameters():
        tied = name.replace("model.language_model.embed_tokens", "lm_head")
        tensor = stored[name] if name in stored else stored[tied]
        assert torch.equal(parameter, tensor.to(parameter.dtype)), f"{name} was not loaded"


def check_export(folder: Path, load: Callable[[dict], Callable]) -> None:
    """`load(sizes)` is the upstream's loader. Our own policy's actions lie beside the folder."""
    ours = folder.with_suffix(".json")
    error = largest_error(ours, load(json.loads(ours.read_text())["sizes"]))
    print(f"{folder.name}: every tensor was loaded, and the actions differ from ours by at most {error:.1e}")
    assert error <= 1e-4

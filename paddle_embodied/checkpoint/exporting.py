"""Writes whole tensors: a model in our layout or its authors', or its adapters in PEFT's."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

from paddle_embodied.checkpoint.weights import Weights
from paddle_embodied.core.config import TrainingConfig
from paddle_embodied.core.files import write_json
from paddle_embodied.core.weights import WeightMap

SHARD_BYTES = 5 * 10**9
Tensors = Iterable[tuple[str, np.ndarray]]


def _save(tensors: dict[str, np.ndarray], path: Path) -> None:
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})  # transformers asks for this mark
    path.chmod(path.parent.stat().st_mode & 0o666)


def write_model(folder: Path, tensors: Tensors, shard_bytes: int = SHARD_BYTES) -> None:
    """`model.safetensors`, or shards and an index. One shard is in memory at a time."""
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        _save(held, folder / f"shard-{len(shards)}")
        shards.append(list(held))
        held.clear()

    for name, array in tensors:
        if held and sum(item.nbytes for item in held.values()) + array.nbytes > shard_bytes:
            flush()
        held[name], total = array, total + array.nbytes
    flush()
    numbered = [f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors" for index in range(len(shards))]
    for index, file in enumerate(numbered):
        (folder / f"shard-{index}").rename(folder / (file if len(shards) > 1 else "model.safetensors"))
    if len(shards) > 1:
        files = {name: file for file, names in zip(numbered, shards, strict=True) for name in names}
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})


def upstream_tensors(read: Callable[[str], np.ndarray], mapping: WeightMap) -> Iterator[tuple[str, np.ndarray]]:
    for name, upstream in mapping.tensors.items():
        array = upstream.from_ours(read(name))
        yield upstream.names[0], array
        yield from ((alias, array) for alias, source in mapping.tied.items() if source == upstream.names[0])
    yield from ((name, np.zeros(shape, np.float32)) for name, shape in mapping.unused.items())


def write_adapter(
    folder: Path, weights: Weights, trained: Iterable[str], mapping: WeightMap, config: TrainingConfig
) -> None:
    """`trained` names the adapters' tensors and those trained in full."""
    tensors, targets, in_full = {}, set(), set()
    for name in trained:
        layer, _, factor = name.partition(".lora.")
        if factor:
            module = mapping.tensors[f"{layer}.weight"].names[0].removesuffix(".weight")
            tensors[f"base_model.model.{module}.lora_{factor}.weight"] = np.ascontiguousarray(weights.read(name).T)
            targets.add(module)
        else:
            upstream = mapping.tensors[name]
            tensors[f"base_model.model.{upstream.names[0]}"] = upstream.from_ours(weights.read(name))
            in_full |= set() if name.endswith(".bias") else {upstream.names[0].removesuffix(".weight")}
    folder.mkdir()
    _save(tensors, folder / "adapter_model.safetensors")
    settings = {
        "peft_type": "LORA",
        "base_model_name_or_path": config.pretrained_checkpoint,
        "r": config.lora_r,
        "lora_alpha": config.lora_alpha,
        "lora_dropout": config.lora_dropout,
        "bias": config.lora_bias,
        "target_modules": sorted(targets),
        "modules_to_save": sorted(in_full) or None,
    }
    write_json(folder / "adapter_config.json", settings)

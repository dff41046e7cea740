"""Measures the memory and CPU time of reading an Orbax checkpoint of π0's published size, tensor by tensor.

    python tools/benchmarks/orbax_memory.py FOLDER

It first writes 13 GB of random float32 weights there, in chunks of up to 2 GiB as Orbax does, unless they exist.
"""

import json
import math
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tensorstore

from paddle_embodied.api.origin import open_origin
from paddle_embodied.api.policies import build_lazily, match_whole
from paddle_embodied.core.sample import Robot
from paddle_embodied.models.pi0 import Pi0, Pi0Config


def published_shapes() -> dict[str, tuple[int, ...]]:
    block, llm = "PaliGemma.img.Transformer.encoderblock", "PaliGemma.llm"
    attention = f"{block}.MultiHeadDotProductAttention_0"
    kernels = {  # each with the number of last axes that its bias has
        "PaliGemma.img.embedding": ((14, 14, 3, 1152), 1),
        "PaliGemma.img.head": ((1152, 2048), 1),
        f"{block}.MlpBlock_0.Dense_0": ((27, 1152, 4304), 1),
        f"{block}.MlpBlock_0.Dense_1": ((27, 4304, 1152), 1),
        **{f"{attention}.{part}": ((27, 1152, 16, 72), 2) for part in ("query", "key", "value")},
        f"{attention}.out": ((27, 16, 72, 1152), 1),
        **dict.fromkeys(("state_proj", "action_in_proj"), ((32, 1024), 1)),
        "action_time_mlp_in": ((2048, 1024), 1),
        "action_time_mlp_out": ((1024, 1024), 1),
        "action_out_proj": ((1024, 32), 1),
    }
    shapes = {"PaliGemma.img.pos_embedding": (1, 256, 1152), f"{llm}.embedder.input_embedding": (257_152, 2048)}
    for name, (shape, axes) in kernels.items():
        shapes |= {f"{name}.kernel": shape, f"{name}.bias": (27,) * name.startswith(block) + shape[-axes:]}
    for part in ("scale", "bias"):
        shapes |= {f"{block}.LayerNorm_{number}.{part}": (27, 1152) for number in range(2)}
        shapes[f"PaliGemma.img.Transformer.encoder_norm.{part}"] = (1152,)
    for suffix, width, mlp in (("", 2048, 16_384), ("_1", 1024, 4096)):
        layer = {
            "attn.q_einsum{}.w": (8, width, 256),
            "attn.kv_einsum{}.w": (2, 1, width, 256),
            "attn.attn_vec_einsum{}.w": (8, 256, width),
            "mlp{}.gating_einsum": (2, width, mlp),
            "mlp{}.linear": (mlp, width),
            "pre_attention_norm{}.scale": (width,),
            "pre_ffw_norm{}.scale": (width,),
        }
        shapes |= {f"{llm}.layers.{name.format(suffix)}": (18, *shape) for name, shape in layer.items()}
        shapes[f"{llm}.final_norm{suffix}.scale"] = (width,)
    return {f"params.{name}": shape for name, shape in shapes.items()}


def write(params: Path) -> None:
    shapes, values = published_shapes(), np.random.default_rng(0).standard_normal(2**24, np.float32)
    for name, shape in shapes.items():
        parts = 2 ** max(0, math.ceil(math.log2(4 * math.prod(shape) / 2**31)))
        chunk = (*shape[:-1], shape[-1] // parts)
        store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{params}/"}, "path": name}
        metadata = {"shape": shape, "chunks": chunk, "dtype": "<f4", "compressor": {"id": "zstd", "level": 1}}
        array = tensorstore.open({"driver": "zarr", "kvstore": store, "metadata": metadata}, create=True).result()
        for start in range(0, shape[-1], chunk[-1]):
            array[..., start : start + chunk[-1]] = np.resize(values, chunk)
    (params / "_METADATA").write_text(json.dumps({"tree_metadata": {str(tuple(n.split("."))): {} for n in shapes}}))


def peak_bytes() -> int:
    """`getrusage` would count the parent's peak too."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(folder: Path) -> None:
    family = Pi0(Pi0Config(), [Robot("arm", {"top": (224, 224)}, 8, 7, 10.0)])
    policy = build_lazily(family)
    matched = match_whole(open_origin(folder, "policy"), policy, family)
    before, start = peak_bytes(), time.process_time()
    total = sum(matched.read(name).nbytes for name, _ in policy.named_parameters())
    rise = peak_bytes() - before
    largest = 4 * max(map(math.prod, published_shapes().values()))
    print(f"Read {total / 1e9:.1f} GB in {time.process_time() - start:.0f} CPU-seconds.")
    print(f"The peak memory rose by {rise / 1e9:.2f} GB. The largest array has {largest / 1e9:.2f} GB.")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    if (folder / "params" / "_METADATA").exists():
        measure(folder)
    else:
        write(folder / "params")
        subprocess.run([sys.executable, *sys.argv], check=True)  # a new process, since the peak never falls

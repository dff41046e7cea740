"""LeRobot's side of `accelerator.py`. Its kernels run on meta tensors, and go through our cost model.

Masks and indices are really computed, since its code branches on them. It gets what a GPU would give it: bfloat16,
TF32 for what stays in float32, fused attention, and the fused AdamW. It is not compiled.
"""

import json
import math
import sys
from typing import Any
from unittest.mock import patch

import cost_model
import theirs
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_SMALL = 1 << 16
_FREE = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh")
_WRITE_ONLY = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "fill_", "zero_")
_GATHERS = ("embedding", "index", "index_select", "gather")


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [item for item in tree_leaves(tree) if isinstance(item, torch.Tensor)]


def _bytes(tree: Any) -> int:
    """A broadcast axis is read once."""
    counts = ((item, zip(item.shape, item.stride(), strict=True)) for item in _tensors(tree))
    return sum(item.element_size() * math.prod(size for size, stride in axes if stride) for item, axes in counts)


def _like(x: Any, device: str) -> Any:
    if not isinstance(x, torch.Tensor):
        return torch.device(device) if isinstance(x, torch.device) else x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


class Tracer(TorchDispatchMode):
    """A large floating-point result gets memory that is never touched."""

    def __init__(self, gpu: cost_model.Gpu) -> None:
        super().__init__()
        self.gpu, self.kernels, self.is_noting = gpu, list[cost_model.Kernel](), False

    def __torch_dispatch__(self, operation: Any, _: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if operation.is_view or name in _FREE:
            return operation(*args, **kwargs)
        result = self._result(operation, args, kwargs)
        if self.is_noting and _tensors(result):
            self.kernels += self._kernels(name, args, result)
        return result

    def _result(self, operation: Any, args: tuple, kwargs: dict) -> Any:
        read = [item for item in _tensors((args, kwargs)) if item.is_floating_point()]
        if torch.Tag.dynamic_output_shape in operation.tags and operation is torch.ops.aten.index.Tensor:
            indices = [item for index in args[1] for item in _as_numbers(index)]
            args = args[0], indices
        elif {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operation.tags):
            return operation(*args, **kwargs)
        if operation is torch.ops.aten._sample_dirichlet.default:  # which has no meta kernel
            return operation(*args, **kwargs)
        on_meta = tree_map(lambda x: _like(x, "meta"), (args, kwargs))
        with torch.device("meta"):
            shaped = operation(*on_meta[0], **on_meta[1] | ({"device": "meta"} if "device" in kwargs else {}))
        if all(item.numel() <= _SMALL for item in (*read, *_tensors(shaped)) if item.is_floating_point()):
            return operation(*args, **kwargs)
        if operation._schema.is_mutable:
            return args[0] if _tensors(shaped) else None
        made = tree_map(lambda x: _like(x, "cpu"), shaped)
        for item in _tensors(made):
            if item.numel() <= _SMALL:  # the host may read it
                item.fill_(1)
        return made

    def _kernels(self, name: str, args: tuple, result: Any) -> list[cost_model.Kernel]:
        gpu, traffic = self.gpu, _bytes((args, result))
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            dtype = "bfloat16" if result.dtype == torch.bfloat16 else "tf32"
            flops = 2 * result.numel() * _tensors(args)[-1].shape[-2]
            return [cost_model.product(gpu, f"product in {dtype}", traffic, flops, dtype)]
        if name in ("convolution", "convolution_backward"):
            y, weight, count = (result, args[1], 1) if name == "convolution" else (args[0], args[2], sum(args[-1][:2]))
            flops = 2 * count * y.numel() * weight[0].numel()
            return [cost_model.convolution(gpu, "convolution", traffic, flops, y.dtype == torch.bfloat16)]
        if name in _WRITE_ONLY or name in _GATHERS:
            traffic = _bytes(result) * (1 + (name in _GATHERS))
        elif name == "copy_":
            traffic = _bytes(args)
        return [cost_model.element_wise(gpu, name, traffic)]

    def attention(self, query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **options: Any) -> Any:
        """PyTorch's kernels compute the pairs that a mask hides, but FlexAttention's skips them."""
        sequences, heads, queries, size = query.shape
        pairs = sequences * queries * key.shape[2] // (1 + options.get("is_causal", False))
        if attn_mask is not None and attn_mask.ndim == 2 and attn_mask.dtype == torch.bool:
            pairs = sequences * int(attn_mask.sum())
        traffic, tracer = 2 * (2 * query.numel() + 2 * key.numel()), self

        class Attention(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
                ctx.kinds = [(item.shape, item.dtype) for item in inputs]
                tracer.kernels.append(cost_model.attention(tracer.gpu, traffic, pairs, heads, size, sequences, queries))
                dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else value.dtype
                return torch.empty(sequences, queries, heads, value.shape[3], dtype=dtype).transpose(1, 2)

            @staticmethod
            def backward(ctx: Any, _: torch.Tensor) -> tuple:
                tracer.kernels.append(cost_model.attention_backward(tracer.gpu, 2 * traffic, pairs, heads, size))
                return tuple(torch.empty(b, n, h, d, dtype=dtype).transpose(1, 2) for (b, h, n, d), dtype in ctx.kinds)

        return Attention.apply(query, key, value)


def _as_numbers(index: torch.Tensor | None) -> tuple:
    return index.nonzero(as_tuple=True) if index is not None and index.dtype == torch.bool else (index,)


def in_recommended_type(policy: torch.nn.Module, family: str) -> None:
    """GR00T, X-VLA and Cosmos3 keep float32 weights under autocast. SmolVLA's backbone comes in bfloat16."""
    if family == "pi05":
        policy.model.paligemma_with_expert.to_bfloat16_for_selected_params(torch.bfloat16)
    elif family == "smolvla":
        policy.model.vlm_with_expert.to(torch.bfloat16)
    elif family in ("fastwam", "lingbot_va"):
        for part in (policy, *getattr(policy, "_frozen", {}).values()):
            if isinstance(part, torch.nn.Module):
                part.to(torch.bfloat16)


def optimizer_kernels(gpu: cost_model.Gpu, parameters: list[torch.Tensor], shards: int) -> list[cost_model.Kernel]:
    """The norm, the clipping and AdamW, each over all tensors at once. Its state has the weights' own type."""
    size = _bytes(parameters) // shards
    passes = {"foreach_norm": 1, "foreach_mul": 2, "fused_adamw": 7}
    return [
        cost_model.element_wise(gpu, name, count * size, -(-len(parameters) // 36)) for name, count in passes.items()
    ]


def main(job: dict) -> dict:
    tracer = Tracer(cost_model.GPUS[job["gpu"]])
    with tracer, patch.object(torch.nn.functional, "scaled_dot_product_attention", tracer.attention):
        case = getattr(theirs, job["family"])(job, job["model"], len(job["text_lengths"]))
        in_recommended_type(case.policy, job["family"])
        case.policy.train(job["mode"] == "train")
        tracer.kernels, tracer.is_noting = [], True
        with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(job["mode"] == "train"):
            result = case.loss() if job["mode"] == "train" else case.predict()
        if job["mode"] == "train":
            result.backward()
    trained = [item for item in case.policy.parameters() if item.grad is not None]
    tracer.kernels += optimizer_kernels(tracer.gpu, trained, job["ranks"]) if trained else []
    return cost_model.summary(tracer.kernels) | {"trained": sum(item.numel() for item in trained)}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))

"""UMT5's encoder: the frozen text encoder of the Wan models. Its sizes and tokens are in `umt5_inputs`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied.backbones.umt5_inputs import BUCKETS, Umt5Size, distance_buckets
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.nn.layers import Embedding, GatedMLP, Linear, RMSNorm
from paddle_embodied.nn.naming import Renames, upstream_names
from paddle_embodied.ops.arrays import to_tensor

# From our names, with or without a path in front of them, to each layout's.
WAN_NAMES: Renames = [
    (r"\battn\.position_bias", "pos_embedding.embedding"),
    (r"\bffn\.gate_proj", "ffn.gate.0"),
    (r"\bffn\.up_proj", "ffn.fc1"),
    (r"\bffn\.down_proj", "ffn.fc2"),
]
TRANSFORMERS_NAMES: Renames = [
    (r"\btoken_embedding", "shared"),
    (r"\bnorm\.weight", "encoder.final_layer_norm.weight"),
    (r"\bblocks\.", "encoder.block."),
    (r"\.norm1\.", ".layer.0.layer_norm."),
    (r"\.norm2\.", ".layer.1.layer_norm."),
    (r"\.position_bias\.", ".relative_attention_bias."),
    (r"\.attn\.", ".layer.0.SelfAttention."),
    (r"\.ffn\.gate_proj", ".layer.1.DenseReluDense.wi_0"),
    (r"\.ffn\.up_proj", ".layer.1.DenseReluDense.wi_1"),
    (r"\.ffn\.down_proj", ".layer.1.DenseReluDense.wo"),
]


class Pairs(NamedTuple):
    """Of a query and a key, in prompts that are padded to one length."""

    buckets: Tensor  # [length, length]
    padding: Tensor  # [prompts, 1, 1, length]: what hides the keys past a prompt's end


class Umt5Attention(nn.Layer):
    """Scores are not scaled, and get a learnt bias by distance. `ops.attention` has no bias for pairs of tokens."""

    def __init__(self, size: Umt5Size) -> None:
        super().__init__()
        inner, self.head_size = size.heads * size.head_size, size.head_size
        self.q = Linear(size.width, inner, bias=False, std=(size.width * size.head_size) ** -0.5)
        self.k, self.v = (Linear(size.width, inner, bias=False, std=size.width**-0.5) for _ in range(2))
        self.o = Linear(inner, size.width, bias=False, std=inner**-0.5)
        self.position_bias = Embedding(BUCKETS, size.heads, std=1.0)

    def forward(self, x: Tensor, pairs: Pairs) -> Tensor:
        shape = [pairs.padding.shape[0], pairs.buckets.shape[0], -1, self.head_size]
        q, k, v = (project(x).reshape(shape).transpose([0, 2, 1, 3]) for project in (self.q, self.k, self.v))
        scores = paddle.matmul(q, k, transpose_y=True).astype("float32")
        weights = nn.functional.softmax(scores + self.position_bias(pairs.buckets).transpose([2, 0, 1]) + pairs.padding)
        return self.o(paddle.matmul(weights.astype(v.dtype), v).transpose([0, 2, 1, 3]).reshape([x.shape[0], -1]))


class Umt5Layer(nn.Layer):
    def __init__(self, size: Umt5Size) -> None:
        super().__init__()
        self.norm1 = RMSNorm(size.width)
        self.attn = Umt5Attention(size)
        self.norm2 = RMSNorm(size.width)
        self.ffn = GatedMLP(size.width, size.mlp, "gelu_tanh")

    def forward(self, x: Tensor, pairs: Pairs) -> Tensor:
        x = x + self.attn(self.norm1(x), pairs)
        return self.ffn(self.norm2(x), residual=x)


class Umt5Encoder(nn.Layer):
    def __init__(self, size: Umt5Size) -> None:
        super().__init__()
        self.token_embedding = Embedding(size.vocab_size, size.width, std=1.0)
        self.blocks = nn.LayerList(Umt5Layer(size) for _ in range(size.layers))
        self.norm = RMSNorm(size.width)

    def forward(self, tokens: Tensor, lengths: Sequence[int]) -> Tensor:
        """[tokens, width] for unpadded prompts laid end to end. Wan's DiT sees zeros in place of the padding."""
        is_real = np.arange(max(lengths)) < np.array(lengths)[:, None]
        padding = np.where(is_real, 0, -1e9).astype(np.float32)[:, None, None]
        pairs = Pairs(to_tensor(distance_buckets(max(lengths))), to_tensor(padding))
        x = self.token_embedding(paddle.gather(tokens, to_tensor(is_real.cumsum() - 1)))
        for block in self.blocks:
            x = block(x, pairs)
        return paddle.gather(self.norm(x), to_tensor(np.flatnonzero(is_real)))


def weight_map(encoder: Umt5Encoder) -> WeightMap:
    """For a file with the encoder alone, under the names of transformers, which are exported, or Wan's."""
    return WeightMap(upstream_names(encoder, TRANSFORMERS_NAMES, WAN_NAMES), ignored=(r"encoder\.embed_tokens\..*",))

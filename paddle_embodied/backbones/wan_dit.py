"""Wan's video transformer, 2.1 image-to-video and 2.2, on tokens laid end to end. See `wan_layout` for the host side.

One pass, in which a family may put tokens of its own (actions, states) beside the video's:

    context = dit.context(text, text_rows)                 # once for each prompt
    time = dit.time(time_features)                           # one row for each distinct noise level
    x, key_values = dit(dit.patch_embedding(patches), time.modulation, context, layout, past)
    velocity = dit.head(x, time.embedding, layout.groups)    # in the layout of `patches`
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones.wan_tokens import PATCH, TextRows, TokenRows, WanSize
from paddle_embodied.nn.layers import (
    MLP,
    LayerNorm,
    Linear,
    RMSNorm,
    attend,
    join_key_values,
    normal_parameter,
    project,
    split_heads,
)
from paddle_embodied.nn.naming import Renames
from paddle_embodied.nn.positions import Angles
from paddle_embodied.nn.time_cache import kept, recurring

KeyValues = tuple[Tensor, Tensor]  # each [tokens, heads, head size]; self-attention's keys are already rotated
LORA_TARGETS = (*(f"{kind}_attn.{name}" for kind in ("self", "cross") for name in "qkvo"), "ffn.fc1", "ffn.fc2")


@dataclass(frozen=True)
class Context:
    """What cross-attention reads, at the transformer's width."""

    text: Tensor
    key_bias: Tensor
    image: Tensor | None = None


@dataclass(frozen=True)
class ContextKeys:
    """A context as one block's keys and values."""

    text: KeyValues
    key_bias: Tensor
    image: KeyValues | None


class Time(NamedTuple):
    embedding: Tensor  # [rows, width], for the head
    modulation: Tensor  # [rows, 6, width], for the blocks. Concatenate the rows of several time paths if need be


class TimePath(nn.Layer):
    def __init__(self, size: WanSize) -> None:
        super().__init__()
        self.embedding = MLP(size.time_width, size.width, "silu", size.width)
        self.projection = Linear(size.width, 6 * size.width)

    def forward(self, features: Tensor) -> Time:
        return kept(self._time, features)

    def _time(self, features: Tensor) -> Time:
        embedding = self.embedding(features)
        return Time(embedding, self.projection(ops.activation(embedding, "silu")).reshape([features.shape[0], 6, -1]))


class _Attention(nn.Layer):
    """Queries and keys are normalised over all heads together."""

    def __init__(self, size: WanSize) -> None:
        super().__init__()
        self.head_size, inner = size.head_size, size.heads * size.head_size
        self.q, self.k, self.v = (Linear(size.width, inner) for _ in range(3))
        self.o = Linear(inner, size.width)
        self.norm_q, self.norm_k = RMSNorm(inner), RMSNorm(inner)

    def _heads(self, x: Tensor, angles: Angles | None = None) -> Tensor:
        heads = split_heads(x, self.head_size)
        return heads if angles is None else ops.rotary(heads, angles.cos, angles.sin, interleaved=True)

    def _key_values(self, keys: Tensor, values: Tensor, angles: Angles | None = None) -> KeyValues:
        return self._heads(self.norm_k(keys), angles), self._heads(values)

    @ops.whole_block()
    def key_values(self, x: Tensor, angles: Angles | None = None) -> KeyValues:
        keys, values = project(x, self.k, self.v)
        return self._key_values(keys, values, angles)


class SelfAttention(_Attention):
    def forward(
        self, x: Tensor, layout: TokenRows, past: KeyValues | None, outputs: int | None
    ) -> tuple[Tensor, KeyValues]:
        """The output of all tokens or of the first `outputs`, and the keys and values of all."""
        if outputs is None:
            queries, keys, values = project(x, self.q, self.k, self.v)
            own = self._key_values(keys, values, layout.angles)
        else:
            own = self.key_values(x, layout.angles)
            queries, layout = self.q(ops.part(x, 0, outputs)), layout.first(outputs)
        seen = own if past is None else join_key_values(past, own)
        return self.o(attend(self._heads(self.norm_q(queries), layout.angles), *seen, layout.ranges)), own


class CrossAttention(_Attention):
    """Text and image tokens each get a softmax of their own."""

    def __init__(self, size: WanSize) -> None:
        super().__init__(size)
        if size.image_width:
            inner = size.heads * size.head_size
            self.k_img, self.v_img = Linear(size.width, inner), Linear(size.width, inner)
            self.norm_k_img = RMSNorm(inner)

    @ops.whole_block()
    def _image_key_values(self, image: Tensor) -> KeyValues:
        return self._heads(self.norm_k_img(self.k_img(image))), self._heads(self.v_img(image))

    def read(self, context: Context) -> ContextKeys:
        image = None if context.image is None else kept(self._image_key_values, context.image)
        return ContextKeys(kept(self.key_values, context.text), context.key_bias, image)

    def forward(self, x: Tensor, context: ContextKeys, layout: TokenRows, residual: Tensor | None = None) -> Tensor:
        queries = self._heads(self.norm_q(self.q(x)))
        mixed = attend(queries, *context.text, layout.text_ranges, context.key_bias)
        if context.image is not None:
            assert layout.image_ranges is not None
            mixed = mixed + attend(queries, *context.image, layout.image_ranges)
        return self.o.added_to(residual, mixed)


def _columns(table: Tensor) -> list[Tensor]:
    """[rows, n, width] as n tables."""
    return paddle.split(table.reshape([table.shape[0], -1]), table.shape[1], axis=-1)


class WanBlock(nn.Layer):
    def __init__(self, size: WanSize) -> None:
        super().__init__()
        self.modulation = normal_parameter(self, [1, 6, size.width], size.width**-0.5)
        self.self_attn = SelfAttention(size)
        self.norm3 = LayerNorm(size.width)
        self.cross_attn = CrossAttention(size)
        self.ffn = MLP(size.width, size.mlp, "gelu_tanh")

    def forward(
        self,
        x: Tensor,
        modulation: Tensor,
        context: Context,
        layout: TokenRows,
        past: KeyValues | None = None,
        outputs: int | None = None,
    ) -> tuple[Tensor | None, KeyValues]:
        """The new tokens, and the keys and values of `x` alone.

        `past` comes before these tokens' own keys: a cache, or another stream. With `outputs` only that many tokens,
        the first ones, are carried on; the rest give their keys and values and stop.
        """
        context_keys = None if outputs == 0 else self.cross_attn.read(context)
        return self._transform(x, kept(self._tables, modulation), context_keys, layout, past, outputs)

    @ops.whole_block()
    def _transform(
        self,
        x: Tensor,
        tables: list[Tensor],
        context: ContextKeys | None,
        layout: TokenRows,
        past: KeyValues | None,
        outputs: int | None,
    ) -> tuple[Tensor | None, KeyValues]:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = tables
        normed = ops.layer_norm(x, scale, shift, layout.groups, plus_one=True)
        if outputs == 0:
            return None, self.self_attn.key_values(normed, layout.angles)
        outputs = outputs if outputs is not None and outputs < x.shape[0] else None
        attended, own = self.self_attn(normed, layout, past, outputs)
        if outputs is not None:
            x, layout = ops.part(x, 0, outputs), layout.first(outputs)
        x = ops.gated_residual(x, attended, gate, layout.groups)
        x = self.cross_attn(self.norm3(x), context, layout, residual=x)
        normed = ops.layer_norm(x, mlp_scale, mlp_shift, layout.groups, plus_one=True)
        return ops.gated_residual(x, self.ffn(normed), mlp_gate, layout.groups), own

    def _tables(self, modulation: Tensor) -> list[Tensor]:
        return _columns(modulation + self.modulation)


class WanHead(nn.Layer):
    def __init__(self, size: WanSize) -> None:
        super().__init__()
        self.modulation = normal_parameter(self, [1, 2, size.width], size.width**-0.5)
        self.head = Linear(size.width, size.out_channels * PATCH**2)

    def forward(self, x: Tensor, embedding: Tensor, groups: Tensor, project: bool = True) -> Tensor:
        """Rows as `to_patches` orders them. Without `project`, the modulated tokens, for a projection of one's own."""
        shift, scale = kept(self._tables, embedding)
        x = ops.layer_norm(x, scale, shift, groups, plus_one=True)
        if not project:
            return x
        # Upstream reads a patch channel first, and writes it channel last.
        return ops.permuted(self.head(x).reshape([x.shape[0], PATCH**2, -1]), [0, 2, 1]).reshape([x.shape[0], -1])

    def _tables(self, embedding: Tensor) -> list[Tensor]:
        return _columns(embedding.unsqueeze(1) + self.modulation)


class ImageEmbedding(nn.Layer):
    def __init__(self, size: WanSize) -> None:
        super().__init__()
        self.norm1 = LayerNorm(size.image_width, 1e-5)
        self.mlp = MLP(size.image_width, size.image_width, "gelu", size.width)
        self.norm2 = LayerNorm(size.width, 1e-5)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm2(self.mlp(self.norm1(x)))


class WanTrunk(nn.Layer):
    """The blocks and their conditions, without the video's way in and out. Its sharding units are `blocks.*`."""

    def __init__(self, size: WanSize) -> None:
        super().__init__()
        self.size = size
        self.text_embedding = MLP(size.text_width, size.width, "gelu_tanh", size.width)
        self.time = TimePath(size)
        self.img_emb = ImageEmbedding(size) if size.image_width else None
        self.blocks = nn.LayerList(WanBlock(size) for _ in range(size.layers))

    def context(self, text: Tensor, layout: TextRows, image: Tensor | None = None, reuse: bool = False) -> Context:
        """`text` is the prompts' real tokens end to end, then any extra ones. A sampler sets `reuse`."""
        rows = paddle.concat([text, paddle.zeros([1, text.shape[1]], text.dtype)])
        embedded = self.text_embedding(paddle.gather(rows, layout.order))
        if image is not None:
            assert self.img_emb is not None
            image = self.img_emb(image)
        if reuse:
            recurring([embedded, image])
        return Context(embedded, layout.key_bias, image)

    @ops.whole_stack
    def forward(
        self,
        x: Tensor,
        modulation: Tensor,
        context: Context,
        layout: TokenRows,
        past: Sequence[KeyValues] | None = None,
        outputs: int | None = None,
    ) -> tuple[Tensor, list[KeyValues]]:
        """The last block's tokens, and each block's keys and values of these tokens. `past` has an entry a block.

        With `outputs` the last block finishes only that many tokens, the first ones. With 0 they are None.
        """
        key_values = []
        for index, block in enumerate(self.blocks):
            wanted = outputs if index == len(self.blocks) - 1 else None
            x, own = block(x, modulation, context, layout, None if past is None else past[index], wanted)
            key_values.append(own)
        return x, key_values


class WanDiT(WanTrunk):
    def __init__(self, size: WanSize) -> None:
        super().__init__(size)
        kernel = (size.width, size.in_channels, 1, PATCH, PATCH)
        self.patch_embedding = Linear(size.in_channels * PATCH**2, size.width, stored_as=kernel)
        self.head = WanHead(size)


_BLOCK = r"(blocks\.\d+)\."
# Our name, then the original's, then that of diffusers. Later rows see what the earlier ones wrote.
_NAMES = (
    (_BLOCK + r"ffn\.fc1", r"\1.ffn.0", r"\1.ffn.net.0.proj"),
    (_BLOCK + r"ffn\.fc2", r"\1.ffn.2", r"\1.ffn.net.2"),
    (_BLOCK + "modulation", None, r"\1.scale_shift_table"),
    (_BLOCK + "norm3", None, r"\1.norm2"),
    (_BLOCK + r"(\w+_attn)\.([qkv])(?=\.)", None, r"\1.\2.to_\3"),
    (_BLOCK + r"(\w+_attn)\.o(?=\.)", None, r"\1.\2.to_out.0"),
    (_BLOCK + r"cross_attn\.([kv])_img", None, r"\1.cross_attn.add_\2_proj"),
    (_BLOCK + r"cross_attn\.norm_k_img", None, r"\1.cross_attn.norm_added_k"),
    (_BLOCK + "self_attn", None, r"\1.attn1"),
    (_BLOCK + "cross_attn", None, r"\1.attn2"),
    (r"text_embedding\.fc1", "text_embedding.0", "condition_embedder.text_embedder.linear_1"),
    (r"text_embedding\.fc2", "text_embedding.2", "condition_embedder.text_embedder.linear_2"),
    (r"time\.embedding\.fc1", "time_embedding.0", "condition_embedder.time_embedder.linear_1"),
    (r"time\.embedding\.fc2", "time_embedding.2", "condition_embedder.time_embedder.linear_2"),
    (r"time\.projection", "time_projection.1", "condition_embedder.time_proj"),
    (r"img_emb\.norm1", "img_emb.proj.0", "condition_embedder.image_embedder.norm1"),
    (r"img_emb\.mlp\.fc1", "img_emb.proj.1", "condition_embedder.image_embedder.ff.net.0.proj"),
    (r"img_emb\.mlp\.fc2", "img_emb.proj.3", "condition_embedder.image_embedder.ff.net.2"),
    (r"img_emb\.norm2", "img_emb.proj.4", "condition_embedder.image_embedder.norm2"),
    (r"head\.head", None, "proj_out"),
    (r"head\.modulation", None, "scale_shift_table"),
)


def _renames(column: int, ours: str, theirs: str) -> Renames:
    start = f"^{re.escape(ours)}"
    return [*((f"{start}{row[0]}", f"{ours}{row[column]}") for row in _NAMES if row[column]), (start, theirs)]


def original_names(ours: str = "", theirs: str = "") -> Renames:
    """For `upstream_names`: the tensors under the prefix `ours` (say "dit.") as Wan names them, under `theirs`."""
    return _renames(1, ours, theirs)


def diffusers_names(ours: str = "", theirs: str = "") -> Renames:
    """Likewise, as `WanTransformer3DModel` names them."""
    return _renames(2, ours, theirs)

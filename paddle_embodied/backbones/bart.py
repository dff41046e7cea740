"""BART's encoder, as Florence-2 uses it. Activations are [samples, tokens, width]: padding is attended to."""

import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones.sizes import BartSize
from paddle_embodied.nn.dropout import added, added_mlp, attention_within_samples, drops_attention
from paddle_embodied.nn.layers import Embedding, LayerNorm, Linear, project, through

_EPSILON = 1e-5
_FIRST_POSITION = 2  # the table's first two rows are never read


class BartLayer(nn.Layer):
    """A post-norm transformer layer."""

    def __init__(self, size: BartSize) -> None:
        super().__init__()
        self.size = size
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (Linear(size.width, size.width) for _ in range(4))
        self.self_attn_layer_norm = LayerNorm(size.width, _EPSILON)
        self.fc1 = Linear(size.width, size.mlp)
        self.fc2 = Linear(size.mlp, size.width)
        self.final_layer_norm = LayerNorm(size.width, _EPSILON)

    @ops.whole_block(unless=drops_attention)
    def forward(self, x: Tensor) -> Tensor:
        rate = self.size.dropout * self.training
        q, k, v = project(x, self.q_proj, self.k_proj, self.v_proj, head_size=self.size.width // self.size.heads)
        mixed = attention_within_samples(q, k, v, x.shape[0], rate)
        x = self.self_attn_layer_norm(added(x, self.out_proj, mixed, rate))
        return self.final_layer_norm(added_mlp(x, self.fc1, "gelu", self.fc2, x, rate))


class BartEncoder(nn.Layer):
    def __init__(self, size: BartSize) -> None:
        super().__init__()
        self.size = size
        self.embed_tokens = Embedding(size.vocab_size, size.width)
        self.embed_positions = Embedding(_FIRST_POSITION + size.positions, size.width)
        self.layernorm_embedding = LayerNorm(size.width, _EPSILON)
        self.layers = nn.LayerList(BartLayer(size) for _ in range(size.layers))

    def forward(self, image: Tensor, tokens: Tensor, is_padding: Tensor) -> Tensor:
        """Encodes [image, text]. `is_padding` [samples, tokens, 1] is 1 on padding, whose embedding never learns."""
        text = self.embed_tokens(tokens)
        is_padding = is_padding.astype(text.dtype)
        text = text * (1 - is_padding) + text.detach() * is_padding
        x = paddle.concat([image.astype(text.dtype), text], axis=1)
        x = self.layernorm_embedding(x + self.embed_positions(paddle.arange(x.shape[1]) + _FIRST_POSITION))
        return through(self.layers, ops.dropout(x, self.size.dropout * self.training))

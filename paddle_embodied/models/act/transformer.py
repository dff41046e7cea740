"""ACT's transformer, which is DETR's: positions are added to the queries and keys of every attention."""

from collections.abc import Callable
from dataclasses import dataclass

from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.models.act.config import ActConfig
from paddle_embodied.nn.dropout import sample_ranges
from paddle_embodied.nn.layers import LayerNorm, Linear, attend, constant_parameter, normal_parameter, split_heads
from paddle_embodied.ops.keyed_dropout import dropped_attention, keyed_dropout

_EPSILON = 1e-5


@dataclass(frozen=True)
class Places:
    """Of a batch's tokens, which lie end to end. Every sample has as many."""

    samples: int
    positions: Tensor  # [tokens, width]
    codes: Tensor | None = None  # for dropout. Without them there is none
    key_bias: Tensor | None = None  # far below 0 for padding


def _xavier(inputs: int, outputs: int) -> Linear:
    return Linear(inputs, outputs, std=(2 / (inputs + outputs)) ** 0.5)


class JoinedProjections(nn.Layer):
    """Those of the queries, keys and values, in one tensor as PyTorch keeps them."""

    stored_axes = (0, 2, 1)

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stored_as = (3 * width, width)
        self.weight = normal_parameter(self, [3, width, width], (2 * width) ** -0.5)
        self.bias = constant_parameter(self, [3 * width], 0.0)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        width = self.weight.shape[1]
        weights = (ops.part(self.weight, i, i + 1).reshape([width, width]) for i in range(3))
        biases = (ops.part(self.bias, i * width, (i + 1) * width) for i in range(3))
        return list(map(ops.linear, inputs, weights, biases))


class Attention(nn.Layer):
    def __init__(self, config: ActConfig, site: str) -> None:
        super().__init__()
        self.head_size, self.rate, self.site = config.token_width // config.heads, config.dropout, site
        self.in_proj, self.out_proj = (
            JoinedProjections(config.token_width),
            _xavier(config.token_width, config.token_width),
        )

    def forward(self, x: Tensor, own: Places, source: Tensor, theirs: Places) -> Tensor:
        queries = x + own.positions
        keys = queries if source is x else source + theirs.positions
        q, k, v = (split_heads(part, self.head_size) for part in self.in_proj(queries, keys, source))
        if own.codes is not None:
            return self.out_proj(
                dropped_attention(q, k, v, own.samples, theirs.key_bias, own.codes, self.site, self.rate)
            )
        ranges = sample_ranges(own.samples, q.shape[0] // own.samples, k.shape[0] // own.samples)
        return self.out_proj(attend(q, k, v, ranges, theirs.key_bias))


class Block(nn.Layer):
    """With `has_cross`, it also attends to the encoder's tokens."""

    def __init__(self, config: ActConfig, site: str, has_cross: bool) -> None:
        super().__init__()
        self.pre_norm, self.activation, self.rate, self.site = config.pre_norm, config.activation, config.dropout, site
        self.self_attn = Attention(config, f"{site} self")
        self.multihead_attn = Attention(config, f"{site} cross") if has_cross else None
        self.linear1, self.linear2 = _xavier(config.token_width, config.mlp), _xavier(config.mlp, config.token_width)
        self.norm1, self.norm2 = (LayerNorm(config.token_width, _EPSILON) for _ in range(2))
        self.norm3 = LayerNorm(config.token_width, _EPSILON) if has_cross else None

    @ops.whole_block()
    def forward(self, x: Tensor, own: Places, memory: Tensor | None, theirs: Places | None) -> Tensor:
        def dropped(y: Tensor, where: object) -> Tensor:
            return y if own.codes is None else keyed_dropout(y, own.codes, f"{self.site} {where}", self.rate)

        branches: list[Callable[[Tensor], Tensor]] = [lambda y: self.self_attn(y, own, y, own)]
        if cross := self.multihead_attn:
            branches.append(lambda y: cross(y, own, memory, theirs))
        branches.append(lambda y: self.linear2(dropped(ops.activation(self.linear1(y), self.activation), "hidden")))
        norms = filter(None, (self.norm1, self.norm2, self.norm3))
        for index, (branch, norm) in enumerate(zip(branches, norms, strict=True)):
            x = x + dropped(branch(norm(x)), index) if self.pre_norm else norm(x + dropped(branch(x), index))
        return x


class Transformer(nn.Layer):
    def __init__(self, config: ActConfig, name: str, layers: int, is_decoder: bool = False) -> None:
        super().__init__()
        self.layers = nn.LayerList(Block(config, f"{name} {index}", is_decoder) for index in range(layers))
        self.norm = LayerNorm(config.token_width, _EPSILON) if is_decoder or config.pre_norm else None

    def forward(self, x: Tensor, own: Places, memory: Tensor | None = None, theirs: Places | None = None) -> Tensor:
        for layer in self.layers:
            x = layer(x, own, memory, theirs)
        return self.norm(x) if self.norm else x

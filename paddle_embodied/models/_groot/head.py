"""GR00T's action head: a transformer over the state and the noisy actions that reads text and images in turn."""

import itertools

import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.models._groot.batches import TIME_WIDTH, HeadRows, Readout, StateDraws, Time
from paddle_embodied.models._groot.config import GrootConfig
from paddle_embodied.nn.dropout import added, added_mlp
from paddle_embodied.nn.embodiment import ActionEncoder, CategoryLinear, CategoryMLP
from paddle_embodied.nn.layers import (
    MLP,
    Embedding,
    LayerNorm,
    Linear,
    attend,
    freeze,
    normal_parameter,
    project,
    through,
)
from paddle_embodied.nn.naming import Renames
from paddle_embodied.nn.time_cache import kept

_EPSILON = 1e-5

HEAD_RENAMES: Renames = [
    (r"^action_head\.context_blocks", "action_head.vl_self_attention.transformer_blocks"),
    (r"^action_head\.blocks\.(\d+)\.modulation", r"action_head.blocks.\1.norm1.linear"),
    (r"^action_head\.blocks", "action_head.model.transformer_blocks"),
    (r"^action_head\.time\.fc", "action_head.model.timestep_encoder.timestep_embedder.linear_"),
    (r"^action_head\.proj_out", "action_head.model.proj_out"),
    (r"\.attn1\.to_out", ".attn1.to_out.0"),
    (r"\.ff\.fc1", ".ff.net.0.proj"),
    (r"\.ff\.fc2", ".ff.net.2"),
]


class Attention(nn.Layer):
    def __init__(self, width: int, source_width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.head_size = width // heads
        self.dropout = 1 - (1 - dropout) ** 2  # equal to the reference's two dropouts in a row
        self.to_q, self.to_out = Linear(width, width), Linear(width, width)
        self.to_k, self.to_v = Linear(source_width, width), Linear(source_width, width)

    def forward(self, x: Tensor, source: list[Tensor] | None, ranges: Ranges, residual: Tensor) -> Tensor:
        """Over the keys and values of a `source`, or without one over `x` itself."""
        if source is None:
            queries, keys, values = project(x, self.to_q, self.to_k, self.to_v, head_size=self.head_size)
        else:
            (queries,), (keys, values) = project(x, self.to_q, head_size=self.head_size), source
        return added(residual, self.to_out, attend(queries, keys, values, ranges), self.dropout * self.training)

    def key_values(self, source: Tensor) -> list[Tensor]:
        return project(source, self.to_k, self.to_v, head_size=self.head_size)


class FeedForward(MLP):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__(width, 4 * width, "gelu_tanh")
        self.dropout = dropout

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:  # type: ignore[override]
        return added_mlp(residual, self.fc1, self.activation, self.fc2, x, self.dropout * self.training)


class ContextBlock(nn.Layer):
    """Lets every token of a prompt see the whole prompt, which the causal backbone does not."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm1, self.norm3 = LayerNorm(width, _EPSILON), LayerNorm(width, _EPSILON)
        self.attn1 = Attention(width, width, heads, dropout)
        self.ff = FeedForward(width, dropout)

    @ops.whole_block()
    def forward(self, x: Tensor, ranges: Ranges) -> Tensor:
        x = self.attn1(self.norm1(x), None, ranges, residual=x)
        return self.ff(self.norm3(x), residual=x)


class Block(nn.Layer):
    """It has one attention: over `source`, or without one over its own tokens."""

    def __init__(self, width: int, source_width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.modulation = Linear(width, 2 * width)
        self.attn1 = Attention(width, source_width, heads, dropout)
        self.ff = FeedForward(width, dropout)

    def forward(self, x: Tensor, time: Tensor, owners: Tensor, ranges: Ranges, source: Tensor | None = None) -> Tensor:
        read = None if source is None else kept(self.attn1.key_values, source)
        return self._transform(x, kept(self._tables, time), owners, ranges, read)

    @ops.whole_block()
    def _transform(
        self, x: Tensor, tables: list[Tensor], owners: Tensor, ranges: Ranges, source: list[Tensor] | None
    ) -> Tensor:
        scale, shift = tables
        normed = ops.layer_norm(x, scale, shift, owners, epsilon=_EPSILON, plus_one=True)
        x = self.attn1(normed, source, ranges, residual=x)
        return self.ff(ops.layer_norm(x, epsilon=_EPSILON), residual=x)

    def _tables(self, time: Tensor) -> list[Tensor]:
        return project(time, self.modulation, parts=2)


@ops.whole_stack
def _through_blocks(blocks: nn.LayerList, x: Tensor, time: Tensor, owners: Tensor, turns: tuple) -> Tensor:
    """`turns` are the ranges and the source that the blocks attend to, one after another."""
    for block, (ranges, source) in zip(blocks, itertools.cycle(turns)):
        x = block(x, time, owners, ranges, source)
    return x


class ActionHead(nn.Layer):
    """Where state dropout hides a state's token, it becomes zero, or a learned vector if `learns_mask`."""

    def __init__(self, config: GrootConfig, state_width: int, action_width: int, learns_mask: bool) -> None:
        super().__init__()
        size, features = config.head, config.language.width
        width, hidden = size.width, size.hidden
        # Near the reference's 0.02 at the published size. A small head would barely pass a signal with that.
        std = width**-0.5
        self.vlln = LayerNorm(features, _EPSILON)
        self.context_blocks = nn.LayerList(
            ContextBlock(features, size.context_heads, size.dropout if config.tune_vlln else 0.0)
            for _ in range(size.context_layers)
        )
        self.state_encoder = CategoryMLP(size.slots, state_width, hidden, width, std)
        self.action_encoder = ActionEncoder(size.slots, action_width, width, std)
        # Scaled by their inputs, or the time's code would drown a few state and action dimensions.
        self.state_encoder.layer1 = CategoryLinear(size.slots, state_width, hidden, 2 * state_width**-0.5)
        self.action_encoder.W1 = CategoryLinear(size.slots, action_width, width, 2 * action_width**-0.5)
        self.mask_token = normal_parameter(self, [1, 1, width], 0.02) if learns_mask else None
        self.position_embedding = Embedding(size.positions, width, std)
        self.time = MLP(TIME_WIDTH, width, "silu", width)
        dropout = size.dropout if config.tune_diffusion_model else 0.0
        self.blocks = nn.LayerList(
            Block(width, width if index % 2 else features, size.heads, dropout) for index in range(size.layers)
        )
        self.proj_out_1, self.proj_out_2 = Linear(width, 2 * width), Linear(width, hidden)
        self.action_decoder = CategoryMLP(size.slots, hidden, hidden, action_width, std)

        if not config.tune_vlln:
            freeze(self.vlln, self.context_blocks)
        if not config.tune_diffusion_model:
            freeze(self.time, self.blocks, self.proj_out_1, self.proj_out_2)
        if not config.tune_projector:
            freeze(self.state_encoder, self.action_encoder, self.position_embedding, self.action_decoder)
            if self.mask_token is not None:
                self.mask_token.stop_gradient = True

    def sources(self, features: Tensor, layout: HeadRows) -> tuple[Tensor, Tensor]:
        """The text tokens and the image tokens. They are kept apart so that a block projects only those it reads."""
        x = through(self.context_blocks, self.vlln(features), layout.prompt_ranges)
        return paddle.gather(x, layout.text_rows), paddle.gather(x, layout.image_rows)

    def state_tokens(self, state: Tensor, draws: StateDraws, layout: HeadRows) -> Tensor:
        draws = draws if self.training else StateDraws()
        x = self.state_encoder(state if draws.kept is None else state * draws.kept, layout.state_slots)
        if draws.token_kept is not None:
            x = x * draws.token_kept
            if self.mask_token is not None:
                x = x + self.mask_token.sum(0) * (1 - draws.token_kept)
        return x if draws.noise is None else x + draws.noise

    def forward(
        self,
        noisy: Tensor,
        time: Time,
        states: Tensor,
        sources: tuple[Tensor, Tensor],
        layout: HeadRows,
        readout: Readout,
    ) -> Tensor:
        """`data - noise` for the actions of `readout`."""
        actions = self.action_encoder(noisy, paddle.gather(time.for_actions, layout.action_owners), layout.action_slots)
        actions = actions + self.position_embedding(layout.action_steps)
        x = paddle.gather(paddle.concat([states.astype(actions.dtype), actions]), layout.order)
        condition = kept(self._condition, time.for_blocks)
        text, images = sources
        own = layout.own_ranges, None
        turns = (layout.text_ranges, text), own, (layout.image_ranges, images), own
        x = _through_blocks(self.blocks, x, condition, layout.owners, turns)
        shift, scale = kept(self._last_tables, condition)  # the other way round from the blocks
        x = ops.layer_norm(paddle.gather(x, readout.rows), scale, shift, readout.owners, plus_one=True)
        return self.action_decoder(self.proj_out_2(x), readout.slots)

    def _condition(self, time: Tensor) -> Tensor:
        return ops.activation(self.time(time), "silu")

    def _last_tables(self, condition: Tensor) -> list[Tensor]:
        return project(condition, self.proj_out_1, parts=2)

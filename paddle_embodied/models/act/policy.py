"""The network of ACT."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones import resnet
from paddle_embodied.core.family import ParallelPlan, TrainingBatch
from paddle_embodied.core.model import Offers
from paddle_embodied.core.sample import Robot
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models.act.config import ActConfig
from paddle_embodied.models.act.ensemble import Ensemble, Sums
from paddle_embodied.models.act.processing import Observations, Targets, grid_positions, sequence_positions
from paddle_embodied.models.act.transformer import Places, Transformer
from paddle_embodied.nn.layers import Embedding, Linear
from paddle_embodied.nn.naming import upstream_names
from paddle_embodied.ops.arrays import constant

_HIDDEN = -1e4  # added to the scores of padding
_LEROBOT = (
    *resnet.TORCHVISION,
    (r"\.in_proj\.", ".in_proj_"),
    (r"^vae\.encoder", "vae_encoder"),
    (r"^vae\.summary", "vae_encoder_cls_embed"),
    (r"^vae\.state_in", "vae_encoder_robot_state_input_proj"),
    (r"^vae\.action_in", "vae_encoder_action_input_proj"),
    (r"^vae\.out", "vae_encoder_latent_output_proj"),
    (r"^style_in", "encoder_latent_input_proj"),
    (r"^state_in", "encoder_robot_state_input_proj"),
    (r"^environment_in", "encoder_env_state_input_proj"),
    (r"^image_in", "encoder_img_feat_input_proj"),
    (r"^input_positions", "encoder_1d_feature_pos_embed"),
    (r"^action_positions", "decoder_pos_embed"),
    ("^", "model."),
)
# What depends on a robot's widths or on the horizon, and so starts afresh when they change.
_ROBOTS_OWN = (r"(vae\.)?(state_in|environment_in|action_in|action_head|input_positions|action_positions)\..*",)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Parts [samples, tokens, width] as [all tokens, width], sample after sample."""
    return paddle.concat([part.astype("float32") for part in parts], axis=1).flatten(0, 1)


def _for_each(table: Tensor, samples: int) -> Tensor:
    return table.astype("float32").tile([samples, 1])


class StyleEncoder(nn.Layer):
    """The VAE's encoder. It sees the actions to be predicted, and so runs only in training."""

    def __init__(self, config: ActConfig, state_dim: int, action_dim: int) -> None:
        super().__init__()
        self.summary = Embedding(1, config.token_width, std=1.0)
        self.state_in = Linear(state_dim, config.token_width) if state_dim else None
        self.action_in = Linear(action_dim, config.token_width)
        self.encoder = Transformer(config, "vae", config.vae_layers)
        self.out = Linear(config.token_width, 2 * config.latent_dim)

    def forward(self, state: Tensor | None, targets: Targets, codes: Tensor | None) -> list[Tensor]:
        """The mean and the log variance of each sample's style."""
        samples = targets.actions.shape[0]
        first = [
            _for_each(self.summary.weight, samples).unsqueeze(1),
            *([self.state_in(state)] if self.state_in else []),
        ]
        x = _joined([*first, self.action_in(targets.actions)])
        tokens, width = x.shape[0] // samples, x.shape[1]
        is_padding = paddle.concat([paddle.zeros([samples, len(first), 1]), 1 - targets.weights], axis=1).flatten()
        positions = _for_each(constant(sequence_positions(tokens, width)), samples)
        x = self.encoder(x, Places(samples, positions, codes, is_padding * _HIDDEN))
        summaries = ops.part(x.reshape([samples, tokens, width]), 0, 1, axis=1).squeeze(1)
        return self.out(summaries).astype("float32").split(2, axis=1)


class ActPolicy(nn.Layer):
    def __init__(self, config: ActConfig, robot: Robot, environment_dims: int) -> None:
        super().__init__()
        self.config, self.offers = config, Offers(samples_on_device=config.temporal_ensemble is None)
        width, features, state_dim = config.token_width, config.resnet.outputs, robot.state_dim - environment_dims
        self.vae = StyleEncoder(config, state_dim, robot.action_dim) if config.vae_layers else None
        if robot.cameras:
            self.backbone = resnet.ResNet(config.resnet, "frozen")
            self.image_in = Linear(features, width, stored_as=(width, features, 1, 1))
        self.style_in = Linear(config.latent_dim, width)
        self.state_in = Linear(state_dim, width) if state_dim else None
        self.environment_in = Linear(environment_dims, width) if environment_dims else None
        self.input_positions = Embedding(1 + bool(state_dim) + bool(environment_dims), width, std=1.0)
        self.encoder = Transformer(config, "encoder", config.encoder_layers)
        self.action_positions = Embedding(config.action_horizon, width, std=1.0)
        self.decoder = Transformer(config, "decoder", config.decoder_layers, is_decoder=True)
        self.action_head = Linear(width, robot.action_dim)
        blocks = ["encoder.layers.*", "decoder.layers.*", *(["vae.encoder.layers.*"] if self.vae else [])]
        blocks += [resnet.blocks_under("backbone")] if robot.cameras else []
        self.plan = ParallelPlan(
            units=tuple(blocks),
            recompute=tuple(blocks),
            float32=resnet.float32_under("backbone"),
            lora_targets=("linear1", "linear2", "out_proj"),
            lora_trained=("action_head",),
        )

    def _image_tokens(self, views: Sequence[Tensor]) -> list[Tensor]:
        """For each camera, [samples, rows, columns, width]. Cameras of one size share a pass."""
        if len(views) > 1 and all(view.shape == views[0].shape for view in views):
            return self.image_in(self.backbone(paddle.concat(views))).split(len(views))
        return [self.image_in(self.backbone(view)) for view in views]

    def observe(
        self, seen: Observations, style: Tensor | None = None, codes: Sequence[Tensor | None] = (None, None)
    ) -> Tensor:
        """The actions, [samples, horizon, width]. `codes` are for the dropout of the encoder and of the decoder."""
        config = self.config
        samples = next(item for item in (seen.state, seen.environment, *seen.views) if item is not None).shape[0]
        style = paddle.zeros([samples, config.latent_dim]) if style is None else style
        vectors = (
            (self.style_in, style.unsqueeze(1)),
            (self.state_in, seen.state),
            (self.environment_in, seen.environment),
        )
        grids = self._image_tokens(seen.views)
        x = _joined([*(layer(vector) for layer, vector in vectors if layer), *(grid.flatten(1, 2) for grid in grids)])
        tables = [
            self.input_positions.weight.astype("float32"),
            *(constant(grid_positions(*grid.shape[1:])) for grid in grids),
        ]
        inputs = Places(samples, _for_each(paddle.concat(tables), samples), codes[0])
        outputs = Places(samples, _for_each(self.action_positions.weight, samples), codes[1])
        y = self.decoder(paddle.zeros(outputs.positions.shape), outputs, self.encoder(x, inputs), inputs)
        return self.action_head(y).astype("float32").reshape([samples, config.action_horizon, -1])

    def forward(self, batch: TrainingBatch) -> dict[str, Tensor]:
        """A validation scores the actions that would be served: those of the style zero."""
        seen, targets, style, sums = batch.observations, batch.targets, None, {}
        codes = targets.dropout_codes if self.training and self.config.dropout else (None, None, None)
        if self.vae and self.training:
            mean, log_variance = self.vae(seen.state, targets, codes[0])
            style = mean + (log_variance / 2).exp() * targets.style_noise
            divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
            sums = {"kl": divergence * self.config.kl_weight, "log/kl": divergence}
        errors = (self.observe(seen, style, codes[1:]) - targets.actions).abs()
        return sums | {"action": (errors * targets.weights).sum()}

    def predict(self, batch: Observations, memory: Sums | None = None) -> tuple[Any, Sums | None]:
        return Ensemble(self.config).predict(self, batch, memory)

    def weight_map(self) -> WeightMap:
        ignored = (r"model\.vae_encoder_pos_enc", r"model\.encoder_env_state_input_proj\..*")
        return WeightMap(upstream_names(self, _LEROBOT), ignored, optional=_ROBOTS_OWN)

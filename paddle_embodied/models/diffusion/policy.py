"""The network of Diffusion Policy. `observe` runs once for a chunk, and `denoise` once for each step."""

import functools
import re

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.backbones import resnet
from paddle_embodied.core.family import ParallelPlan, TrainingBatch
from paddle_embodied.core.model import Offers
from paddle_embodied.core.sample import Robot
from paddle_embodied.core.weights import Derived, WeightMap
from paddle_embodied.models.diffusion.config import DiffusionConfig
from paddle_embodied.models.diffusion.mlp import ChunkMlp
from paddle_embodied.models.diffusion.processing import Observations, keypoint_grid
from paddle_embodied.models.diffusion.sampling import Denoising
from paddle_embodied.models.diffusion.schedule import level_features
from paddle_embodied.models.diffusion.unet import UNet
from paddle_embodied.nn.layers import MLP, Linear, squared_error
from paddle_embodied.nn.naming import upstream_names
from paddle_embodied.ops.arrays import constant

_UNET_BLOCKS = ("unet.down.*.blocks.*", "unet.middle.blocks.*", "unet.up.*.blocks.*")
_LEROBOT = (
    *resnet.TORCHVISION,
    (r"resnet\.conv1", "backbone.0"),
    (r"resnet\.bn1", "backbone.1"),
    *((rf"resnet\.layer{stage}", f"backbone.{stage + 3}") for stage in range(1, 5)),
    (r"\.heatmaps", ".pool.nets"),
    (r"^time\.fc1", "unet.diffusion_step_encoder.1"),
    (r"^time\.fc2", "unet.diffusion_step_encoder.3"),
    (r"^unet\.(down|up)\.", r"unet.\1_modules."),
    (r"^unet\.middle", "unet.mid_modules"),
    (r"\.blocks\.", "."),
    (r"\.resample", ".2"),
    (r"\.last\.", ".final_conv.0."),
    (r"\.head\.", ".final_conv.1."),
    (r"\.conv\.", ".block.0."),
    (r"\.norm\.", ".block.1."),
    (r"\.film\.", ".cond_encoder.1."),
)
_LATER_CAMERAS = r"[1-9]\d*\."
# What depends on a robot's widths and cameras, and so may start afresh for another robot.
_ROBOTS_OWN = (
    r".*\.film\.weight",
    r"unet\.down\.0\.blocks\.0\.(conv1\.conv|residual_conv)\..*",
    r"mlp\.stem\.weight",
    r"(unet|mlp)\.head\..*",
    rf"cameras\.{_LATER_CAMERAS}.*",
)


@functools.lru_cache(1024)
def _features_at(level: int, width: int) -> np.ndarray:
    return level_features([level], width)


class KeypointEncoder(nn.Layer):
    """Describes an image by the expected places of a few learnt features."""

    def __init__(self, config: DiffusionConfig) -> None:
        super().__init__()
        self.resnet, features = resnet.ResNet(config.resnet, config.resnet_norm), config.resnet.outputs
        self.heatmaps = Linear(features, config.keypoints, stored_as=(config.keypoints, features, 1, 1))
        self.out = Linear(2 * config.keypoints, 2 * config.keypoints)

    def forward(self, images: Tensor) -> Tensor:
        heatmaps = self.heatmaps(self.resnet(images))
        count, rows, columns, keypoints = heatmaps.shape
        shares = nn.functional.softmax(
            ops.permuted(heatmaps.reshape([count, -1, keypoints]), [0, 2, 1]).astype("float32")
        )
        places = (shares.unsqueeze(3) * constant(keypoint_grid(rows, columns))).sum(2)
        return ops.activation(self.out(places.reshape([count, 2 * keypoints])), "relu")


def _plan(config: DiffusionConfig, has_cameras: bool) -> ParallelPlan:
    blocks: tuple[str, ...] = ("mlp.blocks.*",) if config.mlp else _UNET_BLOCKS
    blocks += (resnet.blocks_under("cameras.*.resnet"),) * has_cameras
    return ParallelPlan(
        units=blocks,
        recompute=blocks,
        float32=("cameras",) * has_cameras,  # in bfloat16 their gradients are off by up to a fifth
        lora_targets=("fc1", "fc2") if config.mlp else ("film", "fc1", "fc2"),
        lora_trained=("mlp.head" if config.mlp else "unet.head",),
    )


class DiffusionPolicy(nn.Layer):
    offers = Offers(samples_on_device=True)

    def __init__(self, config: DiffusionConfig, robot: Robot) -> None:
        super().__init__()
        self.config, cameras = config, len(robot.cameras)
        self.cameras = nn.LayerList(
            KeypointEncoder(config) for _ in range(cameras if config.separate_encoders else min(1, cameras))
        )
        self.time = MLP(config.time_width, 4 * config.time_width, "mish")
        seen = config.observation_steps * (robot.state_dim + cameras * 2 * config.keypoints)
        if config.mlp:
            self.mlp = ChunkMlp(config.action_horizon * robot.action_dim, config.time_width + seen, config.mlp)
        else:
            self.unet = UNet(robot.action_dim, config.time_width + seen, config)
        self.plan = _plan(config, cameras > 0)

    def observe(self, batch: Observations) -> Tensor:
        """[samples, width]: for each step in turn its state, its cameras' features and its environment."""
        samples, steps = batch.noise.shape[0], self.config.observation_steps
        if len(self.cameras) == len(batch.views):
            features = [encoder(view) for encoder, view in zip(self.cameras, batch.views, strict=True)]
        else:  # one batch, over which a batch norm takes its statistics
            features = self.cameras[0](paddle.concat(batch.views)).split(len(batch.views))
        parts = [batch.state, *(item.reshape([samples, steps, -1]) for item in features), batch.environment]
        return paddle.concat([part.astype("float32") for part in parts if part is not None], axis=2).flatten(1)

    def _output(self, x: Tensor, level_features: Tensor, context: Tensor) -> Tensor:
        """The noise in x, or the actions beneath it."""
        condition = paddle.concat([self.time(level_features).astype("float32"), context], axis=1)
        output = self.mlp(x, condition) if self.config.mlp else self.unet(x, ops.activation(condition, "mish"))
        return output.astype("float32")

    def forward(self, batch: TrainingBatch) -> dict[str, Tensor]:
        targets, context = batch.targets, self.observe(batch.observations)
        output = self._output(
            targets.noisy, targets.level_features, ops.concatenated([context] * self.config.noise_draws)
        )
        return {"action": squared_error(output, targets.wanted, targets.weights)}

    def denoise(self, x: Tensor, level: int, context: Tensor) -> Tensor:
        features = constant(_features_at(level, self.config.time_width))
        return self._output(x, features.expand([x.shape[0], -1]), context)

    def predict(self, batch: Observations, memory: None = None) -> tuple[Tensor, None]:
        return Denoising(self.config).predict(self, batch, memory)

    def weight_map(self) -> WeightMap:
        encoders = (r"^cameras\.", "rgb_encoder.") if self.config.separate_encoders else (r"^cameras\.0", "rgb_encoder")
        tensors = upstream_names(self, [*_LEROBOT, encoders, ("^", "diffusion.")])
        means = [item.names[0] for item in tensors.values() if item.names[0].endswith(".running_mean")]
        counters: dict = {name.replace("running_mean", "num_batches_tracked"): () for name in means}
        firsts = {name: re.sub(rf"^cameras\.{_LATER_CAMERAS}", "cameras.0.", name) for name in tensors}
        copies = {name: Derived(first, lambda values, _: values) for name, first in firsts.items() if first != name}
        ignored = (r".*\.pool\.pos_grid", rf"diffusion\.rgb_encoder\.{_LATER_CAMERAS}.*")
        return WeightMap(tensors, ignored, _ROBOTS_OWN, unused=counters, derived=copies)

"""The `model:` section of DreamZero. The defaults are the published 14B size."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from paddle_embodied.backbones.clip_inputs import ClipSize
from paddle_embodied.backbones.umt5_inputs import Umt5Size
from paddle_embodied.backbones.wan_tokens import WAN21_I2V_14B, WanSize
from paddle_embodied.backbones.wan_vae_size import TIME_STRIDE, WAN21_VAE, WanVaeSize
from paddle_embodied.core.config import ModelConfig
from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Robot, Sample, Transform
from paddle_embodied.core.settings import setting
from paddle_embodied.robots.scaling import Scaling
from paddle_embodied.transforms.relative import RelativeJoints
from paddle_embodied.transforms.vectors import RelativeActions

MosaicName = Literal["droid", "libero", "agibot", "yam", "gr1", "row"]
MASK_CHANNELS = 4
# Where the authors' checkpoints keep the frozen encoders.
ENCODER_PREFIXES = {
    "vae": "action_head.vae.model.",
    "text": "action_head.text_encoder.",
    "clip": "action_head.image_encoder.model.",
}
_WEIGHTS = (
    "Wan's file, or a checkpoint of DreamZero's authors, by path or hub name. Unset: fixed pseudo-random weights."
)


class RelativeToBlock(RelativeActions):
    """Each block's actions are offsets from that block's own state."""

    def _shifted(self, actions: np.ndarray, sample: Sample, sign: int) -> np.ndarray:
        assert sample.state is not None
        states = sample.state.repeat(len(actions) // len(sample.state), axis=0)
        shifted = actions.copy()
        shifted[:, list(self.action_dims)] += sign * states[:, list(self.state_dims)]
        return shifted


@dataclass(frozen=True, kw_only=True)
class DreamZeroRobot(RelativeJoints):
    mosaic: MosaicName = setting(
        "row", "How the cameras are tiled into one picture, and what the prompt says of it.", robot=True
    )

    def transforms(self, robot: Robot) -> list[Transform]:
        return [RelativeToBlock.of(self.relative_action_dims, robot)] if self.relative_action_dims else []


@dataclass(frozen=True)
class DreamZeroConfig(DreamZeroRobot, ModelConfig):
    dit: WanSize = setting(WAN21_I2V_14B, "The video transformer.")
    vae: WanVaeSize = setting(WAN21_VAE, "The frozen video autoencoder.")
    text: Umt5Size = setting(Umt5Size(), "The frozen text encoder.")
    clip: ClipSize = setting(ClipSize(), "The frozen encoder of the first frame.")
    vae_weights: str | None = setting(None, _WEIGHTS)
    text_weights: str | None = setting(None, _WEIGHTS)
    clip_weights: str | None = setting(None, _WEIGHTS)
    max_text_tokens: int = setting(512, "Prompts are cut, or padded with zero vectors, to this length.", least=2)
    hidden_width: int = setting(1024, "Width inside the state encoder and the action decoder.", least=1)
    # Pictures
    mosaics: dict[str, MosaicName] = setting(
        {}, "Another mosaic for some embodiments of a mixture, by name.", robot="mosaic"
    )
    view_size: tuple[int, int] = setting((176, 320), "Height and width of one camera in the mosaic.")
    video_size: tuple[int, int] | None = setting(None, "The mosaic is resized to this. Unset: it stays as it is.")
    crop: float = setting(0.95, "Share of each side that is kept of a view.", least=0.1, most=1)
    crop_first: bool = setting(
        False, "As the authors do: crop the raw frame, resize it once, and round down to whole grey levels."
    )
    # Blocks
    block_frames: int = setting(2, "Latent frames in a block. Each stands for 4 frames of video.", least=1)
    action_horizon: int = setting(24, "Actions in a block, which are predicted at once.", least=1)
    max_blocks: int = setting(4, "Blocks in a training clip, and calls before a rollout starts afresh.", least=1)
    min_blocks: int = setting(1, "Near an episode's end a clip is shorter, down to this.", least=1, inherit=False)
    # States and actions
    max_action_dim: int = setting(32, "Actions are padded to this width. 0: the widest robot's.", least=0)
    max_state_dim: int = setting(64, "States are padded to this width. 0: the widest robot's.", least=0)
    scaling: Scaling = setting("q99", "How states and actions are scaled. With q99 they are also clipped to ±1.")
    clip_predictions: bool = setting(True, "With q99, also clip the predicted actions. The authors do not.")

    # Noise
    shift: float = setting(5.0, "Bends the noise levels of training and sampling towards noise.", least=0.01)
    decouple_video_action_noise: bool = setting(
        False, "Train on noisier video, and give each action its own level.", inherit=False
    )
    inference_steps: int = setting(16, "UniPC steps when sampling.", least=1, most=1000)
    reused_steps: tuple[int, ...] = setting((), "Steps, from 0, that reuse the last velocity and skip the network.")
    guidance: float = setting(5.0, "Guides the video away from the negative prompt. 1 halves the work.", least=0)
    video_final_noise: float = setting(0.0, "The level at which sampling leaves the video.", least=0, most=0.99)

    def __post_init__(self) -> None:
        dit, channels = self.dit, self.vae.channels
        pairs = {
            "out_channels": (channels, "vae.channels"),
            "text_width": (self.text.width, "text.width"),
            "image_width": (self.clip.width, "clip.width"),
        }
        for name, (value, source) in pairs.items():
            require(getattr(dit, name) == value, f"model.dit.{name} must be {value}, like model.{source}.")
        require(
            dit.in_channels in (channels, 2 * channels + MASK_CHANNELS),
            f"model.dit.in_channels must be {channels}, or {2 * channels + MASK_CHANNELS} to read the first frame too.",
        )
        require(dit.width % 2 == 0, "model.dit.width must be even.")
        require(min(*self.view_size, *(self.video_size or ())) > 0, "model.view_size and video_size must be positive.")
        require(
            self.action_horizon % self.block_pictures == 0,
            f"model.action_horizon must be a multiple of {self.block_pictures}, the frames of video in a block.",
        )
        require(self.min_blocks <= self.max_blocks, f"model.min_blocks must not exceed max_blocks ({self.max_blocks}).")
        require(
            all(0 < step < self.inference_steps for step in self.reused_steps),
            f"model.reused_steps must be above 0 and below inference_steps ({self.inference_steps}). [] reuses none.",
        )

    @property
    def block_pictures(self) -> int:
        """Frames of video in a block."""
        return TIME_STRIDE * self.block_frames

    @property
    def reads_first_frame(self) -> bool:
        """Wan2.1's image-to-video model has input channels for it. Wan2.2 has none."""
        return self.dit.in_channels > self.vae.channels

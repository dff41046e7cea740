"""The `model:` section of LingBot-VA. The defaults are the published size, set up for LIBERO."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from typing_extensions import Self

from paddle_embodied.backbones.umt5_inputs import Umt5Size
from paddle_embodied.backbones.wan_tokens import PATCH, WanSize
from paddle_embodied.backbones.wan_vae_size import TIME_STRIDE, WanVaeSize
from paddle_embodied.core.config import ModelConfig
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.sample import Robot, Transform
from paddle_embodied.core.settings import setting
from paddle_embodied.models.lingbot_va.actions import POSE, RelativePoses
from paddle_embodied.robots.embodiment import RobotConfig

_NO_OFFSETS = (
    "LingBot-VA reads no state, so its actions cannot be offsets from the present one. "
    "model.relative_poses makes end-effector poses relative to the start of the episode."
)


@dataclass(frozen=True, kw_only=True)
class _RobotKeys(RobotConfig):
    camera_layout: Literal["row", "wrists_above"] = setting(
        "row",
        "`row`: side by side. `wrists_above`: the second and third cameras at half size, above the first.",
        robot=True,
    )
    mirror_images: bool = setting(False, "Mirror each frame left to right, as for LIBERO.", robot=True)
    action_channels: tuple[int, ...] | None = setting(
        None, "The channel of each action dimension. Unset: in order.", robot=True
    )
    relative_poses: tuple[int, ...] = setting(
        (),
        "Where each pose (position, quaternion) starts that is learnt relative to the first of its clip.",
        robot=True,
    )

    def channels(self, robot: Robot) -> tuple[int, ...]:
        """The model's channel for each of the robot's action dimensions."""
        return self.action_channels or tuple(range(robot.action_dim))

    def mirrors(self, robot: Robot) -> bool:
        """Frames that `data.flip=horizontal` has already mirrored are not mirrored back."""
        return self.mirror_images and robot.conventions.flip != "horizontal"


@dataclass(frozen=True, kw_only=True)
class LingBotVARobot(_RobotKeys):
    image_size: tuple[int, int] | None = None  # from `model.image_sizes`

    def width(self, robot: Robot, kind: str) -> int:
        return 1 + max(self.channels(robot))

    def with_relative_actions(self, robot: Robot) -> Self:
        raise UserError(f"lingbot_va cannot take data.relative_actions. {_NO_OFFSETS}")

    def transforms(self, robot: Robot) -> list[Transform]:
        name, channels = robot.embodiment, self.channels(robot)
        require(
            len(set(channels)) == len(channels) == robot.action_dim and min(channels) >= 0,
            f"model.action_channels must name a different channel for each of the {robot.action_dim} action "
            f"dimensions of '{name}'.",
        )
        columns = [start + offset for start in self.relative_poses for offset in range(POSE)]
        require(
            len(set(columns) & set(range(min(robot.action_dim, robot.state_dim)))) == len(columns),
            f"model.relative_poses needs {POSE} columns of its own at each place, in both the action and the "
            f"state; '{name}' has {robot.action_dim} and {robot.state_dim}. "
            "Choose end-effector poses with data.action_keys and data.state_keys.",
        )
        return [RelativePoses(self.relative_poses)] if self.relative_poses else []


@dataclass(frozen=True)
class LingBotVAConfig(_RobotKeys, ModelConfig):
    """A frame here is a latent frame: the first image of a clip, or four later ones."""

    refused_settings: ClassVar[dict[str, str]] = {"relative_action_dims": _NO_OFFSETS}

    dit: WanSize = setting(WanSize(), "The transformer.")
    vae: WanVaeSize = setting(WanVaeSize(), "The frozen video autoencoder.")
    vae_weights: str | None = setting(None, "Its file, folder or hub path. Unset: fixed random weights.")
    text: Umt5Size = setting(Umt5Size(), "The frozen text encoder.")
    text_weights: str | None = setting(None, "Its file, folder or hub path. Unset: fixed random weights.")
    max_text_tokens: int = setting(512, "Prompts are cut to this length, and count as padded to it.", least=2)
    # Cameras and actions
    image_size: tuple[int, int] = setting((128, 128), "Height and width that each camera is resized to.")
    image_sizes: dict[str, tuple[int, int]] = setting(
        {}, "Another image_size for the embodiments named.", robot="image_size"
    )
    action_dim: int = setting(30, "Action channels of the model. 0: the widest robot's.", least=0)
    actions_per_frame: int = setting(4, "Robot steps to a latent frame: 4, 8, 12, ...", least=TIME_STRIDE)
    # Training
    clip_frames: tuple[int, int] = setting(
        (128, 128), "Fewest and most frames of a clip, unless its episode ends.", inherit=False
    )
    train_chunks: tuple[int, int] = setting(
        (1, 4), "Fewest and most frames of a chunk, drawn for each step.", inherit=False
    )
    train_windows: tuple[int, int] = setting(
        (4, 64), "Least and most reach of attention in half chunks, drawn for each step.", inherit=False
    )
    video_shift: float = setting(5.0, "Shift of the video's noise levels.", least=1e-6)
    action_shift: float = setting(0.05, "Shift of the actions' noise levels.", least=1e-6)
    noisy_history: float = setting(
        0.5, "Share of clips whose past video is partly noised.", least=0, most=1, inherit=False
    )
    empty_prompts: float = setting(
        0.1, "Share of clips trained without their prompt, for guidance.", least=0, most=1, inherit=False
    )
    # Inference
    chunk_frames: int = setting(4, "Frames predicted at once.", least=2)
    window: int = setting(30, "Half chunks in the key/value cache, counting the one being predicted.", least=2)
    video_steps: int = setting(20, "Euler steps from noise to video.", least=1)
    video_steps_run: int | None = setting(None, "Stop after this many, and act on the video as it is.", least=0)
    action_steps: int = setting(50, "Euler steps from noise to actions.", least=1)
    video_guidance: float = setting(5.0, "Classifier-free guidance of the video. 1: none.", least=1)
    action_guidance: float = setting(1.0, "The same for actions.", least=1)

    def __post_init__(self) -> None:
        dit = self.dit
        require(
            dit.in_channels == dit.out_channels == self.vae.channels,
            f"model.dit.in_channels and out_channels must equal model.vae.channels ({self.vae.channels}).",
        )
        require(dit.text_width == self.text.width, f"model.dit.text_width must be the text's {self.text.width}.")
        require(dit.image_width == 0, "LingBot-VA has no image encoder, so model.dit.image_width must be 0.")
        require(self.actions_per_frame % TIME_STRIDE == 0, f"model.actions_per_frame must divide by {TIME_STRIDE}.")
        require((self.video_steps_run or 0) <= self.video_steps, "model.video_steps_run is over model.video_steps.")
        for name, least in (("clip_frames", 2), ("train_chunks", 1), ("train_windows", 1)):
            low, high = getattr(self, name)
            require(least <= low <= high, f"model.{name} must be two numbers from {least} up, the smaller first.")
        across = PATCH * self.vae.stride
        down = across if self.camera_layout == "row" else 2 * across
        for height, width in (self.image_size, *self.image_sizes.values()):
            require(
                min(height, width) > 0 and height % down == 0 and width % across == 0,
                f"An image size of {height}x{width} does not fit: heights must divide by {down}, widths by {across}.",
            )

    @property
    def image_stride(self) -> int:
        """Robot steps between the images that the model sees."""
        return self.actions_per_frame // TIME_STRIDE

"""The `model:` section of FastWAM. The defaults are the published size and the authors' LIBERO set-up."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from paddle_embodied.backbones.umt5_inputs import Umt5Size
from paddle_embodied.backbones.wan_tokens import PATCH, WanSize
from paddle_embodied.backbones.wan_vae_size import TIME_STRIDE, WanVaeSize
from paddle_embodied.core.chunking import Chunking
from paddle_embodied.core.config import ModelConfig
from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Robot, Transform
from paddle_embodied.core.settings import setting
from paddle_embodied.robots.scaling import Scaling
from paddle_embodied.transforms.relative import RelativeJoints
from paddle_embodied.transforms.vectors import ToggleGrippers

PROMPT = "A video recorded from a robot's point of view executing the following instruction: {task}"


@dataclass(frozen=True, kw_only=True)
class FastWamRobot(RelativeJoints):
    view_size: tuple[int, int] = setting((224, 224), "Height and width of a camera's view.", robot=True)
    mosaic: Literal["row", "robotwin"] = setting(
        "row", "Views side by side, or the first above two others of half its height and width.", robot=True
    )
    delta_action_dims: tuple[int, ...] = setting(
        (), "Action dimensions that the data holds as moves. They are 0 after an episode's end.", robot=True
    )
    toggle_action_dims: tuple[int, ...] = setting(
        (), "When serving: grippers to turn from 0 closed and 1 open into LIBERO's 1 and -1.", inherit=False, robot=True
    )

    def transforms(self, robot: Robot) -> list[Transform]:
        for key in ("delta_action_dims", "toggle_action_dims"):
            require(
                all(0 <= dim < robot.action_dim for dim in getattr(self, key)),
                f"model.{key} must be from 0 to {robot.action_dim - 1}, the action dimensions of '{robot.embodiment}'.",
            )
        # The first step is the last one that a prediction passes through.
        return [
            *([ToggleGrippers(self.toggle_action_dims)] if self.toggle_action_dims else []),
            *super().transforms(robot),
        ]


@dataclass(frozen=True)
class FastWamConfig(FastWamRobot, ModelConfig):
    variant: Literal["uncond", "base", "joint", "idm"] = setting(
        "uncond", "Actions see the present (`uncond`, or `base`), the noisy future (`joint`) or a finished one (`idm`)."
    )
    video: WanSize = setting(WanSize(), "The video expert.")
    expert_width: int = setting(1024, "Width of the action expert. Its depth and heads are the video's.", least=1)
    expert_mlp: int = setting(4096, "Width of the action expert's MLP.", least=1)
    vae: WanVaeSize = setting(WanVaeSize(), "The frozen video autoencoder.")
    vae_weights: str | None = setting(None, "Its weights: a file, a folder or owner/name/path. Unset: random ones.")
    text: Umt5Size = setting(Umt5Size(), "The frozen text encoder.")
    text_weights: str | None = setting(None, "Its weights, likewise.")
    text_tokens: int = setting(128, "Prompts are cut to this length, and count as padded to it.", least=2)
    prompt_template: str = setting(PROMPT, "The prompt, with `{task}` where the instruction goes.")
    clean_prompt: bool = setting(True, "Repair broken Unicode and HTML entities in the prompt, as the authors do.")
    video_frames: int = setting(9, "Frames in a clip, the present included: 5, 9, 13, ...", least=1 + TIME_STRIDE)
    frame_interval: int = setting(4, "Steps from one frame of a clip to the next.", least=1)
    action_horizon: int = setting(32, "Actions predicted at once.", least=1)
    scaling: Scaling = setting("min_max", "How states and actions are scaled.")
    scaled_limit: float | None = setting(5.0, "Scaled states and actions are clipped to ± this. null: never.", least=1)
    video_shift: float = setting(5.0, "Bends the video's noise levels towards noise.", least=1e-3)
    action_shift: float = setting(5.0, "The same for the actions.", least=1e-3)
    action_inference_shift: float | None = setting(None, "Replaces action_shift when sampling.", least=1e-3)
    video_loss_weight: float = setting(1.0, "Weight of the video loss.", least=0, inherit=False)
    action_loss_weight: float = setting(1.0, "Weight of the action loss.", least=0, inherit=False)
    guide_noise_chance: float = setting(
        0.5, "`idm`: how often the future that actions see is noised.", least=0, most=1, inherit=False
    )
    rtc: Chunking = setting(Chunking(), "Real-time chunking.")
    inference_steps: int = setting(10, "Euler steps when sampling.", least=1)

    def __post_init__(self) -> None:
        video = self.video
        require(
            video.in_channels == video.out_channels == self.vae.channels,
            f"model.video.in_channels and out_channels must be model.vae.channels ({self.vae.channels}).",
        )
        require(video.text_width == self.text.width, "model.video.text_width must be model.text.width.")
        require(not video.image_width, "FastWAM has no image encoder. Set model.video.image_width=0.")
        require(
            self.video_frames % TIME_STRIDE == 1, f"model.video_frames must be 5, 9, 13, ..., not {self.video_frames}."
        )
        # The lower views of RoboTwin's mosaic have half the height.
        rows = self.token_side * (2 if self.mosaic == "robotwin" else 1)
        height, width = self.view_size
        require(
            min(height, width) > 0 and height % rows == 0,
            f"model.view_size must be positive, with a height that divides by {rows}; not {height}x{width}.",
        )
        require(not set("{}") & set(self.prompt("")), "model.prompt_template may have no braces but those of {task}.")

    def prompt(self, instruction: str) -> str:
        return self.prompt_template.replace("{task}", instruction)

    @property
    def token_side(self) -> int:
        """Pixels along the side of a video token."""
        return self.vae.stride * PATCH

    @property
    def samples_video(self) -> bool:
        """Whether it needs a future video in order to act."""
        return self.variant in ("joint", "idm")

    @property
    def expert(self) -> WanSize:
        return dataclasses.replace(self.video, width=self.expert_width, mlp=self.expert_mlp)

    @property
    def future_frames(self) -> int:
        """Latent frames after the present one."""
        return self.video_frames // TIME_STRIDE

"""The `model:` section of Diffusion Policy. The defaults are LeRobot's."""

from dataclasses import dataclass
from typing import Literal

from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.settings import setting
from paddle_embodied.models._visuomotor.config import Size, VisuomotorConfig
from paddle_embodied.models.diffusion.schedule import NoiseSchedule
from paddle_embodied.robots.scaling import Scaling

LAST_GROUPS = 8  # of the U-Net's last norm, which in the original does not follow the setting
_OF_THE_UNET = ("widths", "kernel", "groups", "film_scale")


@dataclass(frozen=True)
class MlpSize:
    width: int = setting(192, "Between its blocks. Inside them it is twice that.", least=1)
    blocks: int = setting(3, "Residual blocks.", least=1)


@dataclass(frozen=True)
class DiffusionConfig(VisuomotorConfig):
    observation_steps: int = setting(2, "Frames and states that it sees, ending with the present.", least=1)
    action_horizon: int = setting(64, "Actions denoised at once. They start at the earliest observation.", least=2)
    scaling: Scaling = setting("min_max", "How states and actions are scaled.")
    crop: Size | None = setting(None, "Height and width that are kept of each frame: when serving, the centre.")
    random_crop: bool = setting(True, "In training, crop at a random place.", inherit=False)
    resnet_norm: Literal["batch", "group"] = setting("batch", "The ResNet's norms.")
    separate_encoders: bool = setting(True, "Each camera has a ResNet of its own.")
    keypoints: int = setting(32, "Points in the image that an encoder finds.", least=1)
    widths: tuple[int, ...] = setting((512, 1024, 2048), "The U-Net's channels at each level.")
    kernel: int = setting(5, "Steps that its convolutions span.", least=1)
    groups: int = setting(8, "Of its group norms.", least=1)
    time_width: int = setting(128, "Width of the noise level's embedding.", least=4)
    film_scale: bool = setting(True, "The observations scale each block's channels, besides shifting them.")
    mlp: MlpSize | None = setting(None, "An MLP of this size takes the U-Net's place.")
    noise: NoiseSchedule = setting(NoiseSchedule(), "How actions are noised and denoised.")
    inference_steps: int = setting(100, "Denoising steps when sampling.", least=1)
    noise_draws: int = setting(1, "Draws of noise that share one sample and its encoding.", least=1, inherit=False)
    mask_padding: bool = setting(False, "Actions beyond the episode's ends give no loss.", inherit=False)
    drop_last_steps: int = setting(7, "No sample starts in these last steps of an episode.", least=0, inherit=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.widths
            and self.widths[0] % LAST_GROUPS == 0
            and all(width > 0 and width % self.groups == 0 for width in self.widths),
            f"Each of model.widths must divide by model.groups ({self.groups}), and the first by {LAST_GROUPS}.",
        )
        idle = [key for key in _OF_THE_UNET if self.mlp and getattr(self, key) != getattr(DiffusionConfig, key)]
        require(not idle, f"model.mlp replaces the U-Net, so leave out its {brief(idle)}.")
        halvings = 1 if self.mlp else 2 ** len(self.widths)
        require(
            self.action_horizon % halvings == 0 and self.action_horizon >= self.observation_steps,
            f"model.action_horizon must be a multiple of {halvings} for {len(self.widths)} model.widths, and at least "
            "model.observation_steps.",
        )
        require(self.kernel % 2 and self.time_width % 2 == 0, "model.kernel must be odd, and model.time_width even.")
        require(
            self.inference_steps <= self.noise.levels,
            f"model.inference_steps, or --steps, must be at most model.noise.levels, which is {self.noise.levels}.",
        )
        require(min(self.crop or (1,)) > 0, "model.crop must be a height and a width above 0.")

"""The `model:` section of Cosmos3. The defaults are the size of Cosmos3-Nano."""

from dataclasses import dataclass
from typing import Literal

from paddle_embodied.backbones.sizes import Qwen3Size
from paddle_embodied.backbones.wan_vae_size import TIME_STRIDE, WanVaeSize
from paddle_embodied.core.chunking import Chunking
from paddle_embodied.core.config import ModelConfig
from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Robot, Transform
from paddle_embodied.core.settings import setting
from paddle_embodied.robots.scaling import Scaling
from paddle_embodied.transforms.relative import RelativeJoints
from paddle_embodied.transforms.vectors import FlipDims

ACTION_LAYERS = ("action_proj_in", "action_proj_out", "action_modality_embed")
LEROBOT_VAE_PREFIX = "model.network.vae."
_NANO = Qwen3Size(layers=36, width=4096, heads=32, mlp=12288, rope_base=5e6, rope_sections=(24, 20, 20))
_CANVASES = ((640, 640), (544, 736), (736, 544), (480, 832), (832, 480))


@dataclass(frozen=True, kw_only=True)
class Cosmos3Robot(RelativeJoints):
    flipped_dims: tuple[int, ...] = setting(
        (), "Dimensions of the state and the action that the model sees as 1 - x.", robot=True
    )
    view_description: str = setting("", "A sentence of the caption that says where each camera is.", robot=True)

    def transforms(self, robot: Robot) -> list[Transform]:
        require(
            all(0 <= dim < robot.action_dim for dim in self.flipped_dims),
            f"model.flipped_dims must be below {robot.action_dim}, the action width of '{robot.embodiment}'.",
        )
        return [*([FlipDims(self.flipped_dims)] if self.flipped_dims else []), *super().transforms(robot)]


@dataclass(frozen=True)
class Cosmos3Config(Cosmos3Robot, ModelConfig):
    # Network
    language: Qwen3Size = setting(_NANO, "The size of each of the two streams.")
    vocab_size: int = setting(151_936, "Rows of the token embedding.", least=1)
    vae: WanVaeSize = setting(WanVaeSize(), "The frozen video autoencoder.")
    vae_weights: str | None = setting(
        None, "Its file or folder, a LeRobot policy that holds it, or a hub name. Unset: random."
    )
    max_action_dim: int = setting(64, "Actions and states are padded to this width. 0: the widest robot's.", least=0)
    domains: int = setting(32, "Embodiments that the action layers have weights for.", least=1)
    domain_id: int = setting(
        8, "New robots take the free domains from this one on. DROID is 8.", least=0, robot="first_slot"
    )
    domain_ids: dict[str, int] = setting(
        {}, "Domains by embodiment, for robots that should not follow `domain_id`.", robot="slot"
    )
    train_text_stream: bool = setting(False, "Also train the text stream and the token embedding.", inherit=False)
    restart_action_layers: bool = setting(False, "Do not load the action layers from upstream weights.", inherit=False)
    # Samples
    action_horizon: int = setting(32, "Actions predicted at once. The clip has one frame more.", least=TIME_STRIDE)
    min_horizon: int | None = setting(
        None, "Train on clips from this many actions up. Unset: all are whole.", least=1, inherit=False
    )
    action_offset: int = setting(0, "1 starts the actions at the frame after the observed one.", least=0, most=1)
    use_state: bool = setting(True, "Put the state, if the robot has one, in a clean row before the actions.")
    scaling: Scaling = setting("q99", "How states and actions are scaled.")
    view_size: tuple[int, int] | None = setting(None, "Height and width of every view. Unset: the first camera's.")
    max_view_side: int | None = setting(None, "Larger views are shrunk to this before they are joined.", least=2)
    canvases: tuple[tuple[int, int], ...] = setting(
        _CANVASES, "Heights and widths, of which the nearest in shape is used. []: NVIDIA's for the picture's size."
    )
    pixel_rounding: Literal["nearest", "down"] = setting(
        "nearest", "How the joined views become whole grey levels. NVIDIA and LeRobot round down."
    )
    caption_style: Literal["sentences", "json"] = setting("sentences", "As NVIDIA's DROID policy, or as LeRobot's.")
    max_text_tokens: int = setting(1024, "A longer caption is an error.", least=1)
    # Objective
    caption_dropout: float = setting(
        0.1, "Share of samples that train with an empty caption.", least=0, most=1, inherit=False
    )
    time_distribution: Literal["waver", "uniform", "logitnormal"] = setting(
        "waver", "How noise levels are drawn.", inherit=False
    )
    training_shift: float | None = setting(
        5.0, "Bends the drawn levels towards noise. Unset: 3, 5 or 10, by the canvas's size.", least=1e-3, inherit=False
    )
    video_loss_weight: float = setting(10.0, "Weight of the video term.", least=0, inherit=False)
    action_loss_weight: float = setting(10.0, "Weight of the action term.", least=0, inherit=False)
    # Sampling
    rtc: Chunking = setting(Chunking(), "Real-time chunking.")
    inference_steps: int = setting(30, "UniPC steps when sampling.", least=1)
    sampling_shift: float = setting(5.0, "Bends the sampler's levels towards noise.", least=1e-3)
    guidance_scale: float = setting(1.0, "Guidance against the empty caption. 1 skips that pass.", least=0)
    guidance_interval: tuple[float, float] | None = setting(
        None, "Guide only strictly between these two times, of 0 to 1000. Unset: at every step."
    )

    def __post_init__(self) -> None:
        require(self.language.rope_sections, "model.language.rope_sections must have three counts.")
        require(
            self.action_horizon % TIME_STRIDE == 0 and (self.min_horizon or 0) % TIME_STRIDE == 0,
            f"model.action_horizon and min_horizon must be multiples of {TIME_STRIDE}.",
        )
        require(self.horizons, f"model.min_horizon must not exceed action_horizon ({self.action_horizon}).")
        require(
            all(side > 0 and side % self.vae.stride == 0 for size in self.canvases for side in size),
            f"model.canvases must list heights and widths that are multiples of {self.vae.stride}.",
        )
        require(self.view_size is None or min(self.view_size) > 1, "model.view_size must be at least 2 by 2.")
        if self.guidance_interval:
            low, high = self.guidance_interval
            require(low < high, "model.guidance_interval must give the lower time first.")

    @property
    def horizons(self) -> range:
        """The lengths of training clips, in actions."""
        return range(self.min_horizon or self.action_horizon, self.action_horizon + 1, TIME_STRIDE)

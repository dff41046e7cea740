"""The settings that both versions have. The defaults are those of N1.6."""

from dataclasses import dataclass
from typing import Any, Literal

from paddle_embodied.backbones.sizes import Qwen3Size
from paddle_embodied.core.chunking import RampedChunking
from paddle_embodied.core.config import ModelConfig
from paddle_embodied.core.errors import require
from paddle_embodied.core.settings import setting
from paddle_embodied.models._groot.embodiments import EmbodimentConfig

PUBLISHED_SLOTS = 32


@dataclass(frozen=True)
class HeadSize:
    layers: int = setting(32, "Blocks. They attend in turn to text, actions, images and actions.", least=3)
    heads: int = setting(32, "Attention heads.", least=1)
    head_size: int = setting(48, "Width of a head.", least=1)
    hidden: int = setting(1024, "Width inside the state encoder and the action decoder.", least=1)
    slots: int = setting(PUBLISHED_SLOTS, "Embodiments that have encoders and a decoder of their own.", least=1)
    positions: int = setting(1024, "Rows of the table of action positions.", least=1)
    context_layers: int = setting(0, "Self-attention blocks over the backbone's features.", least=0)
    context_heads: int = setting(32, "Their attention heads.", least=1)
    dropout: float = setting(0.2, "Dropout in the blocks that train.", least=0, most=0.99, inherit=False)

    def __post_init__(self) -> None:
        require(self.width % 2 == 0, "model.head.heads times model.head.head_size must be even.")

    @property
    def width(self) -> int:
        return self.heads * self.head_size


@dataclass(frozen=True)
class GrootConfig(ModelConfig):
    language: Qwen3Size = setting(Qwen3Size(layers=16), "The layers of the language model that are kept.")
    vocab_size: int = setting(151_680, "Rows of the token embedding.", least=1)
    head: HeadSize = setting(HeadSize(), "The action head.")
    action_horizon: int = setting(50, "Action tokens. Those beyond a robot's horizon are padding.", least=1)
    max_state_dim: int = setting(128, "States are padded to this width. 0: the widest robot's.", least=0)
    max_action_dim: int = setting(128, "Actions are padded to this width. 0: the widest robot's.", least=0)
    rtc: RampedChunking = setting(RampedChunking(), "Real-time chunking.")
    inference_steps: int = setting(4, "Euler steps when sampling.", least=1)
    # Robots
    embodiment: EmbodimentConfig = setting(
        EmbodimentConfig(), "For every robot that `embodiments` does not name.", robot="*"
    )
    embodiments: dict[str, EmbodimentConfig] = setting(
        {}, "By the robot's name, which is `data.embodiment`.", robot="*"
    )
    scaling: Literal["min_max", "q99"] = setting("min_max", "The range that is brought to -1..1.")
    clip_outliers: bool = setting(True, "Clip scaled states and action targets to -1..1.")
    use_shipped_statistics: bool = setting(
        True,
        "Keep the statistics in NVIDIA's folder. Unless you set this, N1.6 does and N1.7 does not.",
        inherit=False,
    )
    mask_past_end: bool = setting(
        False, "Leave steps after an episode's end out of the loss. Otherwise the last action repeats.", inherit=False
    )
    # Images and text
    image_edge: int = setting(256, "The short side of every view, in pixels.", least=1, most=2048)
    crop_fraction: float = setting(
        0.95, "Share of each side that the crop keeps. It is random in training, and else centred.", least=0.1, most=1
    )
    pad_to_square: bool = setting(False, "Give each view black borders first.")
    min_image_pixels: int = setting(0, "A view with fewer pixels is enlarged to this many.", least=0)
    color_jitter: tuple[float, float, float, float] = setting(
        (0.3, 0.4, 0.5, 0.08), "Largest changes of brightness, contrast, saturation and hue in training.", inherit=False
    )
    formalize_language: bool = setting(True, "Lower the instruction's case and drop its punctuation.")
    default_instruction: str = setting("", "Stands in for an empty instruction.")
    # Regularising the state
    state_dropout: float = setting(
        0.0, "Chance that a training sample's state is zeroed.", least=0, most=1, inherit=False
    )
    state_token_dropout: float = setting(
        0.0, "Chance that its encoded state is hidden.", least=0, most=1, inherit=False
    )
    state_noise: float = setting(0.0, "Deviation of noise added to its encoded state.", least=0, inherit=False)
    # What trains
    tune_visual: bool = setting(False, "Train the vision tower and its connector.", inherit=False)
    tune_llm: bool = setting(False, "Train the whole language model.", inherit=False)
    tune_top_llm_layers: int = setting(4, "Train this many of its last layers in any case.", least=0, inherit=False)
    tune_projector: bool = setting(True, "Train the state and action encoders and the action decoder.", inherit=False)
    tune_diffusion_model: bool = setting(True, "Train the head's transformer.", inherit=False)
    tune_vlln: bool = setting(True, "Train the norm and the blocks over the backbone's features.", inherit=False)

    def __post_init__(self) -> None:
        head, language = self.head, self.language
        require(
            self.action_horizon <= head.positions,
            f"model.action_horizon {self.action_horizon} is more than model.head.positions {head.positions}.",
        )
        require(
            not head.context_layers or language.width % head.context_heads == 0,
            f"model.language.width {language.width} must divide by model.head.context_heads {head.context_heads}.",
        )
        require(
            self.tune_top_llm_layers <= language.layers,
            f"model.tune_top_llm_layers {self.tune_top_llm_layers} is more than the {language.layers} layers.",
        )
        require(all(0 <= amount <= 1 for amount in self.color_jitter), "model.color_jitter must be between 0 and 1.")


def with_default(name: str, default: Any, **changes: Any) -> Any:
    """The setting `name` with its help and its range, for a version whose default differs."""
    return setting(default, **{**GrootConfig.__dataclass_fields__[name].metadata, **changes})

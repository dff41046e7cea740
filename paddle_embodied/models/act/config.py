"""The `model:` section of ACT. The defaults are LeRobot's."""

from dataclasses import dataclass
from typing import Literal

from paddle_embodied.core.errors import require
from paddle_embodied.core.settings import setting
from paddle_embodied.models._visuomotor.config import VisuomotorConfig
from paddle_embodied.robots.scaling import Scaling


@dataclass(frozen=True)
class ActConfig(VisuomotorConfig):
    action_horizon: int = setting(100, "Actions predicted at once.", least=1)
    scaling: Scaling = setting("mean_std", "How states and actions are scaled.")
    token_width: int = setting(512, "Of the transformers.", least=4)
    heads: int = setting(8, "Attention heads.", least=1)
    mlp: int = setting(3200, "Width inside each MLP.", least=1)
    activation: Literal["relu", "gelu"] = setting("relu", "Of the MLPs.")
    pre_norm: bool = setting(False, "Norms come before each branch, not after its sum.")
    encoder_layers: int = setting(4, "Layers over the observations.", least=1)
    decoder_layers: int = setting(1, "Layers over the actions.", least=1)
    vae_layers: int = setting(4, "Layers that encode a demonstration's style in training. 0: no VAE.", least=0)
    latent_dim: int = setting(32, "Width of that style. When serving it is zero.", least=1)
    kl_weight: float = setting(10.0, "Weight of the style's KL divergence in the loss.", least=0, inherit=False)
    dropout: float = setting(0.1, "In the transformers, attention weights included.", least=0, most=0.9, inherit=False)
    temporal_ensemble: float | None = setting(
        None, "Serve one action a call: the mean of all chunks that cover it, the i-th oldest weighing exp(-i * this)."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.token_width % 4 == self.token_width % self.heads == 0,
            "model.token_width must divide by 4 and by model.heads.",
        )
        require(
            abs(self.temporal_ensemble or 0) * self.action_horizon < 80,
            "With this model.temporal_ensemble, the weights overflow or vanish. The usual value is 0.01.",
        )

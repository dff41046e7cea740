"""The `model:` section of SmolVLA. The defaults are the published size."""

import dataclasses
from dataclasses import dataclass

from paddle_embodied.backbones.sizes import LANGUAGE_500M, TOWER, Qwen3Size, SiglipSize
from paddle_embodied.core.chunking import Chunking
from paddle_embodied.core.config import ModelConfig
from paddle_embodied.core.errors import require
from paddle_embodied.core.settings import setting
from paddle_embodied.models._text.transcripts import TextSettings
from paddle_embodied.robots.scaling import Scaling
from paddle_embodied.transforms.relative import RelativeJoints

LAYERS = 16  # of the language model, that the authors keep
ROPE_BASE = 10_000.0  # whatever SmolVLM2's own config says


@dataclass(frozen=True)
class SmolVlaConfig(RelativeJoints, ModelConfig):
    vision: SiglipSize = setting(TOWER, "The vision tower. Its image_size is that of its table of positions.")
    pixel_shuffle: int = setting(4, "Side of the square of patches that becomes one token.", least=1)
    image_size: int = setting(512, "Frames are fitted into a square of this side.", least=1)
    lagging_positions: bool = setting(False, "Give each patch the position before its own, as transformers 4.57 did.")
    language: Qwen3Size = setting(
        dataclasses.replace(LANGUAGE_500M, layers=LAYERS, rope_base=ROPE_BASE), "The language model's first layers."
    )
    vocab_size: int = setting(49_280, "Rows of the token embedding.", least=1)
    expert_width_multiplier: float = setting(0.75, "The expert's width over the language model's.", least=0.01)
    self_attention_every: int = setting(2, "Every n-th expert layer also attends to the actions. 0: none.", least=0)
    action_horizon: int = setting(50, "Actions predicted at once.", least=1)
    max_action_dim: int = setting(32, "Actions are padded to this width.", least=1)
    max_state_dim: int = setting(32, "States are padded to this width.", least=1)
    max_text_tokens: int = setting(48, "A longer instruction is an error.", least=1)
    inference_steps: int = setting(10, "Euler steps when sampling.", least=1)
    rtc: Chunking = setting(Chunking(), "Real-time chunking.")
    scaling: Scaling = setting("mean_std", "How states and actions are scaled.")
    text: TextSettings = setting(TextSettings(), "Learning conversations.")
    freeze_vision_encoder: bool = setting(True, "Freeze the vision tower, but not its connector.", inherit=False)
    train_expert_only: bool = setting(True, "Freeze all of SmolVLM2.", inherit=False)
    train_state_proj: bool = setting(True, "Train the layer that makes the state's token.", inherit=False)

    def __post_init__(self) -> None:
        token_side, language = self.vision.patch * self.pixel_shuffle, self.language
        require(self.image_size % token_side == 0, f"model.image_size must divide by {token_side}, a token's side.")
        require(
            self.expert.width % 2 == 0 and self.expert.width,
            f"model.expert_width_multiplier makes the expert {self.expert.width} wide, and that must be even.",
        )
        require(
            (language.rope_base, language.qk_norm, language.rope_sections) == (ROPE_BASE, False, ()),
            "SmolVLA fixes rope_base, rope_sections and qk_norm of model.language. Leave them out.",
        )
        require(
            self.freeze_vision_encoder or not self.train_expert_only,
            "model.train_expert_only freezes the vision tower too. To train it, set that to false as well.",
        )

    @property
    def image_tokens(self) -> int:
        return (self.image_size // (self.vision.patch * self.pixel_shuffle)) ** 2

    @property
    def expert(self) -> Qwen3Size:
        width = int(self.language.width * self.expert_width_multiplier)
        mlp = 256 * max(1, -(-4 * (2 * width // 3) // 256))  # Llama's rule: 8/3 of the width, rounded up
        return dataclasses.replace(self.language, width=width, mlp=mlp)

    def attends_to_actions(self, layer: int) -> bool:
        return bool(self.self_attention_every) and layer % self.self_attention_every == 0

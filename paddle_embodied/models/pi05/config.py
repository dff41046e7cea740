"""The `model:` section of π0.5, and what π0 shares of it. The defaults are the published size."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, Literal

from paddle_embodied.backbones.sizes import GemmaSize, SiglipSize
from paddle_embodied.core.chunking import TrainedChunking
from paddle_embodied.core.config import ModelConfig
from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Robot, Transform
from paddle_embodied.core.settings import setting
from paddle_embodied.models._text.transcripts import TextSettings
from paddle_embodied.models.pi05.aloha import AdaptAloha
from paddle_embodied.models.pi05.memory import Memory
from paddle_embodied.robots.scaling import Scaling
from paddle_embodied.transforms.relative import RelativeJoints

TOKENIZER = "google/paligemma-3b-pt-224"  # the one that the published weights need


@dataclass(frozen=True)
class FastSettings:
    """The language model also learns each chunk as FAST tokens. They are not used when serving."""

    tokenizer: str | None = setting(
        None, "physical-intelligence/fast, or a folder from `fit-fast`. Unset: no such loss."
    )
    weight: float = setting(1.0, "Of that loss.", least=0, inherit=False)
    codes: int = setting(2048, "Ids that are kept for its codes. Text never has them.", least=1)
    skip: int = setting(1152, "Code k has the id vocab_size - 1 - skip - k.", least=0)
    max_tokens: int = setting(256, "A chunk's tokens are cut to this many, as in LeRobot.", least=16, inherit=False)


@dataclass(frozen=True)
class SubtaskSettings:
    predict: bool = setting(
        False, "Write the next subtask, and act on that. data.subtask_key turns it on.", inherit=False
    )
    share: float = setting(
        0.3, "Of the samples that have a subtask: those that learn it, not actions.", least=0, most=1
    )
    max_tokens: int = setting(128, "A subtask is cut to this many tokens when serving.", least=1)


@dataclass(frozen=True, kw_only=True)
class Pi05Robot(RelativeJoints):
    adapt_to_pi: bool = setting(
        False, "Convert an ALOHA's joint signs and grippers to the base model's, as openpi does.", robot=True
    )

    def transforms(self, robot: Robot) -> list[Transform]:
        return [*([AdaptAloha.of(robot)] if self.adapt_to_pi else []), *super().transforms(robot)]


@dataclass(frozen=True)
class PiConfig(Pi05Robot, ModelConfig):
    title: ClassVar[str]  # for messages
    state_tokens: ClassVar[int]  # that come before a chunk's actions in the expert

    vision: SiglipSize = setting(SiglipSize(), "The vision tower.")
    language: GemmaSize = setting(GemmaSize(), "The language model.")
    expert_width: int = setting(
        1024, "Width of the action expert. Its depth and heads are the language model's.", least=2
    )
    expert_mlp: int = setting(4096, "Width of the action expert's MLP.", least=1)
    vocab_size: int = setting(257_152, "Rows of the token embedding.", least=1)
    action_horizon: int = setting(50, "Actions predicted at once.", least=1)
    max_action_dim: int = setting(32, "Actions are padded to this width. 0: the widest robot's.", least=0)
    max_text_tokens: int = setting(200, "A longer prompt is an error.", least=1)
    rtc: TrainedChunking = setting(TrainedChunking(), "Real-time chunking.")
    inference_steps: int = setting(10, "Euler steps when sampling.", least=1)
    float32_times: bool = setting(
        False, "Round the sampler's times as openpi does, which moves actions by about 1e-5 of their range."
    )
    resize_method: Literal["bilinear", "bilinear_8bit"] = setting(
        "bilinear", "`bilinear` is LeRobot's. `bilinear_8bit` is openpi's, which also smooths when it shrinks."
    )
    image_border: float = setting(
        -1.0, "The value around a frame that is not square, where black is -1. LeRobot used -3 up to 0.4.4."
    )
    scaling: Scaling = setting("q99", "How states and actions are scaled.")
    freeze_vision_encoder: bool = setting(False, "Freeze the vision tower.", inherit=False)
    train_expert_only: bool = setting(
        False, "Freeze the vision tower, its projector and the language model.", inherit=False
    )
    text: TextSettings = setting(TextSettings(), "Learning conversations and subtasks.")
    fast: FastSettings = setting(FastSettings(), "Learning actions as tokens too.")
    subtasks: SubtaskSettings = setting(SubtaskSettings(), "Predicting subtasks.")
    knowledge_insulation: bool = setting(False, "The flow loss trains only the action expert.", inherit=False)
    flow_weight: float = setting(1.0, "Of the flow loss, beside the token losses.", least=0, inherit=False)
    noise_draws: int = setting(1, "Draws of noise and time that share one pass of the prefix.", least=1, inherit=False)
    jax_lora_scales: tuple[float, float] | None = setting(
        None, "To open openpi's LoRA runs: alpha / rank in the language model and the expert. Unset: 1.", inherit=False
    )

    def __post_init__(self) -> None:
        require(self.expert_width % 2 == 0, "model.expert_width must be even.")
        require(self.rtc.max_delay < self.action_horizon, "model.rtc.max_delay must be below model.action_horizon.")
        require(
            not (self.fast.tokenizer and self.train_expert_only),
            "model.fast trains the language model, and model.train_expert_only freezes that. Leave one out.",
        )
        require(
            not self.fast.tokenizer or self.fast_ids.start >= 0,
            f"model.fast.codes ({self.fast.codes}) and .skip ({self.fast.skip}) must fit in model.vocab_size "
            f"({self.vocab_size}). Lower them.",
        )

    @property
    def has_head(self) -> bool:
        """Whether the language model is whole, with its last layer's output, its last norm and `lm_head`."""
        return self.text.head or self.subtasks.predict or bool(self.fast.tokenizer)

    @property
    def mixes_frames_every(self) -> int:
        """0 if the vision tower sees single frames."""
        return 0

    @property
    def fast_ids(self) -> range:
        end = self.vocab_size - self.fast.skip
        return range(end - self.fast.codes, end)

    @property
    def expert(self) -> GemmaSize:
        return dataclasses.replace(self.language, width=self.expert_width, mlp=self.expert_mlp)


@dataclass(frozen=True)
class Pi05Config(PiConfig):
    title = "π0.5"
    state_tokens = 0

    state_in_prompt: bool = setting(True, "Write the state into the prompt.")
    prompt_format: Literal["lerobot", "openpi", "dialogue"] = setting(
        "lerobot",
        "`Task: ...;`, or without a state openpi's bare instruction, or always `User: ...` as in fineart_vla.",
    )
    prompt_state_dim: int = setting(
        0, "Pad the prompt's state with zeros to this width, as LeRobot did up to 0.4.4. 0: no padding.", least=0
    )
    memory: Memory = setting(Memory(), "Earlier frames and states.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not self.memory.images or self.memory.mix_every <= self.vision.layers,
            f"model.memory.mix_every must be at most the vision tower's {self.vision.layers} layers.",
        )

    @property
    def mixes_frames_every(self) -> int:
        return self.memory.mix_every if self.memory.images else 0

"""The `model:` section of X-VLA. The defaults are the published size."""

from dataclasses import dataclass
from typing import Literal

from paddle_embodied.backbones.sizes import BartSize, DavitSize
from paddle_embodied.core.config import ModelConfig
from paddle_embodied.core.errors import require
from paddle_embodied.core.settings import setting
from paddle_embodied.robots.scaling import Scaling
from paddle_embodied.transforms.relative import RelativeJoints

# The domains by `robot_type`, in the authors' checkpoints.
DOMAINS = {
    "Bridge": 0,
    "RT1": 1,
    "Calvin": 2,
    "libero": 3,
    "widowx-air": 4,
    "AIR-AGILEX-HQ": 5,
    "robotwin2_abs_ee": 6,
    "robotwin2_clean": 6,
    "robocasa-human": 7,
    "VLABench": 8,
    "AGIBOT-challenge": 9,
    "AIR-AGILEX": 10,
    "robomind-franka": 11,
    "robomind-ur": 12,
    "Droid-Left": 13,
    "Droid-Right": 14,
    "AGIBOT": 15,
    "robomind-agilex": 16,
    "robomind-franka-dual": 17,
    "AIRBOT": 18,
}
FIRST_UNPUBLISHED = max(DOMAINS.values()) + 1


@dataclass(frozen=True)
class HeadSize:
    layers: int = setting(24, "Transformer blocks.", least=1)
    width: int = setting(1024, "Width of a token.", least=1)
    heads: int = setting(16, "Attention heads.", least=1)
    mlp: int = setting(4096, "Width of the MLP.", least=1)
    positions: int = setting(512, "The most action, image and text tokens in a sample.", least=1)
    soft_prompts: int = setting(32, "Learnt tokens of each domain.", least=0)
    time_width: int = setting(32, "Width of the time's sinusoid.", least=2)
    dropout: float = setting(0.1, "On attention weights and in the MLP.", least=0, most=0.99, inherit=False)

    def __post_init__(self) -> None:
        require(self.width % self.heads == 0, f"model.head.width {self.width} must divide by its {self.heads} heads.")
        require(self.time_width % 2 == 0, "model.head.time_width must be even.")


@dataclass(frozen=True)
class XvlaConfig(RelativeJoints, ModelConfig):
    vision: DavitSize = setting(DavitSize(), "Florence-2's vision tower.")
    language: BartSize = setting(BartSize(), "Florence-2's text encoder.")
    head: HeadSize = setting(HeadSize(), "The transformer that predicts actions.")
    action_mode: Literal["ee6d", "agibot_ee6d", "joint", "auto"] = setting(
        "ee6d", "What the action's columns mean, and so their losses. `auto` fits any robot."
    )
    action_horizon: int = setting(30, "Actions predicted at once.", least=1)
    max_action_dim: int = setting(20, "`auto` pads actions to this width. 0: the widest robot's.", least=0)
    use_state: bool = setting(True, "Give the network the robot's state.")
    max_state_dim: int = setting(20, "States are padded to this width. 0: the widest robot's.", least=0)
    scaling: Scaling = setting("identity", "How states and actions are scaled.")
    num_domains: int = setting(30, "Robots that can have weights of their own.", least=1)
    domains: dict[str, int] = setting(
        {}, "Each embodiment's domain. Unlisted: its published one, else a free one.", robot="slot"
    )
    first_free_domain: int = setting(0, "Lower domains belong to other robots, so a new robot takes none.", least=0)
    domain_projections: bool = setting(False, "Project image and text features with each domain's own weights.")
    views: int = setting(3, "Camera slots. 0: as many as the robot with most cameras has.", least=0)
    absent_camera: Literal["keep_slot", "move_up"] = setting(
        "keep_slot", "An absent camera leaves its slot empty or, as in LeRobot, later cameras move up."
    )
    resize: Literal["stretch", "stretch_8bit", "pad"] = setting(
        "stretch", "How frames are made square. The authors stretch them and round to 8 bits; LeRobot pads them."
    )
    text_tokens: int = setting(50, "Prompts are padded to this length. A longer one is an error.", least=1)
    inference_steps: int = setting(10, "Denoising steps when sampling.", least=1)

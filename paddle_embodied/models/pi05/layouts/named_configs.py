"""The configs in openpi's code, which say what its checkpoints do not. `robot.embodiment` may name one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paddle_embodied.core.errors import require
from paddle_embodied.core.layouts import RobotSettings
from paddle_embodied.robots.conventions import Conventions

_LIBERO = RobotSettings(
    cameras=("image", "wrist_image"), state_dim=8, action_dim=7, fps=10, conventions=Conventions(replan_steps=5)
)
_DROID = RobotSettings(cameras=("exterior_image_1_left", "wrist_image_left"), state_dim=8, action_dim=8, fps=15)
_ALOHA = RobotSettings(cameras=("cam_high", "cam_left_wrist", "cam_right_wrist"), state_dim=14, action_dim=14, fps=50)
_ALOHA_SIM = RobotSettings(cameras=("cam_high",), state_dim=14, action_dim=14, fps=50)
_ALOHA_JOINTS = (*range(6), *range(7, 13))


@dataclass(frozen=True)
class NamedConfig:
    asset: str  # the folder of its statistics
    robot: RobotSettings
    action_horizon: int = 50
    relative_action_dims: Sequence[int] = ()
    adapt_to_pi: bool = False
    state_in_prompt: bool = True  # only π0.5 has the choice
    default_prompt: str | None = None

    def settings(self, keys: Sequence[str]) -> dict[str, Any]:
        values = vars(self) | {"relative_action_dims": list(self.relative_action_dims)}
        return {key: values[key] for key in keys}


def _aloha(prompt: str | None = None) -> NamedConfig:
    return NamedConfig("trossen", _ALOHA, relative_action_dims=_ALOHA_JOINTS, adapt_to_pi=True, default_prompt=prompt)


_PI0_LIBERO = NamedConfig("physical-intelligence/libero", _LIBERO, relative_action_dims=range(6))
NAMED_CONFIGS = {  # by the network's title
    "π0.5": {
        "pi05_libero": NamedConfig("physical-intelligence/libero", _LIBERO, 10, state_in_prompt=False),
        "pi05_droid": NamedConfig("droid", _DROID, 15),
        "pi05_aloha": _aloha(),
        "pi05_aloha_pen_uncap": _aloha("uncap the pen"),
        "pi05_droid_finetune": NamedConfig("droid", _DROID, 16),
        "pi05_full_droid_finetune": NamedConfig("droid", _DROID, 16, range(7)),
        "pi05_droid_jointpos_polaris": NamedConfig("droid", _DROID, 15, range(7)),
    },
    "π0": {
        "pi0_libero": _PI0_LIBERO,
        "pi0_droid": NamedConfig("droid", _DROID, 10),
        "pi0_aloha": _aloha(),
        "pi0_aloha_sim": NamedConfig(
            "lerobot/aloha_sim_transfer_cube_human", _ALOHA_SIM, adapt_to_pi=True, default_prompt="Transfer cube"
        ),
        "pi0_aloha_towel": _aloha("fold the towel"),
        "pi0_aloha_tupperware": _aloha("open the tupperware and put the food on the plate"),
        "pi0_aloha_pen_uncap": _aloha("uncap the pen"),
        "pi0_libero_low_mem_finetune": _PI0_LIBERO,
        "pi0_droid_jointpos_polaris": NamedConfig("droid", _DROID, 10, range(7)),
        "pi0_droid_jointpos_100k_polaris": NamedConfig("droid", _DROID, 10, range(7)),
    },
}


def named_config(name: str | None, title: str) -> NamedConfig | None:
    """None if the name is only the user's own for the robot."""
    owners = [other for other, configs in NAMED_CONFIGS.items() if name in configs]
    owners += ["π0-FAST"] if (name or "").startswith("pi0_fast") else []
    require(
        owners in ([], [title]),
        f"robot.embodiment={name} names openpi's config of a {''.join(owners)}, and these weights are a {title}'s. "
        f"Choose one of: {', '.join(NAMED_CONFIGS[title])}.",
    )
    return NAMED_CONFIGS[title].get(name or "")

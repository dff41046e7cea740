"""Where the server is, and what LeRobot must know of its policy."""

from dataclasses import dataclass, field
from typing import Any

from lerobot.configs.policies import PreTrainedConfig
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.utils.constants import ACTION, OBS_IMAGE, OBS_IMAGES, OBS_STATE

from lerobot_policy_paddle_embodied.connection import ServerError

NO_TRAINING = "This policy only forwards observations to a server. Train with `paddle-embodied train`."


def feature_name(camera: str) -> str:
    return camera if camera.startswith(OBS_IMAGE) else f"{OBS_IMAGES}.{camera}"


@PreTrainedConfig.register_subclass("paddle_embodied")
@dataclass
class PaddleEmbodiedConfig(PreTrainedConfig):
    server: str = "ws://127.0.0.1:8000"  # its key is read from PADDLE_EMBODIED_API_KEY, and is never stored
    timeout: float = 60.0  # seconds for one answer
    embodiment: str | None = None  # if the policy knows several robots
    prompt: str | None = None  # replaces LeRobot's task
    absent_cameras: list[str] = field(default_factory=list)  # of the policy, that this robot lacks
    robot_joints: list[str] | None = None  # the robot's own names for the policy's joints, in the policy's order
    n_action_steps: int | None = None  # played from each chunk. Unset: the checkpoint's number, else all
    seed: int = 0  # of the first episode's noise
    device: str | None = "cpu"
    push_to_hub: bool = False
    # These are the server's to say.
    chunk_size: int | None = None
    rtc_training_max_delay: int = 0
    action_feature_names: list[str] | None = None  # with these, a rollout puts the joints in the order of training

    def robot_in(self, metadata: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The name and the description of the robot that is meant."""
        robots = metadata.get("robots")
        if not robots:
            raise ServerError(f"{self.server} is not a `paddle-embodied serve`.")
        name = self.embodiment or metadata.get("embodiment") or (next(iter(robots)) if len(robots) == 1 else None)
        if name not in robots:
            raise ServerError(f"Set `embodiment` to one of the policy's robots: {', '.join(robots)}.")
        return name, robots[name]

    def take_from(self, metadata: dict[str, Any]) -> None:
        """Fills in what the server says. Joints that were stored earlier must still be the same."""
        self.embodiment, robot = self.robot_in(metadata)
        names, state_names = robot["action_names"] or None, robot["state_names"]
        if self.robot_joints and len(self.robot_joints) != robot["action_dim"]:
            raise ServerError(f"`robot_joints` must name the policy's {robot['action_dim']} joints: {names or ''}")
        stored_width = self.action_feature.shape[0] if self.action_feature else robot["action_dim"]
        if stored_width != robot["action_dim"] or self.action_feature_names not in (None, names, self.robot_joints):
            raise ServerError(
                f"The server's policy has the actions {names or robot['action_dim']}, and LeRobot expects "
                f"{self.action_feature_names or stored_width}. Check the server, or write the policy's folder again."
            )
        if names and names != state_names and sorted(names) == sorted(state_names):
            raise ServerError("The policy's state and action order their joints differently, and LeRobot's do not.")
        self.action_feature_names, self.chunk_size = self.robot_joints or names, robot["horizon"]
        self.rtc_training_max_delay = (metadata["real_time_chunking"] or {}).get("max_delay") or 0
        self._choose_action_steps(robot, metadata["streams"])
        cameras = {feature_name(camera): size for camera, size in robot["cameras"].items()}
        if not set(self.absent_cameras) <= set(cameras):
            raise ServerError(f"`absent_cameras` must be among the policy's: {', '.join(cameras)}.")
        self.input_features = {
            name: PolicyFeature(FeatureType.VISUAL, (3, *size))
            for name, size in cameras.items()
            if name not in self.absent_cameras
        }
        if robot["state_dim"]:
            self.input_features[OBS_STATE] = PolicyFeature(FeatureType.STATE, (robot["state_dim"],))
        self.output_features = {ACTION: PolicyFeature(FeatureType.ACTION, (robot["action_dim"],))}

    def check_joints(self, driven: list[str]) -> None:
        """LeRobot would drive joints of other names by their position."""
        if self.action_feature_names and set(driven) != set(self.action_feature_names):
            raise ServerError(
                f"The policy's joints are {self.action_feature_names}, and the robot's are {driven}. If they are the "
                "same joints, list the robot's names in the policy's order in --policy.robot_joints."
            )

    def _choose_action_steps(self, robot: dict[str, Any], streams: bool) -> None:
        if streams:
            if self.n_action_steps is not None:
                raise ServerError("This policy's chunks must be played to their end. Leave `n_action_steps` out.")
            return
        horizon = robot["horizon"]
        if self.n_action_steps is None:
            self.n_action_steps = min(robot["conventions"].get("replan_steps") or horizon, horizon)
        if not 1 <= self.n_action_steps <= horizon:
            raise ServerError(f"`n_action_steps` must be from 1 to the policy's horizon, {horizon}.")

    def validate_features(self) -> None:
        """The server checks each observation."""

    @property
    def observation_delta_indices(self) -> None:
        return None

    @property
    def action_delta_indices(self) -> None:
        return None

    @property
    def reward_delta_indices(self) -> None:
        return None

    def get_optimizer_preset(self) -> Any:
        raise NotImplementedError(NO_TRAINING)

    def get_scheduler_preset(self) -> None:
        return None

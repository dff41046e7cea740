"""The policy as LeRobot sees it. It has no weights, and its actions are in the robot's units."""

import collections
import itertools
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from lerobot.policies.pretrained import PreTrainedPolicy
from lerobot.utils.constants import OBS_STATE

from lerobot_policy_paddle_embodied.configuration_paddle_embodied import (
    NO_TRAINING,
    PaddleEmbodiedConfig,
    feature_name,
)
from lerobot_policy_paddle_embodied.connection import Connection, ServerError

logger = logging.getLogger(__name__)


def _to_pixels(frames: torch.Tensor) -> np.ndarray:
    """From LeRobot's [B, 3, H, W] in 0..1, back to the camera's [B, H, W, 3]."""
    if frames.is_floating_point():
        frames = (frames.float() * 255).round().clamp(0, 255)
    return frames.to("cpu", torch.uint8).permute(0, 2, 3, 1).numpy()


def _to_numbers(values: torch.Tensor) -> np.ndarray:
    return values.detach().to("cpu", torch.float32).numpy()


class PaddleEmbodiedPolicy(PreTrainedPolicy):
    config_class = PaddleEmbodiedConfig
    name = "paddle_embodied"

    def __init__(self, config: PaddleEmbodiedConfig, **_: Any) -> None:
        super().__init__(config)
        self._connections = [Connection(config.server, config.timeout)]  # one for each environment of a batch
        self._metadata = self._connections[0].metadata
        config.take_from(self._metadata)
        self._robot = config.robot_in(self._metadata)[1]
        self._offsets = self._robot.get("history") or {"frames": [0], "states": [0]}
        self._span = -min(self._offsets["frames"][0], self._offsets["states"][0])
        self._seeds = itertools.count(config.seed)
        self._has_warned = False
        self.reset()

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: Any, *, config: PaddleEmbodiedConfig | None = None, **_: Any
    ) -> "PaddleEmbodiedPolicy":
        """The folder has only `config.json`."""
        return cls(config or PaddleEmbodiedConfig.from_pretrained(pretrained_name_or_path)).eval()

    def reset(self) -> None:
        self._action_queue: collections.deque[torch.Tensor] = collections.deque()
        self._seen: dict[int, dict[str, np.ndarray]] = {}  # by step: the features that a call may still need
        self._step = self._last_call = -1
        self._episodes_begun = 0

    def supports_rtc(self) -> bool:
        return bool(self._metadata["real_time_chunking"]) and not self._span

    def init_rtc_processor(self) -> None:
        """LeRobot calls this when a rollout uses real-time chunking."""
        method = self._metadata["real_time_chunking"]["method"]
        logger.info(f"The server continues each chunk ({method}). Its model.rtc settings choose how, not LeRobot's.")

    def select_action(self, batch: dict[str, Any], **_: Any) -> torch.Tensor:
        if not self._action_queue or self._span or self._metadata["streams"]:
            self._remember(batch)
        if not self._action_queue:
            chunk = self._predict(self._observations(batch))
            self._action_queue.extend(chunk[:, : self.config.n_action_steps].unbind(1))
        return self._action_queue.popleft()

    def predict_action_chunk(
        self,
        batch: dict[str, Any],
        inference_delay: int | None = None,
        prev_chunk_left_over: torch.Tensor | None = None,
        **_: Any,
    ) -> torch.Tensor:
        if self._span:
            raise ServerError(
                "This policy looks at earlier steps, and LeRobot shows every step only to `select_action`. Use "
                "--inference.type=sync, or paddle_embodied's ActionStream."
            )
        self._remember(batch)
        observations = self._observations(batch)
        if prev_chunk_left_over is not None:
            rests = _to_numbers(prev_chunk_left_over.expand(len(observations), -1, -1))
            for observation, rest in zip(observations, rests, strict=True):
                observation |= {"previous_actions": rest, "delay": int(inference_delay or 0)}
        return self._predict(observations)

    def _predict(self, observations: list[dict[str, Any]]) -> torch.Tensor:
        try:
            replies = self._exchange(observations)
        except BaseException:  # an answer that is still on its way must not be taken for a later one
            self._disconnect()
            raise
        warnings = [warning for reply in replies for warning in reply.get("warnings", ())]
        if warnings and not self._has_warned:
            self._has_warned = True
            logger.warning(warnings[0])
        return torch.from_numpy(np.stack([reply["actions"] for reply in replies])).to(self.config.device)

    def _exchange(self, observations: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """All are sent before any answer is read, so that the server can run them as a batch."""
        while len(self._connections) < len(observations):
            self._connections.append(Connection(self.config.server, self.config.timeout))
            if any(self._connections[-1].metadata[key] != self._metadata[key] for key in ("weights", "robots")):
                raise ServerError(f"{self.config.server} now serves another policy. Start again if that is meant.")
        connections = self._connections[: len(observations)]
        for connection in connections[self._episodes_begun :]:
            connection.send({"reset": True, "seed": next(self._seeds)})
            connection.receive()
            self._episodes_begun += 1
        for connection, observation in zip(connections, observations, strict=True):
            connection.send(observation)
        return [connection.receive() for connection in connections]

    def _disconnect(self) -> None:
        for connection in self._connections:
            connection.close()
        self._connections = []
        self.reset()

    def _remember(self, batch: dict[str, Any]) -> None:
        missing = [name for name in self.config.input_features if name not in batch]
        if missing:
            given = ", ".join(name for name in batch if name.startswith("observation."))
            raise ServerError(
                f"The policy needs {', '.join(missing)}, and LeRobot gives {given}. Pair them with --rename_map, or "
                "list a camera that the robot lacks in --policy.absent_cameras."
            )
        self._step += 1
        oldest = min(self._step - self._span, self._last_call + 1 if self._metadata["streams"] else self._step)
        self._seen = {step: seen for step, seen in self._seen.items() if step >= oldest}
        self._seen[self._step] = {
            name: (_to_numbers if name == OBS_STATE else _to_pixels)(batch[name]).copy()
            for name in self.config.input_features
        }

    def _earlier(self, name: str, offsets: Iterable[int]) -> np.ndarray:
        """[B, T, ...]. Before the episode's start its first step repeats, as in training."""
        return np.stack([self._seen[max(0, self._step + offset)][name] for offset in offsets], axis=1)

    def _observations(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        shown = range(self._last_call + 1 - self._step, 1) if self._metadata["streams"] else self._offsets["frames"]
        names = {camera: feature_name(camera) for camera in self._robot["cameras"]}
        videos = {
            camera: self._earlier(name, shown) for camera, name in names.items() if name in self._seen[self._step]
        }
        self._last_call = self._step
        rows = len(batch[next(iter(self.config.input_features))])
        states: Any = [None] * rows
        if self._robot["state_dim"]:
            states = self._earlier(OBS_STATE, self._offsets["states"])
            states = states[:, 0] if states.shape[1] == 1 else states
        tasks = batch.get("task") or ""
        tasks = [tasks] * rows if isinstance(tasks, str) else tasks
        return [
            {
                "images": dict.fromkeys(self._robot["cameras"]) | {name: video[row] for name, video in videos.items()},
                "state": states[row],
                "step": self._step,
                "prompt": self.config.prompt or tasks[row] or None,  # with None, the server's --default-prompt counts
                "embodiment": self.config.embodiment,
            }
            for row in range(rows)
        ]

    def forward(self, batch: dict[str, Any]) -> Any:
        raise NotImplementedError(NO_TRAINING)

    def get_optim_params(self) -> Any:
        raise NotImplementedError(NO_TRAINING)

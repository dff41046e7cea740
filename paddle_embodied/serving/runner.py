"""From raw observations to actions in robot units."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.core import advantage
from paddle_embodied.core.chunking import Steering
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import digest, short_name
from paddle_embodied.core.model import Model, Offers
from paddle_embodied.core.processors import CoTrainingProcessor
from paddle_embodied.core.sample import Draw, Robot, Sample
from paddle_embodied.serving import observations
from paddle_embodied.serving.history import Lookback
from paddle_embodied.transforms.pipeline import InverseTransform, Pipeline

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    """An observation that has been checked and transformed, and is ready for the network."""

    session: "PolicyRunner"
    draw: Draw
    sample: Sample
    inverse: InverseTransform
    steering: Steering | None
    warnings: list[str]
    unlabelled: Sample | None = None  # for guidance: the same without its advantage label
    subtask: str | None = None
    kept: np.ndarray | None = None  # the first actions, where the robot is playing them already


class PolicyRunner:
    """A policy with the memory of one episode. Noise depends on the seed and on the calls since the last reset.

    The policy takes NumPy arrays. `PaddleRunner` is for one that takes tensors.
    """

    def __init__(
        self,
        policy: Any,
        family: Model,
        pipeline: Pipeline,
        seed: int = 0,
        embodiment: str | None = None,
        computing: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
        overrides: Mapping[str, Any] | None = None,
        checkpoint: str = "",
    ) -> None:
        """`embodiment` is the robot of an observation that names none. `computing` sets the device and its autocast.
        `overrides` are the model's settings that were given in place of the stored ones. `checkpoint` is its path.
        """
        self.policy, self.family, self.pipeline, self.seed = policy, family, pipeline, seed
        self.embodiment, self.computing, self.overrides = embodiment, computing, overrides
        self.checkpoint = checkpoint
        self.chunking = Offers.of(policy).chunking
        self.guidance = family.config.advantage_guidance or 0.0
        require(
            self.guidance in (0, 1) or Offers.of(policy).guidance,
            f"{family.config.model_type} has no guidance by advantage. Set model.advantage_guidance=1.",
        )
        self._windows = {name: family.episodes.served_window(robot) for name, robot in family.robots.items()}
        self.distorted_cameras: set[str] = set()  # those that have been warned of, in any session
        self.can_batch = False  # until `warm_up` has seen that the policy remembers nothing between calls
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Starts a new episode."""
        self.seed = self.seed if seed is None else seed
        self._memory: Any = None
        self._calls = 0

    def session(self) -> Self:
        """Another runner on the same weights, with an episode of its own."""
        twin = copy.copy(self)
        twin.reset()
        return twin

    @property
    def metadata(self) -> dict[str, Any]:
        return {
            "model_type": self.family.config.model_type,
            "streams": self.family.episodes.streams,
            "takes_prompt": self.family.reads_text,
            "denoising_steps": getattr(self.family.config, self.family.steps_setting, None),
            "real_time_chunking": self.chunking.describe() if self.chunking else None,
            "robots": {name: self._described(robot) for name, robot in self.family.robots.items()},
            "embodiment": self.embodiment,
            "checkpoint": short_name(self.checkpoint),
            "weights": self._fingerprint(),
            "overridden": sorted(self.overrides or ()),  # the model's settings that are not the checkpoint's
        }

    def _described(self, robot: Robot) -> dict[str, Any]:
        episodes = self.family.episodes
        columns = self.family.embodiments[robot.embodiment].predicted_columns
        return {
            "cameras": {camera: list(size) for camera, size in robot.active_cameras.items()},
            "state_dim": robot.state_dim,
            "action_dim": len(columns),
            "state_names": list(robot.state_names),
            "action_names": [robot.action_names[column] for column in columns] if robot.action_names else [],
            "horizon": None if episodes.streams else episodes.horizon(robot),
            "history": self.lookback(robot).describe(),
            "fps": robot.fps,
            "conventions": dataclasses.asdict(robot.conventions),
        }

    def lookback(self, robot: Robot) -> Lookback:
        return Lookback.of(self._windows[robot.embodiment], self.family.episodes.streams)

    def _fingerprint(self) -> str:
        """Tells one policy from another, by its weights and by settings such as --steps."""
        marks = self._marks_of_weights()
        return digest([*marks, sorted(self.overrides.items())] if self.overrides else marks)

    def _marks_of_weights(self) -> list[bytes]:
        return [self.policy.mark]

    def _running(self) -> contextlib.AbstractContextManager[Any]:
        return self.computing()

    def _as_inputs(self, batch: Any) -> Any:
        return batch

    def infer(
        self, observation: Mapping[str, Any], noise: np.ndarray | None = None, video_noise: np.ndarray | None = None
    ) -> dict[str, Any]:
        """`images` maps each camera to uint8 RGB [H, W, 3], to [T, H, W, 3] ending with the present, to the bytes of
        a JPEG, or to None if it is absent. `state` is [D] and `prompt` is text. `embodiment` is needed if the policy
        knows several. For real-time chunking, add `previous_actions` [K, D], from this step on, and `delay`.
        If the metadata has a `history`, let `History` make the observation.

        `noise`, [horizon, padded width], replaces the noise that sampling starts from. A policy that also samples
        video takes that noise as `video_noise`. The result has `actions`, and `warnings` if there are any. A policy
        that has learnt subtasks also returns the `subtask` that it chose. Sending that back saves choosing it again.
        """
        request = self.prepare(observation)
        (actions,) = self.predict([request], {"noise": noise, "video_noise": video_noise})
        return self.finish(request, actions)

    # A server takes these three steps apart, so that the network can run several clients' requests at once.

    def prepare(self, observation: Mapping[str, Any]) -> Prepared:
        observations.check_keys(observation)
        name = observation.get("embodiment")
        robot = observations.choose_robot(self.family.robots, self.embodiment if name is None else name)
        if not self.family.reads_text:
            observation = {**observation, "prompt": ""}
        raw = observations.to_sample(observation, robot, self._windows[robot.embodiment], self.family.episodes.streams)
        self._warn_of_proportions(raw, robot)
        previous = observations.previous_chunk(
            observation, len(self.family.embodiments[robot.embodiment].predicted_columns)
        )
        # To a streaming policy a single frame starts an episode, and some give poses relative to its first.
        if self._memory is None or all(len(frames) == 1 for frames in raw.images.values()):
            self._first_state = raw.state
        raw = self._with_subtask(raw.with_extras(first_state=self._first_state))
        task, label = advantage.split(raw.instruction)
        label = label or (advantage.POSITIVE if self.guidance else "")
        sample, inverse = self.pipeline.apply(raw.replace(instruction=task + label), None)
        unlabelled = None if self.guidance in (0, 1) else self.pipeline.apply(raw.replace(instruction=task), None)[0]
        steering = None if previous is None else self._steering(robot, inverse, *previous)
        draw, warnings = Draw(self.seed, self._calls), self._warnings(raw, robot)
        kept = previous[0][: steering.fixed_steps] if previous and steering else None
        return Prepared(self, draw, sample, inverse, steering, warnings, unlabelled, raw.extras.get("subtask"), kept)

    def _warn_of_proportions(self, raw: Sample, robot: Robot) -> None:
        for camera in () if robot.takes_any_size else raw.images.keys() - self.distorted_cameras:
            height, width = trained = robot.cameras[camera]
            if not observations.has_proportions(raw.images[camera], trained):
                self.distorted_cameras.add(camera)
                logger.warning(f"'{camera}' was trained at {width}x{height}, and is sent frames of other proportions.")

    def _with_subtask(self, raw: Sample) -> Sample:
        episodes = self.family.episodes
        if not (isinstance(episodes, CoTrainingProcessor) and episodes.has_subtasks):
            require("subtask" not in raw.extras, "This policy has learnt no subtasks. Give the text as `prompt`.")
            return raw
        if "subtask" in raw.extras:
            return raw
        with self._running():
            return raw.with_extras(subtask=episodes.predict_subtask(self.policy, self.pipeline.apply(raw, None)[0]))

    def _steering(self, robot: Robot, inverse: InverseTransform, previous: np.ndarray, delay: int) -> Steering:
        if self.chunking is None:
            raise UserError(
                f"{self.family.config.model_type} cannot continue a chunk, as its metadata says. Leave "
                "`previous_actions` out, and blend the chunks in the client."
            )
        horizon = self.family.episodes.horizon(robot)
        sent = min(len(previous), horizon)
        whole = np.pad(previous[:sent], ((0, horizon - sent), (0, 0)), mode="edge")
        return self.chunking.steering(inverse.to_model_units(whole), sent, delay, self.policy.inference_steps)

    def _warnings(self, raw: Sample, robot: Robot) -> list[str]:
        trained = self.pipeline.statistics.get(robot.embodiment, {}).get("state")
        sample = raw.replace(images={})
        for step in self.family.episodes.action_transforms(robot):  # the statistics were taken after these
            sample = step.apply(sample, None)
        if trained is None or sample.state is None:
            return []
        return observations.state_warnings(sample.present_state, trained)

    def predict(self, requests: Sequence[Prepared], noises: Mapping[str, Any] | None = None) -> list[np.ndarray]:
        """Each request's actions, in the model's units. Several may come from different sessions if `can_batch`."""
        sessions, draws = [request.session for request in requests], [request.draw for request in requests]
        steering = _joined_steering(requests)

        def collated(samples: Sequence[Sample]) -> Any:
            batch = self.family.episodes.collate(samples, draws)
            return batch if steering is None else self.family.episodes.with_given_actions(batch, steering.clean_steps)

        batch = collated([request.sample for request in requests])
        for field, given in (noises or {}).items():
            batch = _with_noise(batch, field, given)
        unlabelled = [request.unlabelled for request in requests if request.unlabelled]
        with self._running():
            options: dict[str, Any] = {} if steering is None else {"steering": steering}
            if unlabelled:
                options["guidance"] = advantage.Guidance(self._as_inputs(collated(unlabelled)), self.guidance)
            actions, sessions[0]._memory = self.policy.predict(self._as_inputs(batch), sessions[0]._memory, **options)
        for session, draw in zip(sessions, draws, strict=True):
            session._calls = draw.step + 1  # so that a request which is run again counts once
        return list(np.asarray(actions.astype("float32")))

    def finish(self, request: Prepared, actions: np.ndarray) -> dict[str, Any]:
        # Checked on both sides, since a transform may clip a NaN away, or overflow.
        in_robot_units = request.inverse(actions) if np.isfinite(actions).all() else actions
        require(
            np.isfinite(in_robot_units).all(),
            "The policy's actions are not finite, so none are given. Check the state's units, and the run's loss.",
        )
        result: dict[str, Any] = {"actions": np.ascontiguousarray(in_robot_units, np.float32)}
        if request.kept is not None:  # the model's units may have clipped them
            result["actions"][: len(request.kept)] = request.kept
        if request.subtask is not None:
            result["subtask"] = request.subtask
        return result | {"warnings": request.warnings} if request.warnings else result

    def warm_up(self) -> None:
        """Runs a made-up observation, since a first call builds kernels and is many times slower."""
        name = self.embodiment or next(iter(self.family.robots))
        robot, session = self.family.robots[name], self.session()
        images = {camera: np.zeros((*size, 3), np.uint8) for camera, size in robot.active_cameras.items()}
        state = np.linspace(0.1, 0.9, robot.state_dim) ** 2  # no part of it is zero or parallel to another
        made_up = {"images": images, "state": state, "step": 0, "prompt": "go", "embodiment": name}
        session.predict([session.prepare(made_up)])
        self.can_batch = session._memory is None and not self.family.episodes.streams


def _joined_steering(requests: Sequence[Prepared]) -> Steering | None:
    steered = [request.steering for request in requests if request.steering is not None]
    if not steered:
        return None
    free = Steering.free(*steered[0].previous.shape[1:])
    return Steering.joined([request.steering or free for request in requests])


def _with_noise(batch: Any, field: str, given: np.ndarray | None) -> Any:
    if given is None:
        return batch
    drawn = getattr(batch, field, None)
    if not isinstance(drawn, np.ndarray):
        raise UserError(f"This policy draws no `{field}` that could be replaced. Leave it out.")
    noise = np.asarray(given, np.float32)
    require(
        noise.shape in (drawn.shape[1:], drawn.shape) and np.isfinite(noise).all(),
        f"`{field}` must be finite numbers of the shape {list(drawn.shape[1:])}, not {list(noise.shape)}.",
    )
    return dataclasses.replace(batch, **{field: noise.reshape(drawn.shape)})

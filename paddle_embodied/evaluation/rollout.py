"""The one loop that runs a policy in any benchmark."""

import dataclasses
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core.errors import brief, require, unknown
from paddle_embodied.core.sample import seeded
from paddle_embodied.core.settings import build, setting
from paddle_embodied.data.takes import Take, Tick
from paddle_embodied.evaluation.benchmark import Benchmark, Observation, Status, TrainedRobot
from paddle_embodied.evaluation.playback import Chunk, Chunking, Playback
from paddle_embodied.robots.conventions import Conventions
from paddle_embodied.serving.history import History, Lookback
from paddle_embodied.serving.keys import pair_cameras
from paddle_embodied.transforms.encoding import write_video

TAKEOVER_STEPS = 10  # that the expert keeps control for


@dataclass(frozen=True)
class Protocol:
    """All that decides an episode's outcome, besides the policy."""

    benchmark: str
    options: dict[str, Any] = field(default_factory=dict)
    seed: int = setting(1, "Picks the scenes and the policy's noise.", least=0)
    replan_steps: int | None = setting(None, "Actions run from each chunk. Unset: the usual number.", least=1)
    instructions: dict[str, str] = setting({}, "Replaces the instruction, as task=text,task=text.")
    cameras: dict[str, str] = setting({}, "Pairs cameras, as policy's=benchmark's. Unset: by name, else in order.")
    embodiment: str | None = setting(None, "Which of the policy's robots this is.")
    delay_steps: int = setting(0, "Steps that the simulator runs on while each chunk is computed.", least=0)
    chunking: Chunking = setting("blocking", "What the robot does meanwhile. See `playback.Playback`.")
    takeover: float | None = setting(None, "The expert takes over where an action is this far from its own.", least=0)

    def __post_init__(self) -> None:
        require(
            self.chunking == "blocking" or (self.replan_steps or self.delay_steps) >= self.delay_steps,
            "--replan-steps must not be below --delay-steps: a chunk must arrive before the next is asked for.",
        )


def _trained_robot(described: Mapping[str, Any]) -> TrainedRobot:
    """An older server sends no conventions, and a newer one may send more than we know."""
    sent = described.get("conventions") or {}
    known = {item.name: sent.get(item.name) for item in dataclasses.fields(Conventions)}
    conventions = build(Conventions, known, "conventions")
    return TrainedRobot(list(described["cameras"]), described["state_dim"], described["action_dim"], conventions)


class PolicyAdapter:
    """Turns a benchmark's observations into a policy's. `policy` is a client, or what `load_policy` returns."""

    def __init__(self, policy: Any, protocol: Protocol) -> None:
        self.policy, self.protocol = policy, protocol
        robots = policy.metadata.get("robots")
        require(robots, "The server does not describe its policy. Start it with `paddle-embodied serve`.")
        chosen = protocol.embodiment or policy.metadata.get("embodiment")
        require(
            chosen or len(robots) == 1,
            f"Choose one of the policy's robots with --embodiment: {brief(robots)}.",
        )
        self.embodiment = chosen or next(iter(robots))
        if self.embodiment not in robots:
            raise unknown("embodiment", self.embodiment, robots)
        self.robot = _trained_robot(robots[self.embodiment])
        self.lookback = Lookback.from_metadata(policy.metadata, self.embodiment)
        self.streams = self.lookback.streams
        require(
            policy.metadata.get("takes_prompt", True) or not protocol.instructions,
            "This policy reads no text. Leave --instructions out.",
        )
        require(
            not (self.streams and protocol.replan_steps),
            "This policy remembers whole chunks as carried out. Leave --replan-steps out.",
        )
        require(
            not self.streams or (protocol.chunking == "blocking" and not protocol.delay_steps),
            "This policy needs a frame after each action of a whole chunk. Leave --delay-steps and --chunking out.",
        )
        require(
            not self.streams or protocol.takeover is None,
            "This policy remembers whole chunks as carried out. Leave --takeover out.",
        )
        require(
            protocol.chunking != "rtc" or policy.metadata.get("real_time_chunking"),
            "This policy cannot continue a chunk, so there is no --chunking rtc for it. Use async.",
        )

    def pairs(self, observation: Observation) -> Mapping[str, str]:
        """The view that each of the policy's cameras gets. A camera that is left out is absent."""
        cameras, views = list(self.robot.cameras), list(observation.images)
        # X-VLA has three camera slots, whatever the robot.
        filled = cameras[: len(views)] if self.protocol.options.get("pose") == "ee6d" else cameras
        pairs = self.protocol.cameras or pair_cameras(filled, views, "Pair them with --cameras.")
        require(
            set(pairs) <= set(cameras) and set(pairs.values()) <= set(views),
            f"--cameras must pair the policy's {brief(cameras)} with the benchmark's {brief(views)}.",
        )
        return pairs

    def check(self, observation: Observation, action_dim: int) -> None:
        self.pairs(observation)
        robot, state_dim = self.robot, np.shape(observation.state)[-1]
        require(
            robot.state_dim in (0, state_dim) and robot.action_dim == action_dim,
            f"The policy has {robot.state_dim} state and {robot.action_dim} action dimensions, and "
            f"{self.protocol.benchmark} has {state_dim} and {action_dim}. Use a policy trained on this benchmark.",
        )

    def translate(self, seen: Observation, task: str) -> dict[str, Any]:
        views = {camera: seen.images[view] for camera, view in self.pairs(seen).items()}
        images, prompt = dict.fromkeys(self.robot.cameras) | views, self.protocol.instructions.get(task, seen.prompt)
        return {"images": images, "state": seen.state, "prompt": prompt, "embodiment": self.embodiment}

    def plan(self, observation: dict[str, Any], previous: np.ndarray | None = None) -> np.ndarray:
        if previous is not None:
            observation |= {"previous_actions": previous, "delay": self.protocol.delay_steps}
        actions = self.policy.infer(observation)["actions"]
        if not np.isfinite(actions).all():
            raise ValueError("The policy returned actions that are not finite.")
        return actions


def episode_seed(protocol: Protocol, task: str, episode: int) -> int:
    return int(seeded(protocol.seed, task, episode).integers(2**31))


def play(
    world: Benchmark,
    adapter: PolicyAdapter,
    task: str,
    episode: int,
    video: Path | None,
    films_success: bool = True,
    take: Take | None = None,
) -> dict[str, Any]:
    """Runs an episode that has been started, and returns its outcome. The video has a frame for each observation."""
    protocol, seed = adapter.protocol, episode_seed(adapter.protocol, task, episode)
    limit = world.options.max_steps or world.step_limit(task)
    # A streaming policy remembers its whole chunk as executed, so all of it must run.
    replan_steps = None if adapter.streams else protocol.replan_steps or world.replan_steps
    endings = (Status.FAILURE, Status.SUCCESS) if world.stops_at_success else (Status.FAILURE,)
    history, sees_all = History(adapter.policy), adapter.lookback.watches_every_step or take is not None
    frames, latencies = [], []

    def ask(previous: np.ndarray | None) -> Chunk:
        started = time.perf_counter()
        predicted = adapter.plan(history.observation(), previous)
        latencies.append(time.perf_counter() - started)
        prepared = world.prepare_chunk(np.array(predicted, np.float64))
        require(
            take is None or np.array_equal(predicted, prepared),
            "This benchmark plays other actions than the policy gives, so they cannot be recorded. Leave --record out.",
        )
        return Chunk(predicted, prepared)

    playback = Playback(ask, world.waiting_action, replan_steps, protocol.delay_steps, protocol.chunking)
    supervisor, steps, status = _Supervisor(world, playback, protocol.takeover), 0, Status.NEW_INSTRUCTION
    while steps < limit and status not in endings:
        if status == Status.NEW_INSTRUCTION:
            adapter.policy.reset(seed + steps)
            playback.restart()
            history.reset()
        if playback.asks_now or sees_all:
            seen = world.observe()
            adapter.check(seen, world.action_dim)
            history.add(shown := adapter.translate(seen, task))
            if video:
                frames.append(world.picture(seen))
        calls = len(latencies)
        action, is_experts = supervisor.next_action()
        if take:
            take.add(Tick.of(shown, action, steps / world.fps, sum(latencies[calls:]), is_experts))
        status = world.step(action)
        steps += 1
    if video and (films_success or status != Status.SUCCESS):
        fps = world.fps if sees_all else world.fps / (replan_steps or 1)
        write_video(video, [*frames, world.picture(world.observe())], min(30, fps))
    return {
        "success": status == Status.SUCCESS,
        "steps": steps,
        "failure": None if status == Status.SUCCESS else "step_limit",
        "inference_ms": round(1000 * statistics.fmean(latencies or [0]), 1),
        "seam_jumps": [len(playback.seam_jumps), round(sum(playback.seam_jumps), 6)],  # their number and their sum
        "inner_jumps": [len(playback.inner_jumps), round(sum(playback.inner_jumps), 6)],
        **({} if protocol.takeover is None else {"expert_steps": supervisor.expert_steps}),
        **world.details(),
    }


class _Supervisor:
    """Lets the benchmark's expert step in, as a person would, when the policy goes wrong."""

    def __init__(self, world: Benchmark, playback: Playback, tolerance: float | None) -> None:
        self.world, self.playback, self.tolerance = world, playback, tolerance
        self.expert_steps = self._steps_left = 0

    def next_action(self) -> tuple[np.ndarray, bool]:
        """And whether it is the expert's."""
        if not self._steps_left:
            action = self.playback.next_action()
            if self.tolerance is None or np.abs(action - self.world.expert_action()).max() <= self.tolerance:
                return action, False
            self.playback.restart()
            self._steps_left = TAKEOVER_STEPS
        self._steps_left, self.expert_steps = self._steps_left - 1, self.expert_steps + 1
        return self.world.expert_action(), True

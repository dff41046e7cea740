"""Turns a policy's chunks into one action for each tick of a control loop. It needs no Paddle."""

import collections
import concurrent.futures
import copy
import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from paddle_embodied.core.errors import ServerUnreachable, UserError, brief, require
from paddle_embodied.serving.history import History

BLEND_STEPS = 10
RETRY_SECONDS = 1.0
FIRST_CHUNK_SECONDS = 3.0  # that an episode's first call may always take, unless `max_lag` is given
_REMEMBERED_CALLS = 100
_CLOSE_SECONDS = 5.0
logger = logging.getLogger(__name__)


class PolicyLate(UserError):  # noqa: N818
    """A tick has come, and there is no fresh action for it."""


@dataclass
class _Call:
    """A request that is with the policy."""

    reply: "concurrent.futures.Future[Mapping[str, Any]]"
    observed_at: float
    kept_steps: int  # how many first actions the policy was told to take from the old chunk
    reconnects: bool  # then its time says nothing of later calls'
    played: int = 0  # actions of the old chunk since then
    ticks: int = 0  # the same, and the ticks that were held


class ActionStream:
    """Plays one chunk while the next is computed in the background.

    If the policy offers real-time chunking, each new chunk continues the old one. Otherwise the two are blended.
    """

    def __init__(
        self,
        policy: Any,
        fps: float,
        *,
        when_late: Literal["raise", "hold"] = "raise",
        hold: Callable[[np.ndarray], np.ndarray] | None = None,
        max_step: Any = None,
        max_lag: float | None = None,
        replan_steps: int | None = None,
        chunking: Literal["auto", "rtc", "blend"] = "auto",
        pace: bool = True,
        record: str | os.PathLike[str] | None = None,
        clock: Any = time,
    ) -> None:
        """`policy` is a `PolicyClient` or what `load_policy` returns. Do not call it yourself meanwhile.

        when_late: with no fresh action, `step` raises, or holds until there is one and reconnects if need be.
        hold: makes the action that stays put from the last one. Unset, that is repeated, which suits positions.
        max_step: the most that an action may differ from the one before, as one number or one for each dimension.
        max_lag: an action is stale this many seconds after the tick that it was meant for. Unset: a chunk's duration.
        replan_steps: the step of a chunk at which the next is asked for, at the latest. Unset: its middle.
        pace: `step` sleeps until its tick. Turn this off if your loop keeps the time.
        record: a folder that gets each episode, as a LeRobot dataset.
        clock: has `monotonic` and `sleep`.
        """
        metadata = getattr(policy, "metadata", {})
        offered = metadata.get("real_time_chunking")
        require(0 < fps < math.inf, f"`fps` must be above 0, not {fps}.")
        require(when_late in ("raise", "hold"), f"`when_late` is 'raise' or 'hold', not {when_late!r}.")
        require(hold is None or when_late == "hold", "`hold` goes with when_late='hold'.")
        require(max_step is None or np.all(np.asarray(max_step) > 0), "`max_step` must be above 0.")
        require(max_lag is None or max_lag > 0, "`max_lag` must be above 0.")
        require(replan_steps is None or replan_steps >= 1, "`replan_steps` must be 1 or more.")
        require(chunking in ("auto", "rtc", "blend"), f"`chunking` is 'auto', 'rtc' or 'blend', not {chunking!r}.")
        require(offered or chunking != "rtc", "This policy offers no real-time chunking. Use chunking='blend'.")
        require(
            not metadata.get("streams"),
            "This policy needs the frames of a whole chunk before it makes the next, so it cannot compute ahead. "
            "Call `infer` after each chunk.",
        )
        rates = {robot["fps"] for robot in metadata.get("robots", {}).values() if robot.get("fps")}
        if rates and not any(math.isclose(rate, fps, rel_tol=0.02) for rate in rates):
            logger.warning(f"The policy was trained at {min(rates):g} steps a second, and is played at {fps:g}.")
        self.policy, self.fps, self.when_late, self.hold, self.max_step = policy, fps, when_late, hold, max_step
        self.max_lag, self.replan_steps, self.pace, self.clock = max_lag, replan_steps, pace, clock
        self.chunking = "rtc" if offered and chunking != "blend" else "blend"
        self.held_ticks = self.clipped_ticks = 0
        robots = metadata.get("robots", {})
        self._robot = robots.get(metadata.get("embodiment")) or (
            next(iter(robots.values())) if len(robots) == 1 else {}
        )
        self._is_connected = True  # only the worker uses it
        self._seed: int | None = None
        self._played = 0
        self._max_delay = offered.get("max_delay") if self.chunking == "rtc" and offered else None
        self._worker: Any = concurrent.futures.ThreadPoolExecutor(1, "action-stream")
        self._delays: collections.deque[int] = collections.deque(maxlen=_REMEMBERED_CALLS)
        self._warned: set[str] = set()
        self._history = History(policy)
        self._recorder = None if record is None else _recorder(record, fps, metadata)
        self._start_over()

    def _start_over(self) -> None:
        self._was_taken_over = False  # in this episode
        self._first_tick: float | None = None
        self._call_seconds = 0.0  # of the call whose chunk has just taken over
        self.is_holding = False  # whether the last action came from `hold`, and not from the policy
        self._chunk = np.zeros((0, 0), np.float32)
        self._position = 0  # of the next action in the chunk
        self._observed_at = 0.0  # when the chunk's first action was meant to be played
        self._last: np.ndarray | None = None
        self._call: _Call | None = None
        self._prompt: Any = None  # of the latest call
        self._first_delay, self._next_tick = 0, 0.0
        self._retry_at: float | None = None  # set while the server is gone

    @property
    def delay(self) -> int:
        """The ticks that a call is expected to take: the most of the last hundred.

        An episode's first call may be far slower than the rest, so it counts only until another has been timed.
        """
        return max(self._delays, default=self._first_delay)

    def step(self, observation: Mapping[str, Any]) -> np.ndarray:
        """The action [D] for this tick. It waits for the policy only at an episode's start, and after `take_over`."""
        if self._recorder:
            self._recorder.check(observation)
        if not len(self._chunk):
            self._begin(observation)
        else:
            self._history.add(observation)
            self._collect()
            if self._call is None and self._is_time_to_ask(observation):
                self._ask(observation)
        self._await_tick()
        self._collect()
        has_action = len(self._rest()) > 0
        action = self._play() if has_action else self._stand_still()
        self.is_holding = not has_action
        if self._call is not None:
            self._call.ticks += 1
            self._call.played += has_action
        if has_action:
            self._last = action = self._limited(action, observation)
        self._record(observation, action, intervention=False)
        return action.copy()

    def take_over(self, observation: Mapping[str, Any], action: Any) -> np.ndarray:
        """In place of `step`, at a tick whose action is a person's. That is returned, and the plan is dropped."""
        action = np.array(action, np.float32)
        require(action.ndim == 1 and np.isfinite(action).all(), "The action must be finite numbers, [D].")
        if self._recorder:
            self._recorder.check(observation)
        if not len(self._chunk) and not self._was_taken_over:
            self._history.reset()
        self._history.add(observation)
        self._chunk, self._call, self._retry_at, self._last = self._chunk[:0], None, None, action
        self._was_taken_over, self.is_holding = True, False
        self._await_tick()
        self._record(observation, action, intervention=True)
        return action.copy()

    def _record(self, observation: Mapping[str, Any], action: np.ndarray, intervention: bool) -> None:
        if self._recorder:
            now = self.clock.monotonic()
            self._first_tick = now if self._first_tick is None else self._first_tick
            self._recorder.add(observation, action, now - self._first_tick, self._call_seconds, intervention)
            self._call_seconds = 0.0

    @property
    def lost_episodes(self) -> int:
        """Those that could not be recorded, as on a full disk."""
        return self._recorder.lost_episodes if self._recorder else 0

    def reset(self, seed: int | None = None, *, success: bool | None = None) -> None:
        """Starts a new episode, or goes on after a pause. It waits for a call that is under way, and drops it.

        `success` is recorded with the episode that ends.
        """
        if self._recorder:
            self._recorder.end_episode(success)
        self._start_over()
        self._seed = seed
        self._wait_for(lambda: self.policy.reset(seed))

    def close(self, *, success: bool | None = None) -> None:
        """The policy stays open. A call that is under way gets a few seconds to end, and a recording is finished."""
        if self._recorder:
            self._recorder.end_episode(success)
            self._recorder.close()
        self._worker.shutdown(wait=False)
        if self._call is not None:
            concurrent.futures.wait([self._call.reply], _CLOSE_SECONDS)
        if self.clipped_ticks:
            logger.warning(f"`max_step` clipped the actions of {self.clipped_ticks:,} of {self._played:,} ticks.")

    def __enter__(self) -> "ActionStream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connected(self, call: Callable[[], Any]) -> Any:
        """On the worker, as every call of the policy is, so that none runs beside another."""
        try:
            if not self._is_connected and hasattr(self.policy, "reconnect"):
                self.policy.reconnect()
                if self._seed is not None:
                    self.policy.reset(self._seed)
            self._is_connected = True
            return call()
        except Exception as error:
            self._is_connected &= not _is_gone(error)
            raise

    def _wait_for(self, call: Callable[[], Any]) -> Any:
        """Between episodes the server may have started again, which shows only when the old connection fails."""
        reply = self._worker.submit(self._connected, call)
        if _is_gone(reply.exception()) and hasattr(self.policy, "reconnect"):
            reply = self._worker.submit(self._connected, call)
        return reply.result()

    def _begin(self, observation: Mapping[str, Any]) -> None:
        started = self.clock.monotonic()
        if not self._was_taken_over:
            self._history.reset()  # until a chunk is played, the episode has not begun
        self._history.add(observation)
        message = self._history.observation()
        chunk = self._actions_of(self._wait_for(lambda: self.policy.infer(message)))
        width, now = chunk.shape[1], self.clock.monotonic()
        require(np.shape(self.max_step) in ((), (width,)), f"`max_step` must be one number or {width}.")
        self._next_tick, self._prompt = now, observation.get("prompt")
        # The robot has stood still meanwhile, so a recent observation holds for the present.
        if now - started <= (self.max_lag or max(len(chunk) / self.fps, FIRST_CHUNK_SECONDS)):
            self._chunk, self._position, self._observed_at, self._call_seconds = chunk, 0, now, now - started
            self._first_delay = min(math.ceil((now - started) * self.fps), len(chunk) // 2)
        elif self.when_late == "raise" or (pose := self._pose(observation)) is None:
            raise PolicyLate(
                f"The first chunk took {now - started:.3g} s, so it is not played. Call `step` again with a new "
                "observation. If the policy is always this slow, raise `max_lag`."
            )
        else:
            self._last = pose

    def _pose(self, observation: Mapping[str, Any]) -> np.ndarray | None:
        """The action that commands the present state, if the names show that the two are the same joints."""
        states, actions = (self._robot.get(f"{kind}_names", []) for kind in ("state", "action"))
        if not actions or not set(actions) <= set(states) or observation.get("state") is None:
            return None
        return np.asarray(observation["state"], np.float32)[list(map(states.index, actions))]

    def _is_fresh(self, chunk: np.ndarray, position: int, observed_at: float) -> bool:
        lag = self.clock.monotonic() - (observed_at + position / self.fps)
        return lag <= (self.max_lag or len(chunk) / self.fps)

    def _rest(self) -> np.ndarray:
        """What is left to play. Nothing, if it has gone stale."""
        is_fresh = len(self._chunk) and self._is_fresh(self._chunk, self._position, self._observed_at)
        return self._chunk[self._position :] if is_fresh else self._chunk[:0]

    def _is_time_to_ask(self, observation: Mapping[str, Any]) -> bool:
        if self._retry_at is not None:
            return self.clock.monotonic() >= self._retry_at
        is_running_out = len(self._rest()) <= 2 * self.delay + 1  # a call may then take twice as long as any before
        is_due = self._position >= (self.replan_steps or len(self._chunk) // 2)
        return is_running_out or is_due or observation.get("prompt") != self._prompt

    def _ask(self, observation: Mapping[str, Any]) -> None:
        message = copy.deepcopy(self._history.observation())  # a camera may write its next frame into the same array
        rest, kept_steps = self._rest(), 0
        if self.chunking == "rtc" and len(rest):
            kept_steps = min(self.delay, len(rest))
            if self._max_delay is not None and kept_steps > self._max_delay:
                kept_steps = self._max_delay
                if self._delays:
                    text = f"Calls take up to {self.delay} ticks, and the policy was trained for {kept_steps}."
                    self._warn_once("delay", f"{text} A chunk that comes later is blended in.")
            message |= {"previous_actions": rest.copy(), "delay": kept_steps}
        reply = self._worker.submit(self._connected, lambda: self.policy.infer(message))
        self._call = _Call(reply, self.clock.monotonic(), kept_steps, reconnects=self._retry_at is not None)
        self._prompt = observation.get("prompt")

    def _collect(self) -> None:
        """Lets a chunk that has arrived take over, at the step that the robot has really reached."""
        call = self._call
        if call is None or not call.reply.done():
            return
        self._call, self._retry_at = None, None
        if _is_gone(call.reply.exception()):
            self._retry_at = self.clock.monotonic() + RETRY_SECONDS
            if self.when_late == "hold":
                self._warn_once("gone", f"{call.reply.exception()} Trying again each second.")
                return
        chunk = self._actions_of(call.reply.result())
        if not self._is_fresh(chunk, call.played, call.observed_at):
            self._warn_once("stale", "A chunk came too late to be played. If the policy is this slow, raise `max_lag`.")
            return
        if not call.reconnects:
            self._delays.append(call.ticks)
        if self.chunking == "blend" or call.played > call.kept_steps:
            _blend(chunk[call.played :], self._rest())
        self._chunk, self._position, self._observed_at = chunk, call.played, call.observed_at
        self._call_seconds = self.clock.monotonic() - call.observed_at

    def _actions_of(self, reply: Mapping[str, Any]) -> np.ndarray:
        for warning in reply.get("warnings", ()):
            self._warn_once(warning.partition(":")[0], warning)  # the figures after the colon change with each call
        chunk = np.array(reply["actions"], np.float32)
        require(
            chunk.ndim == 2 and chunk.size and np.isfinite(chunk).all(),
            "The policy's actions must be finite numbers, [horizon, D]. None of them is played.",
        )
        return chunk

    def _await_tick(self) -> None:
        now, period = self.clock.monotonic(), 1 / self.fps
        if self.pace and now < self._next_tick:
            self.clock.sleep(self._next_tick - now)
        missed = max(0, math.floor((now - self._next_tick) / period))  # these are skipped, not made up in a burst
        self._next_tick += (missed + 1) * period

    def _play(self) -> np.ndarray:
        self._position, self._played = self._position + 1, self._played + 1
        return self._chunk[self._position - 1]

    def _stand_still(self) -> np.ndarray:
        if self.when_late == "hold" and self._last is not None:
            self.held_ticks += 1
            return np.asarray(self.hold(self._last.copy()), np.float32) if self.hold else self._last
        if self._position < len(self._chunk):
            raise PolicyLate("The actions are stale, as the loop has paused or fallen behind. Call `reset` to go on.")
        horizon = len(self._chunk)
        raise PolicyLate(
            f"The policy is late, and its last chunk has run out. With {horizon} actions at {self.fps:g} a second, a "
            f"call must take under {horizon // 2 / self.fps:.2f} s. Serve it with fewer --steps or on a faster "
            "device, or give when_late='hold'."
        )

    def _limited(self, action: np.ndarray, observation: Mapping[str, Any]) -> np.ndarray:
        before: Any = self._pose(observation) if self._last is None else self._last
        before = observation.get("state") if before is None else before
        if self.max_step is None or np.shape(before) != action.shape:
            return action
        start, limit = np.asarray(before, np.float32), np.asarray(self.max_step, np.float32)
        limited = np.clip(action, start - limit, start + limit)
        if clipped := np.flatnonzero(limited != action).tolist():
            self.clipped_ticks += 1
            text = f"`max_step` clips dimensions {brief(clipped)}, by up to {np.abs(limited - action).max():.3g}."
            self._warn_once("clipped", f"{text} `clipped_ticks` counts how often.")
        return limited

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning(text)


def _recorder(folder: str | os.PathLike[str], fps: float, metadata: Mapping[str, Any]) -> Any:
    from paddle_embodied.data.recording import Recording  # which takes a while, and most loops do not need it
    from paddle_embodied.serving.recorder import Recorder

    robots = metadata.get("robots", {})
    name = metadata.get("embodiment") or next(iter(robots), None)
    require(
        metadata.get("embodiment") or len(robots) < 2,
        "A recording is of one robot, and this policy knows several. Serve it with robot.embodiment=NAME.",
    )
    return Recorder(Recording(folder, fps, name, robots.get(name, {})), metadata.get("default_prompt"))


def _is_gone(error: BaseException | None) -> bool:
    return isinstance(error, ServerUnreachable | ConnectionError | TimeoutError)


def _blend(new: np.ndarray, old: np.ndarray) -> None:
    """Fades the first steps of `new` in from `old`, in place."""
    steps = min(len(new), len(old), BLEND_STEPS)
    share_of_old = np.linspace(1, 0, steps + 2)[1:-1, None]
    new[:steps] += share_of_old * (old[:steps] - new[:steps])

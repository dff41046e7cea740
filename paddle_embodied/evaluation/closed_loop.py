"""Runs a benchmark's episodes in child processes, so that one that crashes or sticks costs only itself."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import logging
import multiprocessing
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tqdm import tqdm

from paddle_embodied.core.errors import UserError, require, unknown
from paddle_embodied.core.processes import die_with_parent
from paddle_embodied.core.settings import setting
from paddle_embodied.data.takes import Take
from paddle_embodied.evaluation.benchmark import Benchmark, TrainedRobot
from paddle_embodied.evaluation.catalog import choose_tasks, make_benchmark
from paddle_embodied.evaluation.results import Results, Row
from paddle_embodied.evaluation.rollout import PolicyAdapter, Protocol, play
from paddle_embodied.serving.client import PolicyClient
from paddle_embodied.serving.spawning import Endpoint

_EE6D_WIDTH = 20


def _options_needed(protocol: Protocol, robot: TrainedRobot) -> dict[str, Any]:
    conventions, given = robot.conventions, protocol.options
    world = make_benchmark(protocol.benchmark, given)
    if conventions.pose is None and robot.action_dim == _EE6D_WIDTH != world.action_dim:
        conventions = dataclasses.replace(conventions, pose="ee6d")  # older checkpoints do not say so
    if hasattr(world.options, "pose"):
        world = make_benchmark(protocol.benchmark, {"pose": conventions.pose or "native", **given})
        if world.options.pose == "ee6d":
            conventions = dataclasses.replace(conventions, gripper=conventions.gripper or "closedness")
    return world.options_for(robot._replace(conventions=conventions))


def fit_to_policy(protocol: Protocol, robot: TrainedRobot, streams: bool) -> tuple[Protocol, list[str]]:
    """The protocol to run, and sentences that tell the user what was taken from the checkpoint."""
    needed = _options_needed(protocol, robot)
    replan_steps = needed.pop("replan_steps", None)
    current = make_benchmark(protocol.benchmark, protocol.options).options
    options, applied, overruled = dict(protocol.options), [], []
    for name, value in needed.items():
        if not hasattr(current, name):
            if value not in ("native", "none", False):
                message = f"The checkpoint asks for {name}={value}, which {protocol.benchmark} does not apply."
                logging.getLogger(__name__).warning(message)
        elif name not in protocol.options:
            applied.append(f"{name}={value}")
            if value != getattr(current, name):  # a default stays unwritten, so earlier results still match
                options[name] = value
        elif value != getattr(current, name):
            overruled.append(f"{name}={getattr(current, name)} instead of {value}")
    if replan_steps and not protocol.replan_steps and not streams:
        protocol = dataclasses.replace(protocol, replan_steps=replan_steps)
        applied.append(f"--replan-steps {replan_steps}")
    notes = []
    if applied:
        notes.append(f"Set to suit the checkpoint: {', '.join(applied)}.")
    if overruled:
        notes.append(f"Set by you, against the checkpoint: {', '.join(overruled)}.")
    return dataclasses.replace(protocol, options=options), notes


@dataclass(frozen=True)
class Effort:
    """How much to run, and how. A rerun may change these."""

    tasks: tuple[str, ...] = setting((), "Comma-separated. Unset: the benchmark's usual ones.")
    episodes: int | None = setting(None, "For each task. Unset: the benchmark's usual number.", least=1)
    videos: int = setting(2, "Episodes of each task to film, failures first.", least=0)
    workers: int = setting(1, "Simulators at once.", least=1, most=64)
    episode_timeout: float = setting(1800.0, "Seconds after which an episode counts as stuck.", least=0.1)
    record: str | None = setting(None, "A folder that gets each episode, as a LeRobot dataset.")


def _failure(reason: str, detail: str) -> Row:
    return {"success": False, "steps": 0, "failure": reason, "error": detail}


def _simulate(pipe: Connection, world: Benchmark, protocol: Protocol, endpoint: Endpoint) -> None:
    die_with_parent()
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            task, episode, video, films_success, scratch = pipe.recv()
            try:
                world.start(task, episode, protocol.seed)
                with PolicyClient(*endpoint) as client:
                    take = scratch and Take(scratch, world.fps)
                    outcome = play(world, PolicyAdapter(client, protocol), task, episode, video, films_success, take)
                    pipe.send(outcome | ({"taken": take.finish(outcome["success"])} if take else {}))
            except UserError as error:  # it would end every episode alike
                pipe.send(str(error))
            except Exception:
                pipe.send(_failure("episode_error", traceback.format_exc(limit=-3)))


class _Simulator:
    """A child process, started again after each failure."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.process: Any = None

    def run(self, job: tuple, timeout: float) -> Row:
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_simulate, args=(theirs, *self.arguments))
            self.process.start()
            theirs.close()
        try:
            self.pipe.send(job)
            outcome = (
                self.pipe.recv() if self.pipe.poll(timeout) else _failure("episode_timeout", f"over {timeout:g} s")
            )
        except (EOFError, OSError):
            self.process.join(5)
            outcome = _failure("episode_crash", f"the simulator ended with status {self.process.exitcode}")
        if isinstance(outcome, str):
            raise UserError(outcome)
        if "error" in outcome:
            self.stop()
        return outcome

    def stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            process.kill()
            process.join()


def evaluate(endpoint: Endpoint, protocol: Protocol, effort: Effort, folder: Path) -> Results:
    """Episodes that the folder already holds are skipped."""
    with PolicyClient(*endpoint) as client:
        adapter = PolicyAdapter(client, protocol)
    protocol, notes = fit_to_policy(protocol, adapter.robot, adapter.streams)
    for note in notes:
        logging.getLogger(__name__).info(note)
    world = make_benchmark(protocol.benchmark, protocol.options)
    tasks = choose_tasks(world, effort.tasks)
    for task in protocol.instructions:
        if task not in world.tasks():
            raise unknown("task in --instructions:", task, world.tasks())
    if checkpoint := client.metadata.get("checkpoint"):
        notes = [f"The checkpoint is {checkpoint}.", *notes]
    served = {key: client.metadata.get(key) for key in ("checkpoint", "denoising_steps", "overridden")}
    results = Results(folder, protocol, str(client.metadata.get("weights")), world.rule_version, notes, served)
    done = results.keep_finished(tasks)
    if world.run_own_evaluator(tasks, effort, endpoint, results):
        return results
    wanted = [(task, episode) for task in tasks for episode in range(effort.episodes or world.episodes)]
    with contextlib.ExitStack() as stack:
        recording = None
        if effort.record:
            from paddle_embodied.data.recording import Recording

            require(
                not done or Path(effort.record).expanduser().exists(),
                f"{folder} holds episodes that were not recorded. To record them, choose another --output-dir.",
            )
            robot = client.metadata["robots"][adapter.embodiment]
            recording = Recording(effort.record, world.fps, adapter.embodiment, robot)
            stack.callback(recording.close)
        _run_all([item for item in wanted if item not in done], (world, protocol, endpoint), effort, results, recording)
    return results


def _run_all(
    episodes: Sequence[tuple[str, int]], arguments: tuple, effort: Effort, results: Results, recording: Any
) -> None:
    waiting, lock, ending = collections.deque(episodes), threading.Lock(), threading.Event()
    simulators = [_Simulator(*arguments) for _ in range(effort.workers)]

    def work(simulator: _Simulator) -> None:
        while not ending.is_set():
            with lock:
                if not waiting:
                    return
                task, episode = waiting.popleft()
                filming = results.filming(task, episode, effort.videos)
            scratch = recording and recording.scratch / str(simulators.index(simulator))
            outcome = simulator.run((task, episode, *filming, scratch), effort.episode_timeout)
            with lock:
                if ending.is_set():
                    return
                if "error" in outcome:
                    logging.getLogger(__name__).warning(f"{task}, episode {episode}: {outcome['error'].strip()}")
                if taken := outcome.pop("taken", None):
                    recording.add(taken)
                results.add(task, episode, outcome, effort.videos)
                progress.update()

    pool = concurrent.futures.ThreadPoolExecutor(effort.workers)
    with tqdm(total=len(episodes), unit="episode", disable=None) as progress, pool:
        try:
            for future in concurrent.futures.as_completed([pool.submit(work, simulator) for simulator in simulators]):
                future.result()
        finally:
            ending.set()
            for simulator in simulators:
                simulator.stop()

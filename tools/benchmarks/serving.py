"""Measures a control loop and a fleet, on loopback. Run it on a quiet machine.

    python tools/benchmarks/serving.py loop        # ticks missed in a minute at 30 Hz, with a policy that takes 200 ms
    python tools/benchmarks/serving.py fleet RUN   # requests a second of sixteen clients, against one

For the quick start's size, make RUN with `paddle-embodied train -c examples/quickstart.yaml --train-iters 1`.
"""

import argparse
import concurrent.futures
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from paddle_embodied import open_dataset
from paddle_embodied.serving.client import ActionStream, PolicyClient
from paddle_embodied.serving.server import PolicyServer
from paddle_embodied.serving.spawning import Endpoint, own_server

FPS, HORIZON, POLICY_SECONDS = 30, 50, 0.2


class SlowPolicy:
    """Counts on from the state, so that a step which is lost or played twice shows."""

    metadata = {"real_time_chunking": {"method": "guided", "max_delay": None}}

    def session(self) -> "SlowPolicy":
        return self

    def reset(self, seed: int | None = None) -> None:
        pass

    def infer(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        time.sleep(POLICY_SECONDS)
        return {"actions": observation["state"] + np.arange(1, HORIZON + 1)[:, None]}


def serve_slow_policy(urls: Any) -> None:
    server = PolicyServer(SlowPolicy(), port=0)
    urls.put(server.url)
    server.serve_forever()


def measure_loop(seconds: float, record: str | None) -> None:
    """A two-arm robot with three VGA cameras. A tick is missed if its action comes after the next tick is due."""
    urls: Any = multiprocessing.Queue()
    multiprocessing.Process(target=serve_slow_policy, args=(urls,), daemon=True).start()
    rng = np.random.default_rng(0)  # a scene that moves, with a sensor's noise, so that an encoder has work to do
    scene = cv2.resize(rng.integers(20, 236, (30, 60, 3), np.uint8), (960, 480))
    frames = [scene[:, 4 * step :][:, :640] + rng.integers(0, 6, (480, 640, 3), np.uint8) for step in range(60)]
    state, moments, steps = np.zeros(12), [], []
    policy = PolicyClient(urls.get(timeout=60))
    with policy, ActionStream(policy, FPS, when_late="hold", record=record) as stream:
        for tick in range(int(seconds * FPS)):
            images = dict.fromkeys(("top", "left", "right"), frames[tick % len(frames)])
            state = stream.step({"images": images, "state": state, "prompt": "count"})
            moments.append(time.monotonic())
            steps.append(state[0])
    lateness = np.array(moments) - moments[0] - np.arange(len(moments)) / FPS  # a missed tick delays all later ones
    print(f"{len(moments)} ticks at {FPS} Hz, with a delay of {stream.delay} ticks")
    print(f"missed: {int(lateness.max() * FPS)}, held: {stream.held_ticks}")
    print(f"longest time between two actions: {1000 * np.diff(moments).max():.1f} ms")
    print(f"steps lost or repeated: {np.sum(np.diff(steps) != 1)}")
    if record:
        print(f"recorded: {open_dataset(record).lengths}, episodes lost: {stream.lost_episodes}")


def ask_until(endpoint: Endpoint, deadline: float) -> list[dict[str, float]]:
    with PolicyClient(*endpoint) as client:
        name, robot = next(iter(client.metadata["robots"].items()))
        rng = np.random.default_rng(0)
        images = {
            camera: rng.integers(256, size=(*size, 3), dtype=np.uint8) for camera, size in robot["cameras"].items()
        }
        observation = {"images": images, "state": np.zeros(robot["state_dim"]), "prompt": "open the drawer"}
        timings = []
        while time.monotonic() < deadline:
            timings.append(client.infer(observation | {"embodiment": name})["server_timing"])
        return timings


def requests_per_second(endpoint: Endpoint, clients: int, seconds: float) -> float:
    started = time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        each = [pool.submit(ask_until, endpoint, started + seconds) for _ in range(clients)]
        timings = list(itertools.chain.from_iterable(client.result() for client in each))
    rate = len(timings) / (time.monotonic() - started)
    medians = ", ".join(f"{key} {statistics.median(row[key] for row in timings):.1f}" for key in timings[0])
    print(f"{clients:2} clients: {rate:6.1f} requests a second ({medians})")
    return rate


def measure_fleet(run: str, seconds: float) -> None:
    with own_server(run) as endpoint:
        rounds = [[requests_per_second(endpoint, clients, seconds / 6) for clients in (1, 16)] for _ in range(3)]
    print(f"sixteen against one, the median of three rounds: {statistics.median(b / a for a, b in rounds):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    loop = modes.add_parser("loop")
    loop.add_argument("--seconds", type=float, default=60)
    loop.add_argument("--record", metavar="FOLDER")
    fleet = modes.add_parser("fleet")
    fleet.add_argument("run", metavar="RUN")
    fleet.add_argument("--seconds", type=float, default=30)
    arguments = parser.parse_args()
    if arguments.mode == "loop":
        measure_loop(arguments.seconds, arguments.record)
    else:
        measure_fleet(arguments.run, arguments.seconds)

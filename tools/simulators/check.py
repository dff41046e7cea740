"""Checks that an adapter scores known-good actions as a success, and an idle policy as a failure.

    python tools/simulators/check.py metaworld|libero|maniskill|calvin

Run it in the simulator's environment. Each policy goes through a real server and the one rollout loop. The good ones
cheat by reading the simulator.
"""

import sys
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_embodied.evaluation.catalog import make_benchmark
from paddle_embodied.evaluation.closed_loop import fit_to_policy
from paddle_embodied.evaluation.rollout import PolicyAdapter, Protocol, play
from paddle_embodied.serving.client import PolicyClient
from paddle_embodied.serving.server import PolicyServer


class Scripted:
    """Stands in for a trained policy behind the server."""

    def __init__(self, action_dim, conventions):
        robot = {"cameras": ["main"], "state_dim": 0, "action_dim": action_dim, "conventions": conventions}
        self.metadata = {"robots": {"robot": robot}}
        self.act = None

    def session(self):
        return self

    def reset(self, seed=None):
        pass

    def infer(self, observation):
        return {"actions": np.atleast_2d(np.float32(self.act(observation)))}


def follow(waypoints, gain):
    """Moves the hand through (position, gripper, steps) waypoints. `gain` turns metres into action units."""
    plan = iter([(position, gripper) for position, gripper, steps in waypoints for _ in range(steps)])

    def act(hand):
        position, gripper = next(plan, waypoints[-1][:2])
        return [*np.clip(gain * (position - hand), -1, 1), 0, 0, 0, gripper]

    return act


def maniskill(world):
    """Picks the cube up, which also proves the gripper's sign."""
    scene = world.env.unwrapped
    cube, goal = (item.pose.p[0].numpy().copy() for item in (scene.cube, scene.goal_site))
    move = follow([(cube + [0, 0, 0.06], 1, 12), (cube, 1, 10), (cube, -1, 5), (goal, -1, 1)], gain=8)
    return lambda _: move(scene.agent.tcp.pose.p[0].numpy())


def bowl_to_plate(world):
    """Waypoints that take the bowl by its rim and set it on the plate. Their gripper is 1 when closed, else 0."""
    scene = world.env.env
    rim = [0, -0.045, 0.025]
    bowl, plate = (
        scene.sim.data.body_xpos[scene.obj_body_id[name]] + rim for name in ("akita_black_bowl_1", "plate_1")
    )
    above, just_above = np.array([0, 0, 0.12]), np.array([0, 0, 0.02])
    return [
        *[(bowl + above, 0, 30), (bowl, 0, 20), (bowl, 1, 10), (bowl + above, 1, 15)],
        *[(plate + above, 1, 25), (plate + just_above, 1, 15), (plate + just_above, 0, 25)],
    ]


def libero(world):
    """Moves, with a gripper that is an openness, as GR00T's and FastWAM's data has it."""
    move = follow([(position, 1 - closed, steps) for position, closed, steps in bowl_to_plate(world)], gain=15)
    return lambda observation: move(observation["state"][:3])


def libero_ee6d(world):
    """X-VLA's absolute poses. The hand keeps the rotation that it is told it has."""
    plan = iter([(position, closed) for position, closed, steps in bowl_to_plate(world) for _ in range(steps)])

    def act(observation):
        position, closed = next(plan)
        return [*position, *observation["state"][3:9], closed, *np.zeros(10)]

    return act


def calvin(world):
    """Presses the button, for a chain of one instruction."""
    button = world.env.scene.buttons[0]
    top = np.array(world.env.p.getLinkState(button.uid, button.joint_index, physicsClientId=world.env.cid)[0])
    move = follow([(top + [0, 0, 0.1], -1, 30), (top - [0, 0, 0.03], -1, 1)], gain=15)
    return lambda observation: move(observation["state"][:3])


def metaworld(world):
    return lambda _: world.expert_action()


def idle(world):
    if world.action_dim == 20:
        return lambda observation: np.tile(observation["state"], (5, 1))
    return lambda _: np.zeros((5, world.action_dim))


class Case(NamedTuple):
    make_policy: object
    action_dim: int
    options: dict
    conventions: dict = {}  # noqa: RUF012  (what its checkpoint would carry)


LIBERO = {"max_steps": 140, "image_size": 32}
CALVIN = {"subtask_steps": 80, "sequences": str(Path(__file__).with_name("calvin_chain.json"))}
CASES = {
    "metaworld": [Case(metaworld, 4, {})],
    "libero": [Case(libero, 7, LIBERO, {"gripper": "openness"}), Case(libero_ee6d, 20, LIBERO, {"pose": "ee6d"})],
    "maniskill": [Case(maniskill, 7, {"max_steps": 70, "image_size": 64})],
    "calvin": [Case(calvin, 7, CALVIN)],
}


def passes(name, case):
    scripted = Scripted(case.action_dim, case.conventions)
    server = PolicyServer(scripted, port=0)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with PolicyClient(server.url) as client:
        asked = Protocol(name, case.options)
        protocol, notes = fit_to_policy(asked, PolicyAdapter(client, asked).robot, streams=False)
        world = make_benchmark(name, protocol.options)
        task = world.default_tasks()[0]
        print(f"{name}, {task}.", *notes)
        successes = []
        for make_policy in (case.make_policy, idle):
            world.start(task, 0, 1)
            scripted.act = make_policy(world)
            outcome = play(world, PolicyAdapter(client, protocol), task, 0, None)
            print(f"  {make_policy.__name__}: {outcome}", flush=True)
            successes.append(outcome["success"])
        world.close()
    server.shutdown()
    return successes == [True, False]


def main(name):
    results = [passes(name, case) for case in CASES[name]]
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1]))

"""Unmodified LeRobot drives a simulator and a mock robot through the plug-in. This needs the reference environment."""

import json
import os
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from paddle_embodied import load_policy
from paddle_embodied.serving.runner import PolicyRunner
from unittests.launching import ROOT
from unittests.reference_scripts import needs_reference
from unittests.serving import arms, witness
from unittests.serving.test_fleet import serving
from unittests.serving.test_server import observation

PLUGIN = ROOT / "integrations/lerobot"


def test_the_plugins_connection_speaks_the_servers_protocol(tiny_run, monkeypatch):
    module = runpy.run_path(PLUGIN / "lerobot_policy_paddle_embodied/connection.py")
    policy = load_policy(tiny_run)
    with serving(policy, api_key="key") as server:
        with pytest.raises(module["ServerError"], match="401"):
            module["Connection"](server.url, 60)
        monkeypatch.setenv("PADDLE_EMBODIED_API_KEY", "key")
        connection = module["Connection"](server.url, 60)
        connection.send(observation())
        np.testing.assert_array_equal(connection.receive()["actions"], policy.session().infer(observation())["actions"])
        connection.send(observation() | {"state": None})
        with pytest.raises(module["ServerError"], match="`state` must be"):
            connection.receive()
        connection.close()


@pytest.fixture(scope="module")
def lerobot(tmp_path_factory):
    """Runs a program of the reference environment, with the plug-in installed beside it."""
    folder = tmp_path_factory.mktemp("plugin")
    programs = Path(os.environ["PADDLE_EMBODIED_REFERENCE_ENV"]) / "bin"
    environment = {"PYTHONPATH": str(folder / "site"), "HF_HOME": str(folder), "PADDLE_EMBODIED_API_KEY": "secret"}

    def run(program, *arguments, status=0):
        command = [programs / program, *map(str, arguments)]
        done = subprocess.run(command, env=os.environ | environment, cwd=folder, stderr=subprocess.PIPE, timeout=900)
        assert done.returncode == status, done.stderr.decode()
        return done.stderr.decode()

    source = shutil.copytree(PLUGIN, folder / "source")  # pip builds inside the folder that it is given
    run("pip", "install", "-q", "--no-deps", "--target", folder / "site", source, "msgpack", "websockets")
    shutil.copytree(ROOT / "tools/references/mock_robot", folder / "site/mock_robot")
    return run


@pytest.fixture
def exchanges(monkeypatch):
    """Each observation that the policy gets, with the actions that it gives."""
    seen, by_request = [], {}
    prepare, finish = PolicyRunner.prepare, PolicyRunner.finish

    def preparing(session, given):
        request = prepare(session, given)
        by_request[id(request)] = given
        return request

    def finishing(session, request, actions):
        result = finish(session, request, actions)
        seen.append((by_request[id(request)], result["actions"]))
        return result

    monkeypatch.setattr(PolicyRunner, "prepare", preparing)
    monkeypatch.setattr(PolicyRunner, "finish", finishing)
    return seen


@needs_reference
def test_lerobot_eval_runs_pusht(lerobot, exchanges, tmp_path):
    run = arms.trained(tmp_path, joints=["x", "y"], cameras=["observation.image"], size=(96, 96), centre=256)
    with serving(load_policy(run), api_key="secret", default_prompt="push the T") as server:
        lerobot("python", "-m", "lerobot_policy_paddle_embodied", "--server", server.url, "--out", tmp_path / "proxy")
        lerobot(
            "lerobot-eval",
            *(f"--policy.path={tmp_path / 'proxy'}", "--policy.n_action_steps=5"),
            *("--env.type=pusht", "--env.episode_length=20", "--eval.n_episodes=4", "--eval.batch_size=2"),
            *("--eval.use_async_envs=false", f"--output_dir={tmp_path / 'eval'}"),
        )
    assert json.loads((tmp_path / "eval/eval_info.json").read_text())["overall"]["n_episodes"] == 4
    assert len(exchanges) == 4 * 20 // 5
    assert exchanges[0][0]["images"]["observation.image"].max() == 255
    # Five steps on, one of the two agents is where PushT's controller takes it with the first chunk's targets.
    position, velocity = np.array(exchanges[0][0]["state"], float), np.zeros(2)
    for target in exchanges[0][1][:5].repeat(10, axis=0):
        velocity += 0.01 * (100 * (target - position) - 20 * velocity)
        position += 0.01 * velocity
    assert min(np.abs(seen["state"] - position).max() for seen, _ in exchanges[2:4]) < 0.01


_SPELLING = """
import sys, torch
from lerobot_policy_paddle_embodied.configuration_paddle_embodied import PaddleEmbodiedConfig
from lerobot_policy_paddle_embodied.modeling_paddle_embodied import PaddleEmbodiedPolicy, ServerError
policy = PaddleEmbodiedPolicy(PaddleEmbodiedConfig(server=sys.argv[1], n_action_steps=5))
frames, states = torch.zeros(2, 3, 8, 8), torch.zeros(2, 2)
batch = {"observation.images.top": frames, "observation.state": states}
for episode in range(2):
    policy.reset()
    for step in range(12):
        frames[:], states[:] = step / 255, torch.tensor([step, -step])
        policy.select_action(batch)
try:
    policy.predict_action_chunk(batch)
except ServerError:
    sys.exit(policy.supports_rtc())
sys.exit("A call that skips steps was let through.")
"""


@needs_reference
@witness.registered()
def test_the_plugin_keeps_the_history_that_training_had(lerobot, tmp_path):
    witness.shown.clear()
    run = witness.trained(tmp_path)
    learnt = {held["step"]: held for is_training, held in witness.shown if is_training}
    with serving(load_policy(run), api_key="secret") as server:
        witness.shown.clear()
        lerobot("python", "-c", _SPELLING, server.url)
    assert [held for _, held in witness.shown] == [learnt[step] for step in (0, 0, 5, 5, 10, 10)] * 2


@needs_reference
def test_lerobot_rollout_drives_a_robot(lerobot, exchanges, tmp_path):
    def rollout(inference):
        exchanges.clear()
        log = tmp_path / f"{inference}.jsonl"
        lerobot(
            "lerobot-rollout",
            *(f"--policy.path={tmp_path / 'proxy'}", f"--inference.type={inference}", "--task=pick it up"),
            *("--robot.discover_packages_path=mock_robot", "--robot.type=mock_arm", f"--robot.log={log}"),
            '--rename_map={"observation.images.hand": "observation.images.wrist"}',
            *("--fps=10", "--duration=10", "--play_sounds=false", "--return_to_initial_position=false"),
        )
        rows = [json.loads(line) for line in log.read_text().splitlines()]
        return np.array([[row[joint] for joint in arms.JOINTS] for row in rows], np.float32)

    run = arms.trained(tmp_path, "model.action_horizon=50", "model.inference_steps=2")
    with serving(load_policy(run), api_key="secret") as server:
        lerobot("python", "-m", "lerobot_policy_paddle_embodied", "--server", server.url, "--out", tmp_path / "proxy")
        assert "secret" not in (tmp_path / "proxy/config.json").read_text()

        played = rollout("sync")
        first, frame = exchanges[0][0], (np.arange(48 * 64 * 3) % 256).reshape(1, 48, 64, 3)
        np.testing.assert_array_equal([first["images"][camera] for camera in arms.CAMERAS], [frame, 255 - frame])
        assert (first["prompt"], list(first["state"])) == ("pick it up", [5, 4, 3, 2, 1, 0])
        assert len(played) > 50
        np.testing.assert_array_equal(played, np.concatenate([chunk for _, chunk in exchanges])[: len(played)])

        played = rollout("rtc")
    predicted = {tuple(action) for _, chunk in exchanges for action in chunk}
    assert len(played) > 50 and set(map(tuple, played)) <= predicted
    (_, old), (second, _) = exchanges[:2]
    assert tuple(second["previous_actions"][0]) in set(map(tuple, old))


@needs_reference
def test_joints_of_other_names_are_driven_only_once_they_are_paired(lerobot, exchanges, tmp_path):
    log = tmp_path / "actions.jsonl"
    rollout = ["lerobot-rollout", f"--policy.path={tmp_path / 'proxy'}", "--inference.type=sync", "--task=pick"]
    rollout += ["--robot.discover_packages_path=mock_robot", "--robot.type=mock_arm", f"--robot.log={log}"]
    rollout += ["--fps=10", "--duration=3", "--play_sounds=false", "--return_to_initial_position=false"]
    run = arms.trained(tmp_path, joints=list("abcdef"), cameras=arms.CAMERAS[:1])
    with serving(load_policy(run), api_key="secret") as server:
        lerobot("python", "-m", "lerobot_policy_paddle_embodied", "--server", server.url, "--out", tmp_path / "proxy")
        assert "in --policy.robot_joints" in lerobot(*rollout, status=1)
        assert not exchanges and not log.exists()
        lerobot(*rollout, f"--policy.robot_joints={json.dumps(arms.JOINTS)}")
    (seen, chunk), first = exchanges[0], json.loads(log.read_text().splitlines()[0])
    assert list(seen["state"]) == [5, 4, 3, 2, 1, 0]
    assert [first[joint] for joint in arms.JOINTS] == chunk[0].tolist()

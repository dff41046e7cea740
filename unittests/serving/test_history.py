"""Every way of calling a policy shows it the earlier frames and states that training did."""

import io

import numpy as np
import pytest
from PIL import Image

from paddle_embodied import UserError, load_policy
from paddle_embodied.api.open_loop import open_loop
from paddle_embodied.evaluation.rollout import PolicyAdapter, Protocol, play
from paddle_embodied.serving.client import ActionStream, History, PolicyClient
from paddle_embodied.serving.groot.modalities import Modalities
from unittests.serving import witness
from unittests.serving.test_fleet import serving
from unittests.serving.witness import CAMERA, HORIZON, STEPS, frame, observation, state


@pytest.fixture(scope="module", autouse=True)
def known():
    with witness.registered():
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder, what training showed at each step, and what validation did."""
    witness.shown.clear()
    folder = witness.trained(tmp_path_factory.mktemp("witness"))
    learnt = {held["step"]: held for is_training, held in witness.shown if is_training}
    return folder, learnt, [held for is_training, held in witness.shown if not is_training]


@pytest.fixture
def policy(run):
    witness.shown.clear()
    return load_policy(run[0])


def steps_shown_as_in_training(run):
    served = [held for _, held in witness.shown]
    assert served == [run[1][held["step"]] for held in served]
    return [held["step"] for held in served]


def test_training_and_validation(run):
    _, learnt, validated = run
    assert learnt[3] == {
        "step": 3,
        "frames": [[0, 0, 3]],
        "states": [[2, -2], [3, -3], [0, 0]],
        "valid": [[False, True, True], [True, True, False]],
    }
    assert {held["step"]: held for held in validated} == learnt and len(learnt) == STEPS


@pytest.mark.parametrize("as_files", [False, True])
def test_a_client_with_its_own_loop(run, policy, as_files):
    with serving(policy) as server, PolicyClient(server.url) as client:
        assert client.metadata["robots"]["robot"]["history"] == {"frames": [-6, -3, 0], "states": [-4, -1, 0]}
        witness.shown.clear()
        history, buffer = History(client), frame(0)
        for _ in range(2):
            history.reset()
            for step in range(12):
                buffer[:], file = step, io.BytesIO()  # as a camera that reuses its memory
                Image.fromarray(buffer).save(file, "PNG")
                history.add({"images": {CAMERA: file.getvalue() if as_files else buffer}, "state": state(step)})
                if step % 5 == 0:
                    actions = client.infer(history.observation())["actions"]
                    np.testing.assert_array_equal(actions, np.tile(state(step), (HORIZON, 1)))
    assert steps_shown_as_in_training(run) == [0, 5, 10] * 2
    assert client.metadata["robots"]["robot"]["horizon"] == HORIZON


@pytest.mark.parametrize(("chunking", "delay"), [("blocking", 0), ("blocking", 2), ("async", 2)])
def test_a_simulator_with_a_delay_and_a_new_instruction(run, policy, chunking, delay):
    adapter = PolicyAdapter(policy, Protocol("counting", chunking=chunking, delay_steps=delay))
    play(witness.Counting(), adapter, "count", 0, None)
    steps = steps_shown_as_in_training(run)
    assert steps[:2] == [0, 3] and steps[: len(steps) // 2] == steps[len(steps) // 2 :]


@pytest.mark.parametrize("delay", [0, 3])
def test_a_stream_with_a_delay_and_a_reset(run, policy, delay):
    class Clock:
        """Time stands still. Each reply is let through `delay` ticks after it was asked for."""

        def monotonic(self):
            return 0.0

    with ActionStream(policy, 32, pace=False, clock=Clock()) as stream:
        for _ in range(2):
            stream.reset()
            for step in range(STEPS):
                stream.step(observation(step))
                if call := stream._call:
                    call.reply.result()
                    call.reply.done = lambda call=call: call.ticks >= delay
    steps = steps_shown_as_in_training(run)
    assert steps.count(0) == 2 and len(steps) >= 2 * STEPS // HORIZON


def test_open_loop_evaluation(run, policy, tmp_path, monkeypatch):
    monkeypatch.setattr("paddle_embodied.evaluation.diagnosis._dependence", lambda *_: {})  # which mixes steps up
    open_loop(str(run[0]), Protocol("open-loop", replan_steps=5), tmp_path, None, ())
    assert steps_shown_as_in_training(run) == [0, 5, 10, 15, 20]


def test_groots_clients_are_told_the_offsets(run, policy):
    names = Modalities(policy.family, policy.family.robots["robot"])
    offsets = {part: config["as_json"]["delta_indices"] for part, config in names.config().items()}
    video = np.stack([frame(9 + offset) for offset in offsets["video"]])[None]
    states = np.stack([state(9 + offset) for offset in offsets["state"]])[None]
    (group,) = names.keys.state
    policy.infer(*names.observations({"video": {"top": video}, "state": {group: states}}))
    assert witness.shown == [(False, run[1][9] | {"valid": [None, None]})]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "needs those and `step`"),
        ({"step": 5}, r"must have 3 steps, at -6, -3, 0 from the present, and has 1"),
        ({"step": 5, "images": {CAMERA: np.stack([frame(0)] * 3)}}, "`state` must have 3 steps"),
        ({"step": -1}, "`step` must be"),
    ],
)
def test_a_missing_history_is_never_made_up(policy, changes, message):
    with pytest.raises(UserError, match=message):
        policy.infer(observation(5) | changes)


def test_a_camera_that_was_absent_earlier_is_named(policy):
    history = History(policy)
    history.add(observation(0) | {"images": {CAMERA: None}})
    history.add(observation(1))
    with pytest.raises(UserError, match=f"'{CAMERA}' was absent"):
        history.observation()


def test_a_policy_without_a_camera_or_text(tmp_path, caplog):
    folder = witness.trained(tmp_path, "data.cameras=[]", "model.states=[0]", "model.frames=[0]")
    assert "instruction" not in caplog.text and not list(folder.rglob("tokenizer"))
    policy = load_policy(folder)
    with serving(policy) as server, PolicyClient(server.url) as client:
        np.testing.assert_array_equal(client.infer({"state": state(7)})["actions"][0], state(7))
        assert play(witness.Counting(), PolicyAdapter(client, Protocol("counting")), "count", 0, None)["steps"] == 48
    with pytest.raises(UserError, match="Leave --default-prompt out"), serving(policy, default_prompt="go"):
        pass
    with pytest.raises(UserError, match="Leave --instructions out"):
        PolicyAdapter(policy, Protocol("counting", instructions={"count": "go"}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.instruction=go"], "data.instruction does nothing"),
        (["model.tokenizer=bytes"], "reads no text"),
        (["data.cameras=[]", "data.state_keys=[]"], "no camera and no state"),
    ],
)
def test_settings_that_such_a_policy_cannot_use(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        witness.trained(tmp_path, *settings)

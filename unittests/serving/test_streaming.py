"""The control loop, on a clock that only the test moves."""

import concurrent.futures
import math
import threading

import numpy as np
import pytest

from paddle_embodied import UserError, load_policy
from paddle_embodied.serving.client import ActionStream, PolicyClient, PolicyLate, ServerUnreachable
from unittests.serving.test_fleet import serving, wait_until
from unittests.serving.test_server import observation

FPS = 32  # so that times are exact in binary
GUIDED = {"method": "guided", "max_delay": None}


class World:
    """A clock, a policy and its background thread. The policy's chunk for the state `x` is x + 1, x + 2 and so on.

    Each chunk is also shifted by `disagreement` times its number, except where it is told to keep the old one.
    """

    def __init__(self, ticks, horizon=20, chunking=GUIDED, disagreement=0, robots=None, **options):
        """`ticks` gives how long each call takes, or an error for it. The last one repeats."""
        self.ticks, self.horizon, self.disagreement = ticks, horizon, disagreement
        self.metadata = {"real_time_chunking": chunking, "robots": robots or {}}
        self.now, self.state, self.calls, self.pending, self.reconnections = 0.0, 0.0, [], None, 0
        self.stream = ActionStream(self, FPS, clock=self, **options)
        self.stream._worker = self

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        if self.pending and self.now >= self.pending[0]:
            (_, finish), self.pending = self.pending, None
            finish()

    def submit(self, function, *arguments):
        future, self.call_ticks = concurrent.futures.Future(), 0
        try:
            reply = function(*arguments)
        except UserError as error:
            future.set_exception(error)
            return future
        self.pending = (self.now + self.call_ticks / FPS, lambda: future.set_result(reply))
        if not len(self.stream._chunk):  # the stream waits for a reset, and for an episode's first call
            self.sleep(self.call_ticks / FPS)
        return future

    def shutdown(self, wait):
        pass

    def infer(self, message):
        self.call_ticks = self.ticks[min(len(self.calls), len(self.ticks) - 1)]
        if isinstance(self.call_ticks, Exception):
            self.calls.append(message)
            raise self.call_ticks
        actions = message["state"] + 1.0 + np.arange(self.horizon)[:, None] + self.disagreement * len(self.calls)
        if "previous_actions" in message:
            actions[: message["delay"]] = message["previous_actions"][: message["delay"]]
        self.calls.append(message)
        return {"actions": actions}

    def reset(self, seed):
        self.seed = seed

    def reconnect(self):
        self.reconnections += 1

    def play(self, steps, **more):
        """The robot goes wherever it is sent."""
        actions = []
        for _ in range(steps):
            (self.state,) = self.stream.step({"state": np.array([self.state]), **more})
            actions.append(self.state)
        return np.array(actions)


@pytest.mark.parametrize("chunking", [GUIDED, None])
@pytest.mark.parametrize("ticks", [[0], [1], [6.5], [9], [4, 2, 7, 3, 8, 1]])
def test_every_step_is_played_once_and_on_its_tick(ticks, chunking):
    world = World(ticks, chunking=chunking)
    np.testing.assert_array_equal(world.play(200), np.arange(1, 201))
    assert world.now == (ticks[0] + 199) / FPS
    assert any("previous_actions" in call for call in world.calls) == bool(chunking)


def test_the_policy_is_sent_the_unplayed_rest_and_nothing_made_up():
    world = World([4])
    world.play(100)
    for call in world.calls[1:]:
        rest = call["previous_actions"][:, 0]
        np.testing.assert_array_equal(rest, call["state"] + 1 + np.arange(len(rest)))
        assert call["delay"] <= len(rest) <= 10


def test_the_first_slow_call_leaves_the_estimate():
    world = World([90, 2.5, 4.5, 2.5])
    world.play(60)
    assert [call["delay"] for call in world.calls[1:5]] == [10, 2, 4, 4]


def test_blending_spreads_a_disagreement_over_the_seam():
    steps = np.diff(World([2], horizon=40, chunking=None, disagreement=11).play(35))
    np.testing.assert_allclose(steps.max(), 2, atol=1e-4)
    np.testing.assert_allclose(steps.sum(), 34 + 11, atol=1e-4)


def test_a_call_slower_than_the_policy_was_trained_for_is_blended(caplog):
    world = World([6], horizon=40, chunking={"method": "trained", "max_delay": 3}, disagreement=11)
    assert np.diff(world.play(60)).max() < 3.1
    assert {call["delay"] for call in world.calls[1:]} == {3}
    assert "trained for 3" in caplog.text


def test_a_late_policy_raises_once_the_chunk_has_run_out():
    world = World([2, math.inf])
    np.testing.assert_array_equal(world.play(20), np.arange(1, 21))
    with pytest.raises(PolicyLate, match="under 0.31 s"):
        world.play(1)


def test_after_a_hold_only_the_steps_that_were_played_are_dropped():
    world = World([2, 16, 2], when_late="hold")
    actions = world.play(40)
    assert world.stream.held_ticks == 5
    np.testing.assert_array_equal(actions, [*range(1, 21), *[20] * 5, *range(21, 36)])


def test_a_hold_is_flagged_and_can_be_the_users_own():
    world = World([2, math.inf], when_late="hold", hold=np.zeros_like)
    assert world.play(20)[-1] == 20 and not world.stream.is_holding
    assert world.play(1) == 0 and world.stream.is_holding


def test_a_chunk_from_an_old_observation_is_never_played():
    world = World([2, 100, 2], when_late="hold")
    world.play(30)
    seen = [world.stream.step({"state": np.array([500.0])})[0] for _ in range(100)]  # someone has moved the arm
    assert list(dict.fromkeys(seen))[:3] == [20, 501, 502]
    assert world.stream.delay < 3


def test_actions_go_stale_while_the_loop_pauses():
    world = World([2])
    world.play(3)
    world.sleep(5)
    with pytest.raises(PolicyLate, match="stale"):
        world.play(1)
    world.sleep(1)
    world.stream.reset(seed=7)
    world.state = 100.0
    assert list(world.play(2)) == [101, 102] and world.seed == 7


def test_a_server_that_is_gone_raises_or_is_tried_each_second():
    gone = ServerUnreachable("Gone.")
    with pytest.raises(ServerUnreachable):
        World([2, gone]).play(20)
    world = World([2, gone, gone, gone, 2], when_late="hold")
    actions = world.play(140)
    assert world.reconnections == 3
    assert set(np.diff(actions)) == {0, 1} and not world.stream.is_holding
    with pytest.raises(UserError, match="Refused"):
        World([2, UserError("Refused.")], when_late="hold").play(20)


def test_max_step_limits_every_action_from_the_state_on():
    np.testing.assert_array_equal(World([2], max_step=0.25).play(40), 0.25 * np.arange(1, 41))
    with pytest.raises(UserError, match="one number or 1"):
        World([2], max_step=[1, 1]).play(1)


def test_max_step_finds_the_joints_in_a_wider_state_by_name():
    world = World([2], robots={"arm": {"state_names": ["force", "x"], "action_names": ["x"]}}, max_step=0.25)
    world.infer = lambda message: {"actions": np.zeros((20, 1))}
    assert world.stream.step({"state": [9, 5]}) == 4.75


def test_clipping_is_counted_and_reported(caplog):
    world = World([2], horizon=40, max_step=1.5)
    world.play(10)
    assert world.stream.clipped_ticks == 0 and not caplog.text
    world = World([2], horizon=40, max_step=0.5)
    with world.stream:
        world.play(10)
    assert world.stream.clipped_ticks == 10
    assert "clips dimensions 0" in caplog.text and "10 of 10 ticks" in caplog.text


@pytest.mark.parametrize(
    ("ticks", "options"), [(4 * FPS, {}), (FPS, {"max_lag": 0.5}), (4 * FPS, {"when_late": "hold"})]
)
def test_a_first_chunk_that_is_stale_is_not_played(ticks, options):
    world = World([ticks, 2], **options)
    with pytest.raises(PolicyLate, match="first chunk"):
        world.play(1)
    world.state = 100.0
    assert list(world.play(2)) == [101, 102]


def test_named_joints_hold_their_pose_while_the_first_chunk_is_stale():
    world = World([4 * FPS, 2], robots={"arm": {"state_names": ["x"], "action_names": ["x"]}}, when_late="hold")
    world.state = 7.0
    assert world.play(1) == 7 and world.stream.is_holding
    assert world.play(1) == 8 and not world.stream.is_holding


def test_a_restart_between_episodes_goes_unnoticed_and_keeps_the_seed():
    world = World([ServerUnreachable("Gone."), 2])
    world.stream.reset(seed=7)
    world.seed = None
    assert list(world.play(2)) == [1, 2]
    assert (world.reconnections, world.seed) == (1, 7)


def test_the_call_that_reconnects_leaves_the_estimate():
    world = World([2, ServerUnreachable("Gone."), 15, 2], when_late="hold")
    world.play(100)
    assert world.stream.delay < 3 and not world.stream.is_holding


def test_when_the_next_chunk_is_asked_for():
    def states_of_calls(**options):
        world = World([1], horizon=40, **options)
        world.play(12)
        world.play(24, prompt="stop")
        return [call["state"][0] for call in world.calls]

    assert states_of_calls() == [0, 12, 32]
    assert states_of_calls(replan_steps=10) == [0, 10, 12, 22, 32]


def test_missed_ticks_are_not_made_up_in_a_burst():
    world = World([2])
    world.play(1)
    world.sleep(4.5 / FPS)
    world.play(3)
    assert world.now == (2 + 6) / FPS


def test_a_loop_that_keeps_its_own_time_is_not_delayed():
    world = World([2], pace=False)
    world.play(5)
    assert world.now == 2 / FPS


def test_the_observation_is_copied():
    world, frame = World([1], replan_steps=1), np.zeros(3)
    world.play(2, frame=frame)
    frame += 1
    assert not world.calls[1]["frame"].any()


def test_actions_that_are_not_finite_are_refused():
    with pytest.raises(UserError, match="finite"):
        World([1], disagreement=math.nan).play(1)


@pytest.mark.parametrize(
    ("metadata", "options", "message"),
    [
        ({"streams": True}, {}, "cannot compute ahead"),
        ({}, {"chunking": "rtc"}, "no real-time chunking"),
        ({}, {"when_late": "wait"}, "'raise' or 'hold'"),
        ({}, {"hold": abs}, "goes with"),
        ({}, {"max_step": 0}, "above 0"),
    ],
)
def test_mistakes(metadata, options, message):
    with pytest.raises(UserError, match=message):
        ActionStream(type("Policy", (), {"metadata": metadata}), 30, **options)


class StoppedClock:
    def monotonic(self):
        return 0.0

    def sleep(self, seconds):
        pass


def test_a_step_does_not_wait_for_the_policys_thread():
    class Policy:
        def infer(self, message):
            assert message["first"] or release.wait(60)
            return {"actions": np.ones((8, 2))}

    release = threading.Event()
    with ActionStream(Policy(), 30, clock=StoppedClock()) as stream:
        assert [stream.step({"first": step == 0}).sum() for step in range(8)] == [2] * 8
        assert not stream._call.reply.done()
        release.set()


def test_a_reset_waits_for_the_call_that_is_under_way():
    class Policy:
        def infer(self, message):
            assert "first" in message or release.wait(60)
            order.append("infer")
            return {"actions": np.ones((8, 2))}

        def reset(self, seed):
            order.append("reset")

    release, order = threading.Event(), []
    with ActionStream(Policy(), 30, clock=StoppedClock(), replan_steps=1) as stream:
        stream.step({"first": True})
        stream.step({})
        threading.Timer(0.1, release.set).start()
        stream.reset()
    assert order == ["infer", "infer", "reset"]


def test_a_real_policy_streams_alike_in_process_and_over_the_wire(tiny_run):
    def play(policy):
        with ActionStream(policy, 30, clock=StoppedClock(), replan_steps=3) as stream:
            assert stream.chunking == "rtc"
            actions = []
            for step in range(12):
                if stream._call:
                    wait_until(stream._call.reply.done)
                with answer:  # so that each call takes exactly one tick
                    actions.append(stream.step(observation(str(step))))
            return actions

    class Gated:
        def __init__(self, policy):
            self.policy, self.metadata = policy, policy.metadata

        def infer(self, message):
            if "previous_actions" not in message:
                return self.policy.infer(message)
            with answer:
                return self.policy.infer(message)

    policy, answer = load_policy(tiny_run), threading.Lock()
    with serving(policy) as server, PolicyClient(server.url) as client:
        np.testing.assert_array_equal(play(Gated(client)), play(Gated(policy.session())))
        client.close()
        client.reconnect()
        client.infer(observation())
        client.metadata["weights"] = "those of an earlier server"
        with pytest.raises(UserError, match="another policy"):
            client.reconnect()

"""A client gets the reply to its own request, from the robot's own policy."""

import contextlib
import json
import signal
import threading

import numpy as np
import pytest

from paddle_embodied import UserError, load_config, load_policy, train
from paddle_embodied.serving.client import ActionStream, PolicyClient
from paddle_embodied.serving.server import PolicyServer
from unittests.datasets import write_walks
from unittests.serving.test_streaming import StoppedClock


@contextlib.contextmanager
def serving_at(policy, port=0):
    """Yields the port, which is free again afterwards."""
    server = PolicyServer(policy, port=port)
    thread = threading.Thread(target=server.serve_forever, daemon=True)
    thread.start()
    try:
        yield int(server.url.rpartition(":")[2])
    finally:
        server.shutdown()
        thread.join(60)


class Echo:
    """Its action is the state. For a state of 1 it first presses Ctrl-C, and answers once the client has noticed."""

    def __init__(self, **metadata):
        self.metadata, self.noticed = metadata, threading.Event()

    def session(self):
        return self

    def reset(self, seed=None):
        pass

    def infer(self, seen):
        if seen["state"] == [1]:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            self.noticed.wait(60)
        return {"actions": np.float32([seen["state"]] * 4)}


@pytest.fixture
def ctrl_c():
    """A process that was started in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(("streams", "resets"), [(False, False), (False, True), (True, True)])
def test_an_interrupted_call_leaves_no_reply_behind(ctrl_c, streams, resets):
    policy = Echo(streams=streams)
    with serving_at(policy) as port, PolicyClient(f"127.0.0.1:{port}") as client:
        with pytest.raises(KeyboardInterrupt):
            client.infer({"state": [1], "prompt": "go"})
        policy.noticed.set()
        if streams:
            with pytest.raises(UserError, match="Call `reset`"):
                client.infer({"state": [2], "prompt": "go"})
        if resets:
            client.reset()
        assert [client.infer({"state": [n], "prompt": "go"})["actions"][0, 0] for n in (2, 3)] == [2, 3]


def test_a_stream_goes_on_after_its_server_has_started_again():
    with contextlib.ExitStack() as stack:
        with serving_at(Echo()) as port:
            client = stack.enter_context(PolicyClient(f"127.0.0.1:{port}"))
            stream = stack.enter_context(ActionStream(client, 30, clock=StoppedClock()))
            assert stream.step({"state": [2], "prompt": "go"}) == 2
        with serving_at(Echo(), port):
            stream.reset()
            assert stream.step({"state": [3], "prompt": "go"}) == 3


def test_a_client_reconnects_only_to_its_own_robot(tmp_path):
    data = str(write_walks(tmp_path / "data", [0]))
    mixture = json.dumps([{"path": data, "embodiment": name} for name in ("near", "far")])
    flags = {"output_dir": tmp_path / "run", "train_iters": 1, "global_batch_size": 1, "visualdl": False}
    run = train(load_config("pi05_tiny", f"data.mixture={mixture}", **flags)).folder
    near, far = (load_policy(run, settings=[f"robot.embodiment={name}"]) for name in ("near", "far"))
    with serving_at(near) as port:
        client = PolicyClient(f"127.0.0.1:{port}")
    assert client.metadata["checkpoint"] == "run/checkpoints/step_1"
    with client:
        with serving_at(far, port), pytest.raises(UserError, match="another policy: its embodiment changed"):
            client.reconnect()
        with serving_at(near, port):
            client.reconnect()

"""Evaluation follows the conventions that a checkpoint carries, on stand-ins for the simulators."""

import json
import sys
import threading
from types import SimpleNamespace as Fake

import numpy as np
import pytest

from paddle_embodied import UserError, load_config, train
from paddle_embodied.cli import main
from paddle_embodied.data.writer import DatasetWriter
from paddle_embodied.evaluation.catalog import make_benchmark
from paddle_embodied.evaluation.closed_loop import fit_to_policy
from paddle_embodied.evaluation.rollout import PolicyAdapter, Protocol, play
from paddle_embodied.robots.conventions import shown_by_data
from paddle_embodied.robots.scaling import Normalizer
from paddle_embodied.robots.statistics import Summary
from paddle_embodied.serving.client import PolicyClient
from paddle_embodied.serving.server import PolicyServer
from paddle_embodied.serving.spawning import own_server
from unittests.named_values import normal, pixels

IMAGE, HALF = pixels("image", 8, 8, 3), np.sqrt(0.5)
# A quarter turn about z. Its first two columns are (0, 1, 0) and (-1, 0, 0).
TURN = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
BY_COLUMN, BY_ROW = [0, 1, 0, -1, 0, 0], [0, -1, 1, 0, 0, 0]
UNTURNED = [1, 0, 0, 1, 0, 0]


class Policy:
    """Gives one chunk again and again, and keeps what it was shown."""

    def __init__(self, chunk, cameras=("main", "wrist"), **conventions):
        self.chunk, self.seen = np.atleast_2d(np.array(chunk, float)), []
        robot = {"cameras": cameras, "state_dim": 0, "action_dim": self.chunk.shape[1], "conventions": conventions}
        self.metadata = {"robots": {"robot": robot}}

    def session(self):
        return self

    def reset(self, seed=None):
        pass

    def infer(self, observation):
        self.seen.append(observation)
        return {"actions": self.chunk}


def fitted(name, policy, replan_steps=None, **options):
    asked = Protocol(name, options, replan_steps=replan_steps)
    protocol, notes = fit_to_policy(asked, PolicyAdapter(policy, asked).robot, streams=False)
    return make_benchmark(name, protocol.options), PolicyAdapter(policy, protocol), " ".join(notes)


def run(world, adapter, task):
    world.start(task, 0, 0)
    return play(world, adapter, task, 0, None)


def one_arm(position, rotation, closed):
    return [*position, *rotation, closed, *[0] * 10]


@pytest.fixture
def libero(monkeypatch):
    """The stand-in's record: each action, and whether the controller took it as a move."""
    raw = {"agentview_image": IMAGE, "robot0_eye_in_hand_image": IMAGE, "robot0_eef_pos": np.zeros(3)}
    raw |= {"robot0_eef_quat": np.array([0, 0, 0, 1]), "robot0_gripper_qpos": np.zeros(2)}
    controller, sent = Fake(use_delta=True, ee_pos=np.array([1, 2, 3]), ee_ori_mat=TURN), []
    env = Fake(seed=int, reset=int, set_init_state=lambda _: raw, check_success=lambda: False)
    env.env = Fake(robots=[Fake(controller=controller)])
    env.step = lambda action: (sent.append((action, controller.use_delta)) or raw, 0, False, {})
    task = Fake(problem_folder="a", bddl_file="b", language="stack")
    suite = Fake(get_task_names=lambda: ["t"], get_task=lambda _: task, get_task_init_states=lambda _: ["s"])
    suites = dict.fromkeys(["libero_spatial", "libero_10"], lambda: suite)
    monkeypatch.setitem(sys.modules, "libero.libero", Fake(get_libero_path=str))
    monkeypatch.setitem(sys.modules, "libero.libero.envs", Fake(OffScreenRenderEnv=lambda **_: env))
    monkeypatch.setitem(sys.modules, "libero.libero.benchmark", Fake(get_benchmark_dict=lambda: suites))
    return sent


@pytest.fixture
def simpler(monkeypatch):
    raw = {
        "agent": {"base_pose": np.array([1, 0, 0, 1, 0, 0, 0]), "qpos": np.zeros(11)},
        "extra": {},
        "image": dict.fromkeys(["3rd_view_camera", "overhead_camera"], {"rgb": IMAGE}),
    }
    env = Fake(reset=lambda seed, options: (raw, {}), sent=[], succeeds_at=())
    hand = Fake(pose=Fake(p=np.array([1.5, 0, 0.25]), q=np.array([HALF, 0, HALF, 0])))
    env.unwrapped = Fake(get_language_instruction=lambda: "go", control_mode="arm_pd_ee_delta_pose", tcp=hand)
    env.step = lambda action: (env.sent.append(action) or raw, 0, 0, 0, {"success": len(env.sent) in env.succeeds_at})
    monkeypatch.setitem(sys.modules, "simpler_env", Fake(make=lambda _: env))
    return env


@pytest.mark.parametrize(
    ("width", "values", "gripper"),
    [(7, [0, 1], "openness"), (7, [-1, 1], "native"), (7, [1, 1], None), (7, [0, 100], None), (4, [0, 1], None)],
)
def test_the_grippers_range_shows_its_convention(width, values, gripper):
    actions = np.column_stack([np.full((2, width - 1), -0.9), values])
    assert shown_by_data("none", {"action": Summary.of(actions)}).gripper == gripper
    only_quantiles = Summary.published({"q01": actions[0], "q99": actions[1]}, Normalizer(), "")
    assert shown_by_data("none", {"action": only_quantiles}).gripper == gripper


@pytest.mark.parametrize(
    ("options", "command", "note"),
    [
        ({}, 1, "Set to suit the checkpoint: gripper=openness."),
        ({"gripper": "native"}, 0.2, "Set by you, against the checkpoint: gripper=native instead of openness."),
        ({"gripper": "closedness"}, -1, "gripper=closedness instead of openness"),
    ],
)
def test_the_checkpoints_gripper_holds_unless_the_user_names_one(libero, options, command, note):
    world, adapter, said = fitted("libero", Policy([0] * 6 + [0.2], gripper="openness"), max_steps=1, **options)
    run(world, adapter, "t")
    assert libero[-1][0][6] == command and note in said


@pytest.mark.parametrize(
    ("camera", "stored"),
    [("observation.images.image", IMAGE[::-1, ::-1]), ("agentview_rgb", IMAGE)],
    ids=["lerobot", "hdf5"],
)
def test_libero_shows_the_frames_that_training_saw(libero, camera, stored):
    trained_on = {None: stored, "horizontal": stored[:, ::-1]}
    if stored is IMAGE:  # upside down
        trained_on |= {"vertical": stored[::-1], "both": stored[::-1, ::-1]}
    for flip, wanted in trained_on.items():
        policy = Policy([0] * 7, [camera], flip=flip)
        run(*fitted("libero", policy, max_steps=1)[:2], "t")
        np.testing.assert_array_equal(policy.seen[0]["images"][camera], wanted, str(flip))


@pytest.mark.parametrize("name", ["metaworld", "libero", "maniskill", "calvin", "simplerenv", "robotwin"])
def test_every_benchmark_takes_the_conventions(name):
    world, adapter, _ = fitted(name, Policy([0] * 7, gripper="closedness", flip="horizontal", replan_steps=3))
    assert (world.options.gripper, adapter.protocol.replan_steps) == ("closedness", 3)
    assert world.options.flip == ("vertical" if name == "libero" else "horizontal")
    assert fitted(name, Policy([0] * 7, replan_steps=3), replan_steps=2)[1].protocol.replan_steps == 2


def test_a_convention_that_a_benchmark_lacks_is_named(caplog):
    fitted("maniskill", Policy([0] * 20, pose="ee6d"))
    assert caplog.messages == ["The checkpoint asks for pose=ee6d, which maniskill does not apply."]


@pytest.mark.parametrize(
    ("protocol", "settling", "limit", "replan"), [(None, 10, 520, 3), ("fastwam", 30, 700, 10), ("groot", 10, 720, 8)]
)
def test_libero_runs_under_the_rules_that_are_named(libero, protocol, settling, limit, replan):
    policy = Policy(np.zeros((32, 7)), replan_steps=3)
    outcome = run(*fitted("libero", policy, suite="libero_10", protocol=protocol)[:2], "t")
    assert (outcome["steps"], len(libero), len(policy.seen)) == (limit, settling + limit, -(-limit // replan))


def test_libero_follows_xvlas_poses(libero):
    chunk = [one_arm([4, 5, 6], BY_COLUMN, 0.4)] * 29 + [one_arm([7, 8, 9], BY_COLUMN, 0.6)]
    policy = Policy(chunk, ["image0", "image1", "image2"])  # a checkpoint that recorded no conventions
    world, adapter, said = fitted("libero", policy)
    assert run(world, adapter, "t")["steps"] == 800 and "pose=ee6d" in said
    assert [is_move for _, is_move in libero[9:11]] == [True, False]
    np.testing.assert_allclose(libero[10][0], [4, 5, 6, 0, 0, np.pi / 2, -1], atol=1e-12)
    assert libero[39][0][6] == 1
    first, second = policy.seen[:2]
    np.testing.assert_allclose(first["state"], one_arm([1, 2, 3], BY_COLUMN, 0), atol=1e-7)
    np.testing.assert_allclose(second["state"], one_arm([7, 8, 9], BY_COLUMN, 0))
    np.testing.assert_array_equal(first["images"]["image0"], IMAGE[::-1, ::-1])
    np.testing.assert_array_equal(first["images"]["image1"], IMAGE)
    assert first["images"]["image2"] is None


def test_calvin_follows_xvlas_poses():
    policy = Policy([one_arm([4, 5, 6], BY_ROW, 0.75), one_arm([7, 8, 9], BY_ROW, 0.85)] * 15, pose="ee6d")
    world, adapter, _ = fitted("calvin", policy)
    raw = {"rgb_obs": {"rgb_static": IMAGE, "rgb_gripper": IMAGE}}
    raw["robot_obs"] = np.array([1, 2, 3, 0, 0, np.pi / 2, *np.zeros(8), 1])
    sent = []
    world.env = Fake(reset=lambda **_: raw, get_info=dict, step=lambda action: (sent.append(action) or raw, 0, 0, {}))
    world._protocol_module = lambda _: Fake(get_env_state_for_initial_condition=lambda _: (0, 0))
    world._chains, world._wording = [[{}, ["a"]]], {"a": ["push"]}
    world._judge = Fake(get_task_info_for_set=lambda *_: False)
    assert (run(world, adapter, "chain")["steps"], len(policy.seen)) == (720, 36)
    np.testing.assert_allclose(np.concatenate(sent[0][:2]), [4, 5, 6, 0, 0, HALF, HALF])
    assert [command[2] for command in sent[:2]] == [1, -1] and type(sent[0][2]) is int
    np.testing.assert_allclose(policy.seen[0]["state"], one_arm([1, 2, 3], BY_ROW, 1), atol=1e-7)
    np.testing.assert_allclose(policy.seen[1]["state"], one_arm([7, 8, 9], BY_ROW, 0.85))


@pytest.mark.parametrize(
    ("task", "limit"),
    [
        ("widowx_spoon_on_towel", 60),
        ("widowx_put_eggplant_in_basket", 120),
        ("google_robot_pick_coke_can", 80),
        ("google_robot_open_top_drawer", 113),
        ("google_robot_place_apple_in_closed_top_drawer", 200),
    ],
)
def test_simplerenv_judges_the_last_of_its_official_steps(simpler, task, limit):
    def outcome(succeeds_at, **options):
        simpler.sent.clear()
        simpler.succeeds_at = succeeds_at
        row = run(*fitted("simplerenv", Policy([0] * 7, ["main"]), **options)[:2], task)
        return row["success"], row["steps"]

    assert outcome([5]) == (False, limit)
    assert outcome([5, limit]) == (True, limit)
    assert outcome([5], success="any_step") == (True, 5)


def test_simplerenv_follows_xvlas_poses_on_the_widowx(simpler):
    policy = Policy([one_arm([4, 5, 6], BY_ROW, 0.9), one_arm([7, 8, 9], BY_ROW, 0.92)] * 15, pose="ee6d")
    with pytest.raises(UserError, match="(?s)takes moves.*255isWhite/SimplerEnv"):
        run(*fitted("simplerenv", policy)[:2], "widowx_stack_cube")
    simpler.unwrapped.control_mode, simpler.succeeds_at = "arm_pd_ee_target_base_pose_gripper_pd_joint_pos", [61]
    outcome = run(*fitted("simplerenv", policy)[:2], "widowx_stack_cube")
    assert (outcome["success"], outcome["steps"], len(policy.seen)) == (True, 61, 3)
    np.testing.assert_allclose(simpler.sent[0], [4, 5, 6, 0, np.pi / 2, np.pi / 2, 1], atol=1e-12)
    assert simpler.sent[1][6] == -1
    np.testing.assert_allclose(policy.seen[0]["state"], one_arm([0.5, 0, 0.25], UNTURNED, 0))
    np.testing.assert_allclose(policy.seen[1]["state"], one_arm([7, 8, 9], BY_ROW, 0.92))


def test_simplerenv_follows_xvlas_offsets_on_the_google_robot(simpler):
    simpler.unwrapped.control_mode = "arm_pd_ee_base_pose_align_interpolate_by_planner"
    policy = Policy([one_arm([step, 0, 0], BY_ROW, 0.3) for step in range(30)], pose="ee6d")
    assert run(*fitted("simplerenv", policy)[:2], "google_robot_move_near")["steps"] == 160
    assert [action[0] for action in simpler.sent[:12]] == [*np.arange(0.5, 20, 2), 18.5, 20.5]
    np.testing.assert_allclose(simpler.sent[0], [0.5, 0, 0.25, 0, 0, np.pi / 2, 1], atol=1e-12)
    assert not policy.seen[1]["state"].any()


def test_robotwin_follows_xvlas_poses():
    policy = Policy([[4, 5, 6, *BY_ROW, 0.65, 7, 8, 9, *UNTURNED, 0.75]] * 30, pose="ee6d")
    world, adapter, _ = fitted("robotwin", policy)
    poses = {"left_endpose": [1, 2, 3, 0, 0, HALF, HALF], "right_endpose": [3, 2, 1, 0, 0, 0, 1]}
    raw = {"endpose": {**poses, "left_gripper": 1, "right_gripper": 0}}
    raw["observation"] = {f"{side}_camera": {"rgb": IMAGE} for side in ("head", "left", "right")}
    sent = []
    world.env = Fake(get_obs=lambda: raw, get_instruction=str, eval_success=False)
    world.env.take_action = lambda action, action_type: sent.append((action_type, action))
    assert (run(world, adapter, "lift_pot")["steps"], len(policy.seen)) == (300, 10)
    assert (sent[0][0], policy.seen[0]["prompt"]) == ("ee", "lift pot")
    np.testing.assert_allclose(sent[0][1], [4, 5, 6, 0, 0, HALF, HALF, 1, 7, 8, 9, 0, 0, 0, 1, -1])
    np.testing.assert_allclose(policy.seen[0]["state"], [1, 2, 3, *BY_ROW, -1, 3, 2, 1, *UNTURNED, 1], atol=1e-6)
    np.testing.assert_allclose(policy.seen[1]["state"], [4, 5, 6, *BY_ROW, -1, 7, 8, 9, *UNTURNED, 1], atol=1e-6)


def test_robotwin_adds_offsets_to_each_episodes_first_poses():
    world, adapter, _ = fitted("robotwin", Policy([1, 0, 0, HALF, 0, 0, HALF, 0.3] * 2, poses_from_start=True))
    poses = {f"{side}_gripper": 1 for side in ("left", "right")}
    raw = {"endpose": poses, "observation": {f"{side}_camera": {"rgb": IMAGE} for side in ("head", "left", "right")}}
    world.env = Fake(get_obs=lambda: raw, get_instruction=str, eval_success=False, step_lim=3)
    world.env.take_action = lambda action, action_type: poses.update(
        left_endpose=action[:7], right_endpose=action[8:15]
    )
    for height in (1, 2):
        poses.update(left_endpose=[0, 0, height, 0, 0, HALF, HALF], right_endpose=[5, 5, 5, 0, 0, 0, 1])
        run(world, adapter, "lift_pot")
        np.testing.assert_allclose(poses["left_endpose"], [1, 0, height, 0.5, 0.5, 0.5, 0.5])
        np.testing.assert_allclose(poses["right_endpose"], [6, 5, 5, HALF, 0, 0, HALF])


def test_eval_says_what_it_applied_and_keeps_it_with_the_results(tmp_path, capsys):
    pytest.importorskip("metaworld")
    frames = {}
    for flip in (None, "horizontal"):
        policy = Policy([0] * 4, ["main"], flip=flip)
        server = PolicyServer(policy, port=0)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = ["eval", "--server", server.url, "--benchmark", "metaworld", "--output-dir", tmp_path / str(flip)]
        command += ["--tasks", "reach-v3", "--episodes", "1", "--instructions", "reach-v3=go, then stop"]
        status = main([*command, "max_steps=1"])
        server.shutdown()
        said = capsys.readouterr()
        if "cannot render" in said.err:
            pytest.skip(said.err)
        assert (status, policy.seen[0]["prompt"]) == (0, "go, then stop")
        frames[flip] = policy.seen[0]["images"]["main"]
    np.testing.assert_array_equal(frames["horizontal"], frames[None][:, ::-1])
    note = "Set to suit the checkpoint: flip=horizontal."
    assert note in said.out + said.err and note in (tmp_path / "horizontal/report.html").read_text()
    assert json.loads((tmp_path / "horizontal/evaluation.json").read_text())["options"]["flip"] == "horizontal"


def test_a_trained_run_is_served_and_evaluated_with_no_flag(libero, tmp_path):
    actions = np.column_stack([normal("moves", 12, 6), np.arange(12) % 2])
    with DatasetWriter(tmp_path / "data", 20, "panda") as writer:
        columns = {"observation.state": normal("state", 12, 8), "action": actions}
        writer.add_episode("stack", columns, {"image": pixels("frames", 12, 32, 32, 3)})
    flags = {"dataset_path": tmp_path / "data", "output_dir": tmp_path / "run", "train_iters": 1, "num_workers": 0}
    train(load_config("pi05_tiny", "data.flip=horizontal", **flags))
    server = own_server(str(tmp_path / "run"), arguments=["--default-prompt", "stack"])
    with server as endpoint, PolicyClient(*endpoint) as client:
        world, adapter, said = fitted("libero", client, max_steps=3)
        run(world, adapter, "t")
        assert client.infer({"images": {"image": IMAGE}, "state": np.zeros(8)})["actions"].shape[1] == 7
    assert said == "Set to suit the checkpoint: gripper=openness, flip=vertical."
    assert {action[6] for action, _ in libero[10:]} <= {-1, 1}

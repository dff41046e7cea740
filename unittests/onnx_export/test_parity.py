"""Raw frames go in and robot units come out, as from the policy that was exported."""

import numpy as np
import onnx
import pytest

from paddle_embodied import export, load_config, load_policy, train
from paddle_embodied.serving.history import History
from unittests.models.test_groot_reading import N16_SETTINGS
from unittests.named_values import normal, pixels
from unittests.parity import assert_close
from unittests.published_folders import PUBLISHED

RELATIVE = "model.relative_action_dims=[0,1,2]"
MEMORY = ("images=true", "states=true", "steps=3", "stride=1", "mix_every=1")
# Each is trained for one large step, so that no tensor is as it started.
RUNS = {
    "pi05": f"{RELATIVE} model.rtc.max_delay=2",
    "pi05 with memory": " ".join(f"model.memory.{key}" for key in MEMORY),
    "pi0": RELATIVE,
    "smolvla": RELATIVE,
    "groot_n1_6": "",
    "groot_n1_7": "",
    "xvla": "",
    "act": RELATIVE,
    "act with an ensemble": "model.temporal_ensemble=0.1 model.pre_norm=true",
    "diffusion": RELATIVE,
    "diffusion without cameras": "data.cameras=[] model.crop=null model.noise.sampler=ddim",
}
# Other projects' folders, with their settings. GR00T's have several robots, relative actions and frames of any size.
FOLDERS = {"groot_n1_6/groot": N16_SETTINGS, "groot_n1_7/groot": [], "xvla/finetuned": []}
PROMPTS = ("open", "put the red cup away", "wait here")


def trained(folder, case):
    flags = {"dataset_format": "dummy", "train_iters": 1, "lr_warmup_iters": 0, "lr_base": 0.01, "visualdl": False}
    settings = RUNS[case].split()
    return train(load_config(f"{case.split()[0]}_tiny", *settings, output_dir=folder, num_workers=0, **flags)).folder


def observation(policy, name, number):
    """The second lacks a camera, and the third has other proportions."""
    robot, prompt = policy.family.robots[name], PROMPTS[number % 3]
    may_change = not policy.lookback(robot).span
    images = {
        camera: pixels(f"{camera}{number}", height, width + width // 3 * (number == 2 and may_change), 3)
        for camera, (height, width) in robot.active_cameras.items()
    }
    if number == 1 and len(images) > 1 and may_change:
        images[next(iter(images))] = None
    state = 0.3 * normal(f"state{number}", robot.state_dim)
    return {"images": images, "state": state, "prompt": prompt, "embodiment": name}


def episode(policy, name):
    """Three calls, of which the last continues the chunk before it if the policy can."""
    history, chunks = History(policy), []
    policy.reset(5)
    for number in range(3):
        history.add(observation(policy, name, number))
        rest = {"previous_actions": chunks[-1][1:], "delay": 1} if number == 2 and policy.chunking else {}
        chunks.append(policy.infer(history.observation() | rest)["actions"])
    return np.concatenate(chunks)


def batch(policy):
    names, requests = list(policy.family.robots), []
    for number in range(4):
        session = policy.session()
        session.reset(number)
        requests.append(session.prepare(observation(policy, names[number % len(names)], number) | {"step": 0}))
    return np.stack(policy.predict(requests))


@pytest.mark.parametrize("case", [*RUNS, *FOLDERS])
def test_an_export_acts_as_its_policy(case, tmp_path):
    source = trained(tmp_path / "run", case) if case in RUNS else PUBLISHED / case
    folder = export(source, tmp_path / "export", "onnx", settings=(settings := FOLDERS.get(case, [])))
    for file in folder.glob("*.onnx"):
        onnx.checker.check_model(file, full_check=True)
        assert {node.domain for node in onnx.load(file).graph.node} == {""}
    ours, exported = load_policy(source, settings=settings), load_policy(folder)
    its_own = dict.fromkeys(("checkpoint", "weights", "overridden"))
    assert exported.metadata | its_own == ours.metadata | its_own
    for name in ours.family.robots:
        assert_close(episode(exported, name), episode(ours, name))
    assert_close(batch(exported), batch(ours))
    if ours.metadata["denoising_steps"]:
        other = episode(load_policy(folder, steps=7), name)
        assert_close(other, episode(load_policy(source, settings=settings, steps=7), name))
        assert not np.array_equal(other, episode(exported, name))


@pytest.mark.parametrize("case", ["smolvla", "diffusion"])
def test_float16_halves_the_weights(case, tmp_path):
    run = trained(tmp_path / "run", case)
    full, half = (export(run, tmp_path / dtype, "onnx", dtype=dtype) for dtype in ("float32", "float16"))
    assert (half / "weights.bin").stat().st_size < 0.8 * (full / "weights.bin").stat().st_size
    assert_close(episode(load_policy(half), "dummy"), episode(load_policy(run), "dummy"), 1e-2)

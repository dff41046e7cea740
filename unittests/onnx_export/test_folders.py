"""What loading an export checks, and what works where there is no Paddle."""

import json
import shutil
import sys

import numpy as np
import pytest

from paddle_embodied import UserError, export, load_config, load_policy, train
from paddle_embodied.api.onnx_exports import require_exportable
from paddle_embodied.models.fastwam import FastWam
from paddle_embodied.serving.onnx import providers
from unittests.launching import finish, start
from unittests.named_values import normal, pixels
from unittests.parity import assert_close
from unittests.published_folders import PUBLISHED, edited_copy

# All that the `onnx` install lacks and the default one has.
WITHOUT_PADDLE = "import sys; sys.modules.update(dict.fromkeys('paddle onnx visualdl psutil ftfy highspy'.split()))\n"
ROBOT = """
import numpy as np
from paddle_embodied import load_policy
from paddle_embodied.serving.client import PolicyClient
from paddle_embodied.serving.spawning import own_server
from paddle_embodied.serving.streaming import ActionStream

folder, python = sys.argv[1:]
policy = load_policy(folder)
(robot,) = policy.metadata["robots"].values()
images = {camera: np.zeros((*size, 3), np.uint8) for camera, size in robot["cameras"].items()}
seen = {"images": images, "state": np.zeros(8), "prompt": "open"}
chunk = policy.infer(seen)["actions"]
with own_server(folder, python) as server, PolicyClient(server.url, api_key=server.api_key) as client:
    assert np.array_equal(client.infer(seen)["actions"], chunk)
policy.reset()
with ActionStream(policy, robot["fps"]) as stream:
    assert np.array_equal(stream.step(seen), chunk[0])
"""


@pytest.fixture(scope="module")
def folder(tiny_run, tmp_path_factory):
    return export(tiny_run, tmp_path_factory.mktemp("onnx") / "export", "onnx")


def seen(policy):
    images = {camera: pixels(camera, *size, 3) for camera, size in policy.family.robots["dummy"].cameras.items()}
    return {"images": images, "state": normal("state", 8), "prompt": "open the drawer"}


def test_a_robot_needs_no_paddle(folder, tmp_path):
    python = tmp_path / "python"
    command = WITHOUT_PADDLE + "from paddle_embodied.cli import main; sys.exit(main(sys.argv[3:]))"
    python.write_text(f"#!{sys.executable}\n{command}\n")
    python.chmod(0o755)
    status, output = finish(start([sys.executable, "-c", WITHOUT_PADDLE + ROBOT, folder, python]))
    assert status == 0, output
    evaluation = ["eval", folder, "--benchmark", "open-loop", "--episode-ids", 0, "--output-dir", tmp_path / "eval"]
    status, output = finish(start([python, "-m", "paddle_embodied", *evaluation]))
    assert status == 0 and (tmp_path / "eval/report.html").exists(), output


def test_it_opens_from_a_hub_with_given_noise_and_settings(folder, tiny_run, hub):
    hub.add("lab/policy", folder)
    settings = ["model.rtc.schedule=exp", "model.advantage_guidance=1.5"]
    exported, ours = (load_policy(source, settings=settings) for source in ("lab/policy", tiny_run))
    noise = normal("noise", ours.family.config.action_horizon, ours.family.width("action"))
    observation = seen(ours) | {"previous_actions": normal("rest", 4, 7), "delay": 1}
    assert_close(exported.infer(observation, noise)["actions"], ours.infer(observation, noise)["actions"])
    assert exported.metadata["weights"] != load_policy(folder).metadata["weights"]


def test_it_holds_none_of_the_users_paths(folder, tiny_run):
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        assert str(tiny_run.parents[1]).encode() not in file.read_bytes(), file


def test_a_provider_that_computes_wrongly_is_caught(folder, monkeypatch):
    session = providers.import_runtime().InferenceSession
    right = session.run
    for spoil in (lambda x: 1.05 * x, lambda x: np.nan * x):
        wrong = lambda *given, spoil=spoil: [spoil(x) if x.dtype.kind == "f" else x for x in right(*given)]  # noqa: E731
        monkeypatch.setattr(session, "run", wrong)
        with pytest.raises(UserError, match="On CPUExecutionProvider, the actions .* are off by"):
            load_policy(folder, steps=2)


@pytest.mark.parametrize("name", ["weights.bin", "velocity.onnx", "times.npz", "example.npz", "onnx.json"])
@pytest.mark.parametrize("damage", ["cut", "lost"])
def test_a_damaged_file_is_an_error(name, damage, folder, tmp_path):
    file = shutil.copytree(folder, tmp_path / "copy") / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]) if damage == "cut" else file.unlink()
    with pytest.raises(UserError, match="copy"):
        load_policy(file.parent)


def test_other_weights_or_statistics_are_noticed(folder, tmp_path):
    def widen(statistics):
        for _, spread in statistics["dummy"]["action"]["scales"].values():
            spread[0] *= 2

    with pytest.raises(UserError, match="are not those that were exported"):
        load_policy(edited_copy(folder, tmp_path / "statistics", "statistics.json", widen))
    weights = shutil.copytree(folder, tmp_path / "weights") / "weights.bin"
    np.fromfile(weights, np.float32)[::-1].tofile(weights)
    with pytest.raises(UserError, match="are off by"):
        load_policy(weights.parent)


def test_a_batch_that_the_graphs_were_not_made_for_is_refused(folder, tmp_path):
    older = edited_copy(folder, tmp_path / "copy", "onnx.json", lambda values: values["leaves"].pop("state"))
    with pytest.raises(UserError, match="batches that differ in state"):
        load_policy(older)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "not among the providers of this ONNX Runtime: cpu"),
        ({"device": "azure"}, "not among the providers"),
        ({"dtype": "int8"}, "Leave --dtype out"),
        ({"cuda_graphs": True}, "for a policy that Paddle runs"),
        ({"steps": 33}, "Export it again with model.inference_steps=33"),
        ({"settings": ["model.rtc.max_delay=2"]}, "model.rtc.max_delay is built into"),
        ({"settings": ["model.float32_times=false"]}, "model.float32_times is built into"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(options, message, folder):
    with pytest.raises(UserError, match=message):
        load_policy(folder, **options)


def test_more_steps_come_with_the_export(tiny_run, tmp_path):
    folder = export(tiny_run, tmp_path / "export", "onnx", settings=["model.inference_steps=33"])
    assert load_policy(folder).metadata["denoising_steps"] == 33
    assert len(json.loads((folder / "onnx.json").read_text())["times"]["33"]) == 34


def test_a_provider_that_does_not_start_is_no_silent_cpu(folder, monkeypatch):
    runtime = providers.import_runtime()
    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert providers.choose_provider("GPU:1") == ("CUDAExecutionProvider", {"use_tf32": 0, "device_id": "1"})
    with pytest.raises(UserError, match="CUDAExecutionProvider (did not start|cannot open)"):
        load_policy(folder)


def test_it_is_no_start_for_a_run_or_another_export(folder, tmp_path):
    with pytest.raises(UserError, match="is an ONNX export"):
        export(folder, tmp_path / "again")
    with pytest.raises(UserError, match="is an ONNX export"):
        train(
            load_config("pi05_tiny", pretrained_checkpoint=folder, dataset_format="dummy", output_dir=tmp_path / "run")
        )


def test_what_cannot_be_exported_is_refused_by_name(tiny_run, tmp_path):
    with pytest.raises(UserError, match="fastwam is a world-action model"):
        require_exportable(
            FastWam(load_config("fastwam_tiny").model, load_policy(tiny_run).family.robots.values()), "float32"
        )
    with pytest.raises(UserError, match="vlm drives no robot"):
        export(PUBLISHED / "vlm/smolvlm", tmp_path / "out", "onnx")
    with pytest.raises(UserError, match="is written in float32"):
        export(tiny_run, tmp_path / "out", dtype="float16")
    assert not list(tmp_path.iterdir())

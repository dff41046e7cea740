"""Run on the device: `one_rank.py FOLDER STARTS [NAME ...]` takes each family through its life, and reports on it."""

import contextlib
import functools
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import paddle
import pytest

from paddle_embodied import export, load_policy, ops
from paddle_embodied.api import precompute
from paddle_embodied.api.assembly import assemble
from paddle_embodied.models.cosmos3 import policy as cosmos3_policy
from paddle_embodied.nn.layers import Linear
from paddle_embodied.ops import devices, precision
from paddle_embodied.ops.arrays import to_array, to_tensor
from unittests.devices.harness import DEVICE, NAMES, STEPS, counted
from unittests.devices.runs import config_from, watched_run
from unittests.launching import report_cases
from unittests.named_values import normal, pixels
from unittests.ops.gpu_stand_ins import pretend_graphs


def trains_and_resumes(start, folder):
    whole = watched_run(config_from(start, folder / "run", save_interval=STEPS - 1))
    shutil.copytree(folder / "run", folder / "resumed")
    shutil.rmtree(folder / "resumed" / "checkpoints" / f"step_{STEPS}")
    resumed = watched_run(config_from(start, folder / "resumed", resume=True, recompute=True))
    return {"whole": whole, "resumed": resumed}


def gradients(start, folder, *dotlist, **flags):
    run = assemble(config_from(start, folder, *dotlist, **flags), folder)
    with contextlib.closing(run.training_steps()) as steps:
        run.trainer.accumulate_gradients(next(steps))
    trained = {name: item.grad for name, item in run.policy.named_parameters() if not item.stop_gradient}
    return {name: to_array(gradient).copy() for name, gradient in trained.items() if gradient is not None}


def gradient_errors(found, wanted):
    """Each tensor's error over its norm. A gradient that is zero but for rounding, as of a key's bias, is measured
    against a hundredth of the model's typical gradient instead."""
    assert found.keys() == wanted.keys()
    typical = np.median([np.sqrt(np.square(values).mean()) for values in wanted.values() if values.any()])
    return {
        name: float(
            np.linalg.norm(found[name] - values) / max(np.linalg.norm(values), typical * values.size**0.5 / 100)
        )
        for name, values in wanted.items()
    }


def bfloat16_errors(start, folder):
    return gradient_errors(gradients(start, folder, dtype="bfloat16", recompute=True), gradients(start, folder))


def long_clip_errors(start, folder):
    """Cosmos3 gathers a clip's one time embedding for each of its tokens, of which a real clip has thousands."""

    def gather_as_for_a_long_clip(table, rows):
        table = table.astype(precision.half_type() or "float32")
        return paddle.gather(table, rows.tile([256])).astype("float32").reshape([256, -1, table.shape[1]]).mean(0)

    wanted = gradients(start, folder)
    with patch.object(cosmos3_policy, "paddle", wraps=paddle, gather=gather_as_for_a_long_clip):
        mended = gradient_errors(gradients(start, folder, dtype="bfloat16"), wanted)
        with patch.object(precision, "SUMMING_OPERATIONS", ()):
            return {"mended": mended, "planted": gradient_errors(gradients(start, folder, dtype="bfloat16"), wanted)}


def observation_for(policy):
    ((name, robot),) = policy.metadata["robots"].items()
    images = {camera: pixels(camera, *size, 3) for camera, size in robot["cameras"].items()}
    state = np.full(robot["state_dim"], 0.1)
    return {"images": images, "state": state, "prompt": "lift it", "embodiment": name, "step": 0}


def serves(folder):
    """The export's actions and the bytes of its weights, on the CPU and on the device."""
    export(folder / "run", folder / "export")
    if folder.name.startswith("vlm"):  # which drives no robot
        return {}
    choices = {"cpu": ("cpu", None), "float32": (DEVICE, "float32"), "default": (DEVICE, None)}
    choices["cpu in bfloat16"] = ("cpu", "bfloat16")
    policies = {key: load_policy(folder / "export", device=one, dtype=dtype) for key, (one, dtype) in choices.items()}
    report = {}
    for key, policy in policies.items():
        before = counted("downloaded_bytes")
        observation = observation_for(policy)
        for_metadata = counted("downloaded_bytes") - before
        layers = {"policy": policy.policy, **policy.policy.encoders}
        report[key] = {
            "actions": policy.infer(observation)["actions"].tolist(),
            "bytes": {part: sum(p.size * p.element_size() for p in item.parameters()) for part, item in layers.items()},
            "on_cpu": [part for part, item in layers.items() for p in item.parameters() if p.place.is_cpu_place()],
            "tensors": sum(len(item.parameters()) for item in layers.values()),
            "downloaded_for_metadata": for_metadata,
        }
    return report


def with_every_option(start, folder):
    """A world model on cached features, which is how it avoids the encoders' downloads."""
    flags = {"dtype": "bfloat16", "gradient_accumulation_steps": 2, "ema_decay": 0.9, "use_lora": True}
    flags |= {"validation_episodes": 1, "eval_samples": 6, "save_interval": 2, "async_save": True, "num_samples": 40}
    flags |= {"keep_best": 1}
    flags |= {"preview_interval": STEPS, "deterministic_mode": True, "pretrained_checkpoint": None}
    config = config_from(start, folder / "run", f"data.feature_cache={folder / 'features'}", **flags)
    precompute(config)
    return watched_run(config)


def product_types(start, folder):
    """The types that the linear layers give under each of the policy's parts, the norms' own layers aside."""
    run, types = assemble(config_from(start, folder, dtype="bfloat16", recompute=True), folder), {}

    def note(part, layer, inputs, output):
        types.setdefault(part, set()).add(str(output.dtype))

    for name, layer in run.policy.named_sublayers():
        if isinstance(layer, Linear) and "layernorm" not in name:
            layer.register_forward_post_hook(functools.partial(note, name.partition(".")[0]))
    with contextlib.closing(run.training_steps()) as steps:
        run.trainer.accumulate_gradients(next(steps))
    return {part: sorted(found) for part, found in types.items()}


MOST_KERNELS = {
    "pi05_tiny": 435,
    "groot_n1_7_tiny": 715,
    "lingbot_va_tiny": 525,
}  # in a step, with a twentieth to spare


def kernels_in_a_step(start, folder):
    run = assemble(config_from(start, folder, dtype="bfloat16"), folder)
    with contextlib.closing(run.training_steps()) as steps:
        run.trainer.train_step(next(steps))  # which also sends tables to the device
        batches, before = next(steps), counted("kernels")
        run.trainer.train_step(batches)
    return counted("kernels") - before


def narrow_weights(start, folder):
    """The types of a block's parameters, and whether a write into one of them outlasts an update at a rate of 0."""
    run = assemble(config_from(start, folder, dtype="auto", lr_base=0.0, min_lr=0.0), folder)
    first, second = run.policy.language[0].mlp.up_proj.weight, run.policy.language[0].mlp.gate_proj.weight
    with contextlib.closing(run.training_steps()) as steps, run.trainer.computing():
        run.trainer.train_step(next(steps))
        first.set_value(paddle.ones_like(first))
        run.trainer.train_step(next(steps))
        with paddle.no_grad():
            second.zero_()
        run.trainer.train_step(next(steps))
    types = {str(parameter.dtype) for parameter in run.policy.language[0].parameters()}
    return {"types": sorted(types), "means": [float(to_array(item).astype("f").mean()) for item in (first, second)]}


def shared_graphs(start):
    """How many graphs have been recorded after loading and after prompts of many lengths, and the largest error."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        replays = pretend_graphs(monkeypatch)
        monkeypatch.setattr(type(devices.find(DEVICE)), "has_graphs", True)
        ordinary, replayed = (load_policy(start, device=DEVICE, cuda_graphs=choice) for choice in (False, True))
        counts, errors, before = [len(set(replays))], [], len(replays)
        for words in (1, 2, 9, 70):
            seen = observation_for(ordinary) | {"prompt": "go " * words}
            wanted, found = (policy.infer(seen)["actions"] for policy in (ordinary, replayed))
            errors.append(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))
    return {"graphs": [*counts, len(set(replays))], "replays": len(replays) - before, "error": float(max(errors))}


def _groups():
    return paddle.to_tensor(np.array([2, 0, 2, 2, 0, 2], np.int32))


# The forms that only an accelerator takes. Each gets tokens [6, 8] twice, and tables [3, 8] twice.
OPERATIONS = {
    "RMS norm by token": lambda x, _, a, b: ops.rms_norm(x, a, b, _groups(), plus_one=True),
    "layer norm by token": lambda x, _, a, b: ops.layer_norm(x, a, b, _groups()),
    "layer norm by one row": lambda x, _, a, b: ops.layer_norm(x, a[:1], b[:1]),
    "gate by token": lambda x, y, a, _: ops.gated_residual(x, y, a, _groups()),
    "gate by run": lambda x, y, a, _: ops.gated_residual(x, y, a, to_tensor(np.array([2, 2, 0, 0, 2, 2], np.int32))),
    "norm by sample": lambda x, _, a, b: ops.rms_norm(x, a, b, to_tensor(np.arange(6, dtype=np.int32) // 2)),
    "one gate": lambda x, y, a, _: ops.gated_residual(x, y, a[0]),
}


def operation_errors():
    def results(operation, device):
        with devices.find(device).in_use():
            values = [*normal("tokens", 2, 6, 8), *normal("tables", 2, 3, 8)]
            inputs = [paddle.to_tensor(item, stop_gradient=False) for item in values]
            output = operation(*inputs)
            found = [output, *paddle.grad(output.sin().sum(), inputs, allow_unused=True)]
            return np.concatenate([to_array(item).ravel() for item in found if item is not None])

    return {
        name: float(np.abs(results(item, DEVICE) - results(item, "cpu")).max()) for name, item in OPERATIONS.items()
    }


if __name__ == "__main__":
    folder, starts = map(Path, sys.argv[1:3])
    cases = {}
    for name in sys.argv[3:] or NAMES:
        cases[f"{name} trains"] = functools.partial(trains_and_resumes, starts / name, folder / name)
        cases[f"{name} gradients"] = functools.partial(bfloat16_errors, starts / name, folder / "unused")
        cases[f"{name} serves"] = functools.partial(serves, folder / name)
    cases["long clip"] = functools.partial(long_clip_errors, starts / "cosmos3_tiny", folder / "unused")
    cases["every option"] = functools.partial(with_every_option, starts / "fastwam_tiny", folder / "options")
    for name in MOST_KERNELS:
        cases[f"{name} kernels"] = functools.partial(kernels_in_a_step, starts / name, folder / "unused")
    cases["types"] = functools.partial(product_types, starts / "pi05_tiny", folder / "unused")
    cases["narrow"] = functools.partial(narrow_weights, starts / "pi05_tiny", folder / "unused")
    cases["graphs"] = functools.partial(shared_graphs, starts / "pi05_tiny")
    report_cases(cases | {"operations": operation_errors})

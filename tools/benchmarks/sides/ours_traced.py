"""Our side of `accelerator.py`: the product's own trainer or runner, on a simulated device that skips its kernels."""

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cost_model
import numpy as np
import paddle
from paddle_kernels import kernels_of

from paddle_embodied import load_config
from paddle_embodied.api import policies
from paddle_embodied.api.assembly import assemble
from paddle_embodied.api.datasets import open_run_data
from paddle_embodied.api.encoders import Encoders
from paddle_embodied.api.placing import Placement
from paddle_embodied.api.planning import dry_run
from paddle_embodied.core.config import RunConfig
from paddle_embodied.core.encoders import Encode, Pending
from paddle_embodied.core.layouts import Origin
from paddle_embodied.core.sample import Draw
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.sharding.labels import replicate_batch
from paddle_embodied.ops import checklist
from paddle_embodied.serving.paddle_runner import PaddleRunner
from paddle_embodied.transforms.pipeline import Pipeline
from unittests import simulated_device

FLAGS = {"dataset_format": "dummy", "device": "sim", "num_samples": 18_000, "loss_spike_threshold": 1e38}
WARM_UPS, TIMED = 3, 3  # a sharded pass has its schedule after two steps


def measure(prepare: Callable[[], Callable[[], object]], gpu: str) -> dict[str, Any]:
    """`prepare` does a loading worker's part, and returns the rest."""
    seconds, device = [], paddle.get_device()
    for _ in range(WARM_UPS + TIMED):
        work, started = prepare(), time.process_time()
        work()
        seconds.append(time.process_time() - started)
    work = prepare()
    paddle.device.reset_max_memory_allocated(device)
    with simulated_device.noting() as notes:
        work()
    kernels = (kernel for note in notes for kernel in kernels_of(cost_model.GPUS[gpu], note))
    peak = paddle.device.max_memory_allocated(device) / 1e9
    return {"host_s": min(seconds[WARM_UPS:]), "peak_gb": peak} | cost_model.summary(kernels)


def shapes(config: RunConfig, family: Any, samples: list) -> dict[str, Any]:
    """What the baseline needs to build the same model and batch."""
    (robot,) = family.robots.values()
    texts = [sample.extras.get("tokens", sample.extras.get("text", range(64))) for sample in samples]
    return {
        "family": config.model.model_type,
        "model": config.to_dict()["model"],
        "text_lengths": [len(text.inputs if isinstance(text, Pending) else text) for text in texts],
        "cameras": len(robot.cameras),
        "state_dim": robot.state_dim,
        "action_dim": robot.action_dim,
    }


def training_step(config: RunConfig, job: dict, folder: Path) -> dict[str, Any]:
    run, ranks = assemble(config, folder), world()
    trainer, maker = run.trainer, run.batches.maker(run.data.train, False)
    count = trainer.batch_size // ranks.size
    starts = [index for index in range(len(run.data.train)) if run.data.train.place(index).step == 0]
    places = np.resize(starts, count).tolist()
    drawn = maker.transform([(index, Draw(0, 0, place, count)) for place, index in enumerate(places)])
    is_live = run.batches.encoders and not run.batches.cache
    loaded = None if is_live else maker.collate(drawn)
    run.policy.train()

    def step() -> None:
        batches = [replicate_batch(maker.collate(drawn) if is_live else loaded, run.mesh)]
        with trainer.computing(batches):
            trainer.train_step(batches)

    def prepare() -> Callable[[], None]:
        run.batches.encoders.forget()  # every clip and every prompt is new
        return step

    with trainer.computing():
        result = measure(prepare, job["gpu"])
    assert not trainer.skipped
    result["job"] = shapes(run.config, run.data.family, [sample for sample, _ in drawn])
    result["job"]["trained"] = sum(member.end - member.start for member in trainer.optimizer.engine.members)
    if ranks.rank == 0 and job["dry_run"]:
        row = dry_run(config, ranks.size)[2 + config.training.sharding_stage * (ranks.size > 1)]
        result["dry_run_gb"] = float(row.split()[1])
    return result | {"batch": count}


def action_chunk(config: RunConfig, job: dict, folder: Path) -> dict[str, Any]:
    """In the middle of an episode, so the prompt has been seen before."""
    data, placement = open_run_data(config, None, Origin(), is_first=True), Placement.choose("sim")
    family, rng = data.family, np.random.default_rng(0)
    policy, encoders = policies.build_lazily(family), Encoders(family, None, placement)
    sizes = {name: parameter.shape for name, parameter in policy.named_parameters()}
    placement.fill(policy, lambda name: np.broadcast_to(np.float32(0), sizes[name]), policy.plan.float32)
    policy.encoders = encoders
    pipeline = Pipeline(family, data.statistics, [Encode(encoders.features)] if encoders else [])
    runner = PaddleRunner(policy, family, pipeline, computing=placement.serving(lambda: None))
    (robot,) = family.robots.values()

    def observe() -> dict[str, Any]:
        images = {camera: rng.integers(0, 255, (*size, 3), np.uint8) for camera, size in robot.active_cameras.items()}
        return {"images": images, "state": np.linspace(0.1, 0.9, robot.state_dim) ** 2, "prompt": "put the bowl down"}

    def prepare() -> Callable[[], object]:
        runner.reset()
        return functools.partial(runner.infer, observe())

    result = measure(prepare, job["gpu"])
    return result | {"batch": 1, "job": shapes(data.config, family, [runner.prepare(observe()).sample])}


def main(job: dict, folder: Path) -> None:
    rank = world().rank
    assert not checklist.check_fused_operations()  # while the kernels still run
    simulated_device.skip_kernels()
    config = load_config(job["name"], "model.tokenizer=builtin", *job["settings"], **FLAGS)
    with contextlib.redirect_stdout(sys.stderr):
        result = {"train": training_step, "serve": action_chunk}[job["mode"]](config, job, folder)
    if rank == 0:
        (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))

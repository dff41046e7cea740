"""Our side of `families.py`. It starts from decoded, resized frames and tokenized text, as the baseline does."""

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from answering import RATE_SIDE, answer

from paddle_embodied import load_config
from paddle_embodied.cli.console import import_paddle
from paddle_embodied.core.encoders import Pending
from paddle_embodied.core.sample import Draw

import_paddle()
import paddle  # noqa: E402

from paddle_embodied import ops  # noqa: E402
from paddle_embodied.api.assembly import assemble  # noqa: E402
from paddle_embodied.api.encoders import Encoders  # noqa: E402
from paddle_embodied.api.onnx_exports import write_onnx  # noqa: E402
from paddle_embodied.api.placing import Placement  # noqa: E402
from paddle_embodied.api.policies import build_lazily  # noqa: E402
from paddle_embodied.ops.arrays import to_array, to_tensors  # noqa: E402
from paddle_embodied.ops.cpu import native  # noqa: E402
from paddle_embodied.ops.cpu.blocks import separate_operations  # noqa: E402
from paddle_embodied.ops.cpu.machine import tune_allocator  # noqa: E402
from paddle_embodied.serving.onnx.policy import Graphs, OnnxPolicy  # noqa: E402
from paddle_embodied.serving.paddle_runner import PaddleRunner  # noqa: E402
from paddle_embodied.transforms.pipeline import Pipeline  # noqa: E402

# LeRobot's batches have one clip length, so uneven clips would flatter us.
EVEN_CLIPS = {"lingbot_va": ["model.clip_frames=[8,8]"], "cosmos3": ["model.min_horizon=null"]}


def visible_pairs(segments: np.ndarray, runs: np.ndarray) -> int:
    pairs = 0
    for start, end, first, last in segments.tolist():
        for key_start, key_end, reach in runs[first:last].tolist():
            pairs += int(np.clip(np.arange(start, end) + reach + 1 - key_start, 0, key_end - key_start).sum())
    return pairs


def useful_flops(kernel: str, arguments: tuple) -> int:
    """Of products on real tokens. Norms, activations, the optimizer and whatever is computed twice count nothing."""
    if kernel.startswith("linear_"):
        results = 1 if kernel == "linear_forward" else sum(item is not None for item in arguments[4:6])
        return 2 * results * math.prod(arguments[-3:])
    if kernel.startswith("channel_attention_"):
        return (4 if kernel.endswith("forward") else 8) * math.prod(arguments[-4:]) * arguments[-1]
    if kernel.startswith("attention_"):
        tables = [item for item in arguments if isinstance(item, np.ndarray)]
        products = 2 if kernel == "attention_forward" else 4
        return 2 * products * visible_pairs(*tables[:2]) * math.prod(arguments[0].shape[1:])
    if kernel.startswith("dropped_attention_"):
        return (4 if kernel.endswith("forward") else 8) * math.prod(arguments[-5:])
    if kernel.startswith("grid_convolution_"):  # as if computed directly
        results = 1 if kernel.endswith("forward") else sum(item is not None for item in arguments[4:6])
        return 2 * results * math.prod(arguments[-1][[0, 1, 2, 5, 6, 7, 8]].tolist())
    if kernel.startswith("convolution_"):  # as if computed directly, less the zeros before the first frame
        _, weight, _, result, geometry = arguments[:5]
        (frames, *rest), zeros = result.shape[1:], int(geometry[-3])
        taps = frames * weight.shape[2] - sum(range(zeros, max(0, zeros - frames), -1))
        return 2 * result.shape[0] * taps * math.prod(rest) * weight.shape[1] * math.prod(weight.shape[3:])
    return 0


def count_flops(action: Callable[[], None]) -> int:
    flops, call = [], native.call

    def counted(kernel: str, *arguments: Any, **options: Any) -> None:
        flops.append(useful_flops(kernel, arguments))
        call(kernel, *arguments, **options)

    with patch.object(native, "call", counted), separate_operations():
        action()
    return sum(flops)


class Ours:
    def __init__(self, job: dict) -> None:
        self.family, self.patches = job["family"], contextlib.ExitStack()
        tune_allocator()
        settings = [*EVEN_CLIPS.get(self.family, ()), "data.augment=false", *job.get("settings", ())]
        flags = {"dataset_format": "dummy", "num_samples": 400, "dtype": job.get("dtype", "float32")}
        config = load_config(f"{self.family}_bench", *settings, **flags)
        if job.get("plain"):
            from plain import as_plain_paddle

            self.patches.enter_context(as_plain_paddle(config.model))
        self.run = assemble(config, Path(tempfile.gettempdir()))
        source, count = self.run.data.train, self.run.trainer.batch_size
        starts = [index for index in range(len(source)) if source.place(index).step == 0][:count]
        starts = starts if self.run.data.family.reads_text else list(range(count))  # more than there are episodes
        self.maker = self.run.batches.maker(source, False)
        self.drawn = self.maker.transform([(index, Draw(0, 0, place, count)) for place, index in enumerate(starts)])
        self.robot = next(iter(self.run.data.family.robots.values()))
        self.served: dict[str, tuple] = {}
        self.exported: OnnxPolicy | None = None
        seen, window = source.load(starts[0], Draw(0, 0)), self.run.data.family.served_window(self.robot)
        state = seen.state[: len(window.states)]
        images = {camera: frames[: len(window.frames)] for camera, frames in seen.images.items()}
        raw = type(seen)(images, state, None, seen.instruction, seen.embodiment, extras={"first_state": state})
        self.observed = [(self.run.batches.pipeline.apply(raw, None)[0], Draw(0, 0))]
        self.run.policy.train()

    def cached_step(self) -> None:
        self.run.trainer.train_step([to_tensors(self.maker.collate(self.drawn))])
        assert not self.run.trainer.skipped

    def step(self) -> None:
        self.run.batches.encoders.forget()
        self.cached_step()

    def _serve(self, dtype: str) -> tuple:
        """The trained weights, as `serve --dtype` would hold them."""
        family, placement = self.run.data.family, Placement.choose("cpu", dtype)
        policy, trained = build_lazily(family), dict(self.run.policy.named_parameters())
        placement.fill(policy, lambda name: to_array(trained[name]), policy.plan.float32)
        policy.encoders = Encoders(family, None, placement)
        policy.encoders.load()
        maker = dataclasses.replace(self.run.batches, encoders=policy.encoders).maker(self.run.data.train, False)
        return policy, maker, placement.serving(lambda: None)

    def inference(self, dtype: str = "float32") -> None:
        """An episode's first call."""
        if dtype not in self.served:
            self.served[dtype] = self._serve(dtype)
        policy, maker, computing = self.served[dtype]
        policy.encoders.forget()
        batch = maker.collate(self.observed)
        with paddle.no_grad(), computing():
            policy.predict(to_tensors(batch), None)

    def onnx(self) -> None:
        """The same, by an export in ONNX Runtime."""
        if self.exported is None:
            family, (policy, _, computing) = self.run.data.family, self._serve("float32")
            folder, weights = Path(self.patches.enter_context(tempfile.TemporaryDirectory())), policy.state_dict()
            runner = PaddleRunner(policy, family, Pipeline(family, self.run.data.statistics), computing=computing)
            write_onnx(
                folder, family, lambda: runner, build_lazily(family), lambda name: weights[name].numpy(), "float32"
            )
            self.exported = OnnxPolicy(Graphs(folder, "cpu"), family, b"")
        self.exported.predict(self.maker.collate(self.observed))

    def flops(self, action: str) -> int:
        return count_flops(getattr(self, action))

    def text_lengths(self) -> list[int]:
        if not self.run.data.family.reads_text:
            return [0] * len(self.drawn)
        if self.family == "cosmos3":  # whose captions are made when a batch is
            return [len(self.maker.collate([one]).observations.captions.tokens) for one in self.drawn]
        texts = [sample.extras.get("tokens", sample.extras.get("text")) for sample, _ in self.drawn]
        return [len(text.inputs if isinstance(text, Pending) else text) for text in texts]

    def describe(self) -> dict[str, Any]:
        """What the baseline needs to build the same model and batch."""
        self.step()
        return {
            "family": self.family,
            "model": self.run.config.to_dict()["model"],
            "text_lengths": self.text_lengths(),
            "cameras": len(self.robot.cameras),
            "image_size": next(iter(self.robot.cameras.values()), None),
            "state_dim": self.robot.state_dim,
            "action_dim": self.robot.action_dim,
            "trained": sum(member.end - member.start for member in self.run.trainer.optimizer.engine.members),
            "has_encoders": bool(self.run.batches.encoders),
            "has_bfloat16": self.run.trainer.device.has_bfloat16(),
        }

    def product(self) -> Callable[[], object]:
        matrix = paddle.rand([RATE_SIDE, RATE_SIDE])
        autocast = functools.partial(self.run.trainer.device.autocast, self.run.config.training.dtype)

        def multiply() -> None:
            with autocast():
                ops.linear(matrix, matrix)

        return multiply


if __name__ == "__main__":
    answer(Ours)

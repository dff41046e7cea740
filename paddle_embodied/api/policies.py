"""Builds a policy, gives it an origin's weights, and makes it ready to act."""

import dataclasses
import importlib.util
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paddle_embodied.api.configs import as_built, name_of
from paddle_embodied.api.encoders import Encoders
from paddle_embodied.api.memory import explaining_memory, serving_advice
from paddle_embodied.api.onnx_exports import onnx_runner
from paddle_embodied.api.origin import (
    PathLike,
    config_of,
    open_origin,
    refusal_of_type,
    require_complete,
    suggest_subfolders,
    tokenizer_source,
)
from paddle_embodied.checkpoint.matching import Matched
from paddle_embodied.checkpoint.weights import Weights
from paddle_embodied.core.config_files import parse_dotlist
from paddle_embodied.core.encoders import Encode
from paddle_embodied.core.errors import UserError, brief, require, unknown
from paddle_embodied.core.layouts import Origin, Request, RobotSettings
from paddle_embodied.core.model import Model, Offers
from paddle_embodied.core.paths import is_under
from paddle_embodied.core.sample import UNNAMED, seeded
from paddle_embodied.core.settings import build
from paddle_embodied.robots.conventions import shown_by_data
from paddle_embodied.robots.embodiment import Embodiment, RobotKeys
from paddle_embodied.serving.runner import PolicyRunner
from paddle_embodied.transforms.pipeline import Pipeline

logger = logging.getLogger(__name__)


def open_stored(
    source: PathLike, settings: Sequence[str] = (), averaged: bool = True, steps: int | None = None
) -> tuple[Origin, Model]:
    """A trained policy, without reading its weights. `settings` are such as `robot.cameras=[top,wrist]`."""
    given = parse_dotlist([settings] if isinstance(settings, str) else settings, ("model", "robot"))
    request = Request(model=given.get("model", {}), robot=build(RobotSettings, given.get("robot", {}), "robot"))
    origin = open_origin(source, "run, checkpoint or policy", request, averaged)
    if origin.foreign_type:
        raise UserError(refusal_of_type(origin))
    if origin.family is None:
        raise UserError(
            f"{origin.name} holds no checkpoint or export of paddle_embodied, and no policy in a layout that is known "
            f"here.{suggest_subfolders(source)} Bare weights go to `train --pretrained-checkpoint`."
        )
    require_complete(origin, origin.missing)
    if steps is not None:
        request = dataclasses.replace(request, model=_with_steps(request.model, origin.family, steps))
    config = config_of(origin, request.model)
    keys = RobotKeys(type(config.model), as_built(request.model, dataclasses.asdict(config.model)))
    embodiments = []
    for own in _with_robot_settings(origin, request.robot):
        chosen = keys.of(own.name)
        embodiments.append(own.with_settings({"slot": chosen.get("first_slot")} | chosen))
    return origin.replace(request=request), origin.family(config.model, embodiments, tokenizer_source(config, origin))


def _with_steps(given: Mapping[str, Any], family: type[Model], steps: int) -> dict[str, Any]:
    key = family.steps_setting
    has_steps = any(field.name == key for field in dataclasses.fields(family.config_class))
    require(has_steps, f"{name_of(family)} has no number of denoising steps to set. Leave --steps out.")
    require(steps >= 1, f"--steps must be 1 or more, not {steps}.")
    require(key not in given, f"--steps sets model.{key}. Give only one of them.")
    return {**given, key: steps}


def _with_robot_settings(origin: Origin, given: RobotSettings) -> Iterator[Embodiment]:
    """A layout has used the settings that it needs. The others must agree with what the files say."""
    names = [robot.embodiment for robot in origin.robots]
    is_naming = given.embodiment and names == [UNNAMED] and "name" in origin.robots[0].unknown
    if given.embodiment and given.embodiment not in names and not is_naming:
        raise unknown("robot.embodiment", given.embodiment, names)
    for own in origin.embodiments:
        robot = own.robot
        if is_naming:
            robot = dataclasses.replace(robot, embodiment=str(given.embodiment), unknown=robot.unknown[1:])
        if given.embodiment in (None, robot.embodiment):
            stated = {"cameras": tuple(robot.cameras), "state_dim": robot.state_dim, "action_dim": robot.action_dim}
            for key, value in stated.items():
                require(getattr(given, key) in (None, value), f"{origin.name} says robot.{key}={value}. Leave it out.")
            own = own.replace(robot=dataclasses.replace(robot, fps=given.fps or robot.fps))
            own = own.with_conventions(shown_by_data("none", own.statistics), above=given.conventions)
        yield own


def build_lazily(model: Model) -> Any:
    """The policy with no memory behind its parameters."""
    import paddle

    with paddle.LazyGuard():
        return model.build_policy()


def match_weights(
    weights: Weights, policy: Any, model: Model, native: bool, whole: bool, is_backbone: bool = False
) -> Matched:
    mapping = model.backbone_map(policy) if is_backbone else model.weight_map(policy)
    shapes = {name: parameter.shape for name, parameter in policy.named_parameters()}
    return Matched(weights, shapes, mapping, native, whole)


def match_whole(origin: Origin, policy: Any, model: Model) -> Matched:
    """For serving, exporting and resuming, where every tensor must be in the files."""
    assert origin.open_weights is not None
    return match_weights(origin.open_weights(), policy, model, origin.has_our_names, whole=True)


def match_for_training(origin: Origin, policy: Any, model: Model) -> Matched | None:
    """In a new run, adapters and optional layers may start from random values."""
    if origin.open_weights is None:
        return None
    if origin.resumed:
        return match_whole(origin, policy, model)
    weights, native = origin.open_weights(), origin.has_our_names
    try:
        matched = match_weights(weights, policy, model, native, whole=False, is_backbone=origin.is_backbone)
    except UserError as error:
        if not origin.foreign_type:
            raise
        faults = str(error).partition("\n")[2]
        raise UserError(f"{refusal_of_type(origin)} Nor do its tensors fit:\n{faults}") from None
    if not origin.sections:
        restarted = [name for name in matched.found if any(is_under(name, path) for path in model.restarted_layers)]
        for name in restarted:
            del matched.found[name]
        if restarted:
            logger.info(f"As configured, these start from random values: {brief(model.restarted_layers)}.")
    return matched


def first_weights(matched: Matched | None, seed: int) -> Callable[[str, Any], np.ndarray | None]:
    """Stored values where there are any. The rest start from the seed and their own name, alike on every rank."""
    import paddle

    def source(name: str, _: Any) -> np.ndarray | None:
        paddle.seed(int(seeded(seed, name).integers(2**31)))
        return matched.read(name) if matched else None

    return source


def load_network(origin: Origin, model: Model, encoders: Encoders | None = None) -> Any:
    """The policy with its weights and frozen encoders, in evaluation mode. It goes where the encoders are placed."""
    encoders = Encoders(model, origin.folder) if encoders is None else encoders
    policy = build_lazily(model)
    matched = match_whole(origin, policy, model)
    encoders.placement.fill(policy, matched.read, policy.plan.float32)
    policy.encoders = encoders
    policy.encoders.load()
    return policy


def make_runner(
    origin: Origin,
    model: Model,
    seed: int = 0,
    device: str = "auto",
    dtype: str | None = None,
    cuda_graphs: bool = False,
) -> PolicyRunner:
    if origin.is_onnx:
        return onnx_runner(origin, model, seed, device, dtype, cuda_graphs)
    require(
        importlib.util.find_spec("paddle"),
        f"{origin.name} needs Paddle, which this install lacks. Where the policy was trained, run `paddle-embodied "
        "export --layout onnx`, and bring that folder here.",
    )
    from paddle_embodied.api.placing import Placement
    from paddle_embodied.nn.replaying import ReplayedSampling
    from paddle_embodied.serving.paddle_runner import PaddleRunner

    require(
        model.robots,
        f"{origin.name} is a {model.config.model_type} model, which drives no robot. Try it with "
        "`paddle-embodied generate`.",
    )
    placement = Placement.choose(device, dtype)
    if cuda_graphs:
        name = placement.device.name
        require(placement.device.has_graphs, f"--cuda-graphs needs a GPU, and this policy is on {name}. Leave it out.")
        require(
            Offers.of(build_lazily(model)).samples_on_device,
            f"{model.config.model_type} samples partly on the host, which no graph records. Leave --cuda-graphs out.",
        )
    encoders = Encoders(model, origin.folder, placement)
    last_steps = [Encode(encoders.features)] if encoders else []
    # Made before the weights are read, so that a fault in the tokenizer or the statistics shows at once.
    pipeline = Pipeline(model, model.statistics, last_steps)
    with explaining_memory(placement.device.name, lambda: serving_advice(placement.dtype)):
        policy = load_network(origin, model, encoders)
    placement.check_fused_operations()
    request, replayed = origin.request, ReplayedSampling(policy)
    if cuda_graphs:
        policy.predict = replayed
    computing = placement.serving(on_change=replayed.forget)
    embodiment = request.robot.embodiment
    runner = PaddleRunner(policy, model, pipeline, seed, embodiment, computing, request.model, origin.name)
    for other_seed in range(2 * cuda_graphs):  # a graph is recorded from two requests that differ
        twin = runner.session()
        twin.reset(other_seed)
        twin.warm_up()
    return runner


def load_policy(
    source: PathLike,
    seed: int = 0,
    settings: Sequence[str] = (),
    device: str = "auto",
    dtype: str | None = None,
    steps: int | None = None,
    cuda_graphs: bool = False,
) -> PolicyRunner:
    """A policy that takes raw observations and returns actions in robot units.

    `source` is one of our runs, checkpoints or exports, or another project's policy folder, by path or hub name.
    `settings` say what such a folder does not, as in `["robot.cameras=[top,wrist]", "model.action_horizon=10"]`.
    `dtype` is the type of the weights. Unset, it is bfloat16 on an accelerator, and float32 on a CPU, which
    also takes int8. `steps` is the number of denoising steps. Fewer are faster. With `cuda_graphs`, a GPU replays
    each chunk's kernels from a recording. For an ONNX export, `device` names one of ONNX Runtime's providers.
    """
    return make_runner(*open_stored(source, settings, steps=steps), seed, device, dtype, cuda_graphs)

"""openpi's folders: JAX's or PyTorch's weights, and statistics under assets/. Only the PyTorch form is written.

openpi keeps the horizon, the prompt's form and the robot in a named config in its code, so the user is asked for them.
"""

import abc
import dataclasses
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from paddle_embodied.core.config_files import merge
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.files import read_json, write_json
from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Export, Origin, Published, Request, RobotSettings, WritableLayout
from paddle_embodied.core.sample import UNNAMED, Robot
from paddle_embodied.core.settings import build
from paddle_embodied.core.text import FileTokenizer, Tokenizer
from paddle_embodied.layouts.keys import Fields, section
from paddle_embodied.models.pi05.aloha import ALOHA_WIDTH
from paddle_embodied.models.pi05.config import TOKENIZER, Pi05Config, PiConfig
from paddle_embodied.models.pi05.layouts.common import (
    SCALES,
    WEIGHTS,
    check_expressible,
    prompt_faults,
    read_sizes,
    refuse_jax_scales,
    warn_of_other_resizing,
    warn_of_other_sizes,
    with_own_file,
    write_own_file,
)
from paddle_embodied.models.pi05.layouts.jax_weights import JaxWeights
from paddle_embodied.models.pi05.layouts.named_configs import NAMED_CONFIGS, NamedConfig, named_config
from paddle_embodied.models.pi05.layouts.openpi_folders import OpenpiCheckpoint
from paddle_embodied.robots.scaling import Normalizer, Scale, Scaling
from paddle_embodied.robots.statistics import Summaries, Summary

logger = logging.getLogger(__name__)

_CONFIG = "config.json"  # openpi's converter writes it, and its loader does not read it
_STATISTICS = "norm_stats.json"
_CAMERA_SLOTS, _IMAGE_SIZE = 3, 224
_KEYS = {"state": "state", "action": "actions"}  # our name -> openpi's
_NAMES = ("mean", "std", "q01", "q99")
OPENPI = Normalizer(std_epsilon=1e-6, range_epsilon=1e-6)
# A state at rest on its centre scales to 0, which is the edge of a bin. Rounding must not put it in the bin below.
_NUDGE = 1e-9
# We give the model 0 for a state dimension that never moved in training. This spread takes any value within 4,096 of
# its own into the same bin. A wider one would lose digits, since openpi scales the state back for relative actions.
_FLAT_SPREAD, _HALF_BIN = 2.0**20, 1 / 256
_FLAT_DEVIATION = 2.0**40  # the same for π0, which has no bins, and loses no digits around a mean
_ALWAYS = {"prompt_format": "openpi", "resize_method": "bilinear_8bit", "float32_times": True}
_IN_CODE = {
    "action_horizon": "`action_horizon` in the openpi config that it was trained with",
    "relative_action_dims": "the dimensions that its `DeltaActions` masks, or [] if it has none",
    "adapt_to_pi": "its `adapt_to_pi`, true or false",
}


class OpenpiLayout(WritableLayout):
    name = "openpi"
    config_class: ClassVar[type[PiConfig]]
    scaling: ClassVar[Scaling]  # its code ties this to the network
    in_code: ClassVar[Mapping[str, str]] = _IN_CODE  # the settings that its configs give, and what it calls them
    own_keys: ClassVar[tuple[str, ...]] = ()  # further settings for the file of our own

    @abc.abstractmethod
    def faults(self, family: Any, robot: Robot) -> Mapping[str, bool]:
        """Each thing that openpi cannot do with this network, and whether the policy has it."""

    @abc.abstractmethod
    def config_arguments(self, config: Any) -> str:
        """Those of its `Pi0Config` that depend on the network."""

    def recognises(self, folder: Folder) -> bool:
        checkpoint = OpenpiCheckpoint.find(folder)
        return checkpoint is not None and checkpoint.title == self.config_class.title

    def _open_jax(self, checkpoint: OpenpiCheckpoint, request: Request) -> JaxWeights | None:
        given = {key: value for key, value in request.model.items() if key == SCALES}
        scales = build(self.config_class, given, "model").jax_lora_scales
        weights = JaxWeights(checkpoint.arrays, scales) if checkpoint.arrays else None
        if weights and weights.adapted:
            weights.announce_adapters()
        else:
            refuse_jax_scales(request, checkpoint.folder)
        return weights

    def _stated(self, folder: Folder, request: Request, named: NamedConfig | None) -> dict[str, Any]:
        """The settings that its config or the user gives. The log names what is taken from anywhere else."""
        stated = {**(named.settings(list(self.in_code)) if named else {}), **request.model}
        converted = _converted_horizon(folder)
        horizon = stated.get("action_horizon", getattr(request.run, "action_horizon", converted))
        if converted not in (None, horizon) and "action_horizon" not in request.model:
            used, other = (horizon, converted) if named else (converted, horizon)
            logger.warning(
                f"{folder.location(_CONFIG)} has a horizon of {converted}. openpi's converter copies that from the "
                f"config that it is told, whatever the weights learnt. The horizon here is {used}, and "
                f"model.action_horizon={other} would make it {other}."
            )
        stated = stated if converted is None else {"action_horizon": converted} | stated
        if request.run and (own := [key for key in self.in_code if key not in stated]):
            settings = " ".join(f"model.{key}={json.dumps(getattr(request.run, key))}" for key in own)
            logger.info(f"{folder} does not say how it was trained. This run starts from its own settings: {settings}")
        if named and named.default_prompt:
            logger.info(
                f"openpi's clients for it send no prompt. Serve them with --default-prompt {named.default_prompt!r}."
            )
        return stated

    def read(self, folder: Folder, request: Request) -> Origin:
        checkpoint, title = OpenpiCheckpoint.find(folder), self.config_class.title
        assert checkpoint is not None
        checkpoint.announce()
        folder = checkpoint.folder
        request = with_own_file(request, folder)
        named = named_config(request.robot.embodiment, title)
        given = request.robot.over(named.robot) if named else request.robot
        stated = self._stated(folder, request, named)
        if jax := self._open_jax(checkpoint, request):
            request = dataclasses.replace(request, model=merge(jax.heads, request.model))
        found, missing = read_sizes(folder, jax.shapes if jax else folder.tensor_shapes(WEIGHTS), request, title)
        model = _ALWAYS | {"scaling": self.scaling} | stated | found
        assets = _read_assets(folder, given.statistics)
        asset = next(iter(assets)) if len(assets) == 1 else named.asset if named else given.embodiment
        summaries = assets.get(asset or "", {})
        robot = _robot(given, summaries, found["max_action_dim"])
        unstated = {f"model.{key}": meaning for key, meaning in self.in_code.items() if key not in stated}
        if robot.action_dim != ALOHA_WIDTH:
            unstated.pop("model.adapt_to_pi", None)
        missing |= _questions(unstated, robot, title)
        if not summaries:
            known = f" Or choose one of its assets with robot.embodiment: {brief(assets)}" if assets else ""
            missing["robot.statistics"] = f"the robot's {_STATISTICS}.{known}"
        robots, statistics = [robot], {UNNAMED: summaries} if summaries else {}
        if request.run and not robot.cameras:  # a robot is then known by its widths, and among assets by its name
            statistics = statistics or assets
            open_ended = ("cameras", "state_dim", "action_dim")
            robots = [dataclasses.replace(robot, embodiment=name, unknown=open_ended) for name in statistics]
        elif summaries and robot.state_dim and robot.action_dim:
            require(
                all(own.is_padded_from(robot.width(kind)) for kind, own in summaries.items()),
                f"The statistics of '{asset}' in {folder} are not those of a robot with {robot.state_dim} state and "
                f"{robot.action_dim} action dimensions. Check robot.embodiment, robot.state_dim and robot.action_dim.",
            )
            statistics = {UNNAMED: {kind: own.columns(slice(robot.width(kind))) for kind, own in summaries.items()}}
        return Published(
            model,
            weights=f"{checkpoint.steps[-1]}/{WEIGHTS}" if checkpoint.steps else "",
            open_weights=(lambda: jax) if jax else None,
            tokenizer=folder.location("tokenizer") if folder.has("tokenizer/tokenizer.json") else TOKENIZER,
            robots=robots,
            statistics=statistics,
            missing=missing,
            # Statistics hold only for the actions that they were taken of. A base model has several, for other robots.
            keeps_statistics=len(assets) == 1 and not unstated,
        )

    def write(self, export: Export, folder: Path) -> None:
        model, robot = export.model, export.only_robot(self.name)
        config: PiConfig = model.configs[robot.embodiment]
        faults = {**_faults(config, robot, model.tokenizer), **self.faults(model, robot)}
        check_expressible(self.name, config, robot, faults)
        asset = "/".join(re.findall(r"\w[\w.-]*", robot.embodiment)) or UNNAMED  # it becomes a path
        (folder / "assets" / asset).mkdir(parents=True)
        stored = norm_stats(export.statistics[robot.embodiment], config.scaling, self.scaling)
        write_json(folder / "assets" / asset / _STATISTICS, stored)
        variants = {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m", "precision": "float32"}
        shape = {"action_dim": model.width("action"), "action_horizon": config.action_horizon}
        write_json(folder / _CONFIG, shape | variants)
        model.tokenizer.save(folder / "tokenizer")  # for our own reader: openpi always fetches PaliGemma's
        kept = (
            *self.in_code,
            *self.own_keys,
            "inference_steps",
            "max_text_tokens",
            "resize_method",
            "float32_times",
            "rtc",
        )
        described = {"state_dim": robot.state_dim, "action_dim": robot.action_dim}
        write_own_file(folder, config, robot, kept, **described)
        warn_of_other_sizes(config, "openpi", "it refuses the weights")
        warn_of_other_resizing(config, "openpi", "bilinear_8bit")
        if config.rtc != type(config.rtc)():
            logger.warning("openpi has no real-time chunking. model.rtc is kept, but only paddle-embodied reads it.")
        logger.info(_config_to_write(config, robot, model.width("action"), asset, self.config_arguments(config)))
        # The embedding is tied to `lm_head` there, and openpi's strict loader takes only one of the two.
        tensors = {
            name.removeprefix("model.").replace(".vision_tower.", ".vision_tower.vision_model."): tensor
            for name, tensor in export.tensors.items()
            if not name.endswith(".embed_tokens.weight")
        }
        export.save_tensors(folder / WEIGHTS, tensors)


class Pi05OpenpiLayout(OpenpiLayout):
    config_class = Pi05Config
    scaling = "q99"
    in_code = _IN_CODE | {"state_in_prompt": "its `discrete_state_input`, true or false"}

    def faults(self, family: Any, robot: Robot) -> Mapping[str, bool]:
        config = family.configs[robot.embodiment]
        return prompt_faults(self.name, config, robot) | {"model.memory": config.memory.images or config.memory.states}

    def config_arguments(self, config: Any) -> str:
        return f"pi05=True, discrete_state_input={config.state_in_prompt}"


def _converted_horizon(folder: Folder) -> int | None:
    """From the file that openpi's converter leaves."""
    if not folder.has(_CONFIG) or not folder.has(WEIGHTS):
        return None
    config = Fields.of(folder, _CONFIG)
    config.ignore("action_dim", "paligemma_variant", "action_expert_variant", "precision")  # the tensors show these
    horizon = config.take("action_horizon", None)
    config.finish()
    return horizon


def _read_assets(folder: Folder, given_file: str | None) -> dict[str, Summaries]:
    """By asset id, which is a dataset's `owner/name` or a single word."""
    if given_file:
        return {given_file: _read_statistics(read_json(Path(given_file).expanduser()), given_file)}
    assets = {}
    for name in folder.files:
        if match := re.fullmatch(f"assets/(.+)/{_STATISTICS}", name):
            assets[match[1]] = _read_statistics(folder.read_json(name), folder.location(name))
    return assets


def _read_statistics(stored: Any, where: str) -> Summaries:
    """They may be padded with zeros to the model's width."""
    parts = section(Fields(stored, where), "norm_stats")
    found = {
        kind: Summary.published(parts.take(key), OPENPI, f"`{key}` in {where}", _NAMES) for kind, key in _KEYS.items()
    }
    parts.finish()
    return found


def norm_stats(summaries: Summaries, scaling: Scaling, theirs: Scaling = "q99") -> dict[str, Any]:
    """openpi has one scaling for each network, so any of ours is written as the figures of `theirs` that equal it."""
    stored = {}
    for kind, key in _KEYS.items():
        summary, scale = summaries[kind], summaries[kind].scale(scaling)
        low, high = scale.ends
        if kind == "state":
            spread = np.where(scale.spread == 0, _FLAT_SPREAD, scale.spread)
            low, high = Scale(scale.centre - spread * np.where(scale.spread == 0, _HALF_BIN, _NUDGE), spread).ends
        lists = {
            "mean": np.where(np.isfinite(summary.mean), summary.mean, scale.centre),
            "std": np.where(np.isfinite(summary.std), summary.std, scale.spread),
            "q01": low,
            "q99": np.maximum(high - OPENPI.range_epsilon, low),
        }
        if theirs == "mean_std":
            flat = _FLAT_DEVIATION if kind == "state" else 0
            deviation = np.where(scale.spread == 0, flat, np.maximum(scale.spread - OPENPI.std_epsilon, 0))
            known = {name: values for name in _NAMES if np.isfinite(values := getattr(summary, name)).all()}
            lists |= known | {"mean": scale.centre, "std": deviation}
        stored[key] = {name: values.tolist() for name, values in lists.items()}
    return {"norm_stats": stored}


def _robot(given: RobotSettings, summaries: Summaries, padded_width: int) -> Robot:
    """A width is 0 if it is not known. Statistics of the model's full width may be padded, so they do not show it."""
    widths = {kind: own.width for kind, own in summaries.items() if own.width != padded_width}
    return Robot(
        UNNAMED,
        dict.fromkeys(given.cameras or (), (_IMAGE_SIZE, _IMAGE_SIZE)),
        given.state_dim or widths.get("state", 0),
        given.action_dim or widths.get("action", 0),
        given.fps,
        conventions=given.conventions,
        takes_any_size=True,
    )


def _questions(unstated: Mapping[str, str], robot: Robot, title: str) -> dict[str, str]:
    """One entry of `Published.missing`, since a config's name answers them all, and training asks none of them."""
    asked = dict(unstated)
    if not robot.cameras:
        asked["robot.cameras"] = "your names for the base, left wrist and right wrist cameras that it was trained with"
    for kind, width in (("state", robot.state_dim), ("action", robot.action_dim)):
        if not width:
            asked[f"robot.{kind}_dim"] = f"the width of the robot's {kind}"
    if not asked:
        return {}
    names = ", ".join(NAMED_CONFIGS[title])
    heading = f"the openpi config that it was trained with, if that is one of {names}. Otherwise:"
    return {"robot.embodiment": "\n".join([heading, *(f"    {key}=...  {text}" for key, text in asked.items())])}


def _faults(config: PiConfig, robot: Robot, tokenizer: Tokenizer) -> dict[str, bool]:
    is_gemmas = isinstance(tokenizer, FileTokenizer) and tokenizer.backend.token_to_id("<bos>") == 2
    return {
        "a tokenizer other than PaliGemma's, such as model.tokenizer=builtin": not is_gemmas,
        f"more than {_CAMERA_SLOTS} cameras": len(robot.active_cameras) > _CAMERA_SLOTS,
        f"a model.vision.image_size other than {_IMAGE_SIZE}": config.vision.image_size != _IMAGE_SIZE,
    }


def _config_to_write(config: PiConfig, robot: Robot, action_width: int, asset: str, arguments: str) -> str:
    lines = [
        "openpi takes these from its config, and not from the folder:",
        f"  Pi0Config({arguments}, action_dim={action_width}, action_horizon={config.action_horizon}, "
        f"max_token_len={config.max_text_tokens})",
        f"  AssetsConfig(asset_id={asset!r}), and sample_kwargs={{'num_steps': {config.inference_steps}}}",
        f"  its image slots, in order: {brief(robot.active_cameras)}; and the first {robot.action_dim} outputs",
    ]
    if config.relative_action_dims:
        mask = [dim in config.relative_action_dims for dim in range(max(config.relative_action_dims) + 1)]
        lines.append(f"  DeltaActions and AbsoluteActions with the mask {mask}")
    if robot.action_dim == ALOHA_WIDTH:
        lines.append(f"  for an ALOHA, adapt_to_pi={config.adapt_to_pi}")
    return "\n".join(lines)

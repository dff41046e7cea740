"""Reads what every LeRobot policy folder has."""

import dataclasses
import functools
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from paddle_embodied.checkpoint.weights import Weights, weights_in
from paddle_embodied.core.config_files import merge
from paddle_embodied.core.episode_records import EpisodeRecord
from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Origin, Published, Request, missing_settings
from paddle_embodied.core.sample import UNNAMED, Robot
from paddle_embodied.core.settings import build
from paddle_embodied.layouts import paths, peft
from paddle_embodied.layouts.keys import Conversion, Fields, Fixed, Key, read_keys, says
from paddle_embodied.layouts.lerobot.normalizer import (
    ACTION,
    ENVIRONMENT,
    STATE,
    StoredScaling,
    from_stats_file,
    our_scaling,
    stored_scalings,
    to_summaries,
)
from paddle_embodied.layouts.lerobot.relative_actions import read_dimensions
from paddle_embodied.layouts.lerobot.steps import (
    NORMALIZE,
    POSTPROCESSOR,
    PREPROCESSOR,
    RENAME,
    TOKENIZE,
    UNNORMALIZE,
    StoredStep,
    read_pipeline,
)
from paddle_embodied.layouts.lerobot.weights import PolicyWeights
from paddle_embodied.robots.conventions import Conventions
from paddle_embodied.robots.scaling import Scaling
from paddle_embodied.robots.statistics import Summaries

_EMPTY_CAMERA = "observation.images.empty_camera"
_WEIGHTS = "model*.safetensors"
_COMMON = (
    "type device dtype use_amp use_peft push_to_hub repo_id private tags license pretrained_path pretrained_revision",
    "trust_remote_code optimizer_* scheduler_* compile_* gradient_checkpointing",
)
CHUNKING = (
    Key("prefix_attention_schedule", "schedule", "linear", Conversion(str.lower, str.upper, "text")),
    Key("max_guidance_weight", "max_guidance", 10.0),
    Key("execution_horizon", "overlap", 10),
    Key("mode", "method", "guided"),
    "enabled debug debug_maxlen",  # here, a request that carries the old chunk turns it on
)


class SavedPolicy:
    """A folder while it is being read. `finish` refuses every key and step setting that has not been taken."""

    def __init__(
        self,
        folder: Folder,
        request: Request,
        before: Sequence[str],
        after: Sequence[str],
        anywhere: Collection[str],
        usual_modes: Mapping[str, str],
    ) -> None:
        self.folder, self.request, self.config = folder, request, Fields.of(folder, "config.json")
        # `use_peft` stays set once an adapter has been merged.
        self.is_adapter = folder.has(peft.CONFIG) and (says(folder, "use_peft") or not folder.glob(_WEIGHTS))
        self.has_steps = folder.has(f"{PREPROCESSOR}.json")
        self.steps = read_pipeline(folder, PREPROCESSOR, before, anywhere)
        self.steps |= read_pipeline(folder, POSTPROCESSOR, after, anywhere)
        self.model = read_keys(self.config, _COMMON)
        self.summaries: Summaries = {}
        self.tokenizer: str | None = None
        self.missing: dict[str, str] = {}
        self.conventions: dict[str, Any] = {}
        self.modes: Mapping[str, str] = self.config.take_as("normalization_mapping", dict, usual_modes)
        renames = self.steps[RENAME].config.take_as("rename_map", dict, {}) if RENAME in self.steps else {}
        self._client_names: dict[str, str] = {feature: sent for sent, feature in renames.items()}
        inputs, outputs, given = self._shapes("input_features"), self._shapes("output_features"), request.robot
        self.environment_dims = _width(inputs, ENVIRONMENT)
        self.visual_features = {name: shape for name, (kind, shape) in inputs.items() if kind == "VISUAL"}
        self.cameras = {}  # by feature
        for name, shape in self.visual_features.items():
            if not name.startswith(_EMPTY_CAMERA) or name in self._client_names:  # a rename can fill an empty one
                require(len(shape) == 3, f"{name} in {self.config.where} must be [3, height, width], not {shape}.")
                self.cameras[name] = shape[1:] if shape[0] == 3 else shape[:2]
        state_dim = _width(inputs, STATE) if given.state_dim is None else given.state_dim
        action_dim = given.action_dim or _width(outputs, ACTION)
        self.robot = Robot(UNNAMED, {}, state_dim, action_dim, given.fps, takes_any_size=True)
        if not self.has_steps and NORMALIZE in before:
            self.steps |= self._steps_among_weights([*inputs, *outputs])

    @functools.cached_property
    def base(self) -> Folder:
        """Where the whole weights are: the folder itself, unless it holds an adapter."""
        return peft.base_of(self.folder, self.request.model.get("adapter_base")) if self.is_adapter else self.folder

    @functools.cached_property
    def weights(self) -> Weights:
        # The steps' files are safetensors too, and must not be taken for the weights.
        has_weights = self.base.glob(_WEIGHTS) or self.request.file or not self.base.glob("policy_*.safetensors")
        require(has_weights, f"{self.base} has no model.safetensors. Is the download complete?")
        if self.is_adapter:
            return peft.AdaptedWeights(PolicyWeights(weights_in(self.base)), self.folder)
        return PolicyWeights(weights_in(self.folder, self.request.file))

    def _steps_among_weights(self, features: Sequence[str]) -> dict[str, StoredStep]:
        """The normalisers of a folder from before release 0.4, as later ones would have saved them."""
        weights = self.weights if self.folder.glob(_WEIGHTS) else None
        if not isinstance(weights, PolicyWeights) or not (tensors := weights.statistics(features)):
            return {}
        return {
            name: StoredStep(Fields({"norm_map": dict(self.modes)}, self.config.where), self.folder, None, tensors)
            for name in (NORMALIZE, UNNORMALIZE)
        }

    def find(self, name: str, marker: str, published: Collection[str] = ()) -> str:
        """As `paths.find`. An adapter's files repeat its base's names, which may lead into that folder."""
        own = paths.within(self.folder, name, marker) or (self.is_adapter and paths.within(self.base, name, marker))
        return own or paths.find(self.folder, name, marker, published)

    def _shapes(self, key: str) -> dict[str, tuple[str, tuple[int, ...]]]:
        features = self.config.take(key, None) or {}
        try:
            return {name: (item["type"], tuple(map(int, item["shape"]))) for name, item in features.items()}
        except (KeyError, TypeError, ValueError, AttributeError):
            raise UserError(f"`{key}` in {self.config.where} must give each feature a `type` and a `shape`.") from None

    def change_robot(self, **changes: Any) -> None:
        self.robot = dataclasses.replace(self.robot, **changes)

    def place_cameras(self, features: Sequence[str]) -> None:
        """The policy's slots, in order. `robot.cameras` names them anew, and may leave the last ones empty."""
        sent = [self._client_names.get(feature, feature) for feature in features]
        names = sent if self.request.robot.cameras is None else self.request.robot.cameras
        require(
            not sent or len(names) <= len(sent),
            f"robot.cameras names {len(names)} cameras, and the policy has {len(sent)}: {brief(sent)}.",
        )
        sizes = [self.cameras.get(feature, (224, 224)) for feature in features or names]
        self.change_robot(cameras=dict(zip(names, sizes, strict=False)))

    def required(self, name: str) -> Fields:
        """The settings of a step that this family always applies. They are empty if the folder has no steps at all."""
        where = self.folder.location(f"{PREPROCESSOR}.json")
        require(
            name in self.steps or not self.has_steps, f"{where} lacks the step {name}, which this model always applies."
        )
        return self.steps[name].config if name in self.steps else Fields({}, where)

    def read_tokenizer(self, step: Fields, usual: str | None, published: Collection[str] = ()) -> None:
        """The folder's own copy if it has one, else what the step names."""
        name = step.take_as("tokenizer_name", str) or usual
        if self.folder.has("tokenizer/tokenizer.json"):
            self.tokenizer = self.folder.location("tokenizer")
        elif name and "tokenizer" not in self.request.model:
            self.tokenizer = self.find(name, "tokenizer*", published)

    def read_masked_prompt(self, usual_tokenizer: str, published: Collection[str] = ()) -> None:
        """For a model in which padding is masked, and takes no positions."""
        step = self.required(TOKENIZE)
        # A prompt that LeRobot would cut short is an error here.
        limit = Key("max_length", "max_text_tokens", self.model["max_text_tokens"])
        self.model |= read_keys(step, (limit, Fixed("task_key", "task"), "padding padding_side truncation"))
        self.read_tokenizer(step, usual_tokenizer, published or [usual_tokenizer])

    def read_scaling(
        self, only_actions_as: Scaling | None = None, more: Mapping[str, str] | None = None
    ) -> dict[str, StoredScaling]:
        """From the normaliser and the unnormaliser. There are no summaries if the folder lacks the statistics.

        It returns how `more` input features are scaled, which are given with their types.
        """
        more, given = more or {}, self.request.robot
        scalings = stored_scalings(self.steps.get(NORMALIZE), self.modes, more)
        scalings["action"] = stored_scalings(self.steps.get(UNNORMALIZE), self.modes, more)["action"]
        if given.statistics:
            scalings = from_stats_file(given.statistics, scalings)
        others = {feature: scalings.pop(feature) for feature in more}
        if only_actions_as:
            del scalings["state"]
        # A fine-tune may keep its base's padded widths in the config. Its statistics have the robot's own.
        for kind, own in scalings.items():
            if own.statistics and "mean" in own.statistics and getattr(given, f"{kind}_dim") is None:
                self.change_robot(**{f"{kind}_dim": len(own.statistics["mean"])})
        if not self.robot.state_dim:
            scalings.pop("state", None)
        scaling = only_actions_as or our_scaling(scalings)
        self.model |= {} if only_actions_as else {"scaling": scaling}
        if not any(own.lacks_statistics for own in scalings.values()):
            self.summaries = to_summaries(scalings, scaling, self.robot, given.statistics or str(self.folder))
        return others

    def read_relative_actions(self) -> None:
        steps = self.steps if self.has_steps else None
        self.model["relative_action_dims"], names = read_dimensions(self.config, steps, self.robot.action_dim)
        self.change_robot(action_names=names)

    def read_chunking(self, has_modes: bool = False) -> None:
        """Without `has_modes`, the model can only be guided."""
        if (stored := self.config.take("rtc_config", None)) is not None:
            chunking = Fields(stored, f"`rtc_config` in {self.config.where}")
            if not has_modes:
                chunking.expect("mode", "guided")
            settings = {
                key: value for key, value in read_keys(chunking, CHUNKING).items() if has_modes or key != "method"
            }
            self.model = merge(self.model, {"rtc": settings})
            chunking.finish()

    def drop_unseen_cameras(self) -> None:
        """A fine-tune keeps its base's cameras in the config. Its statistics show which of them its dataset had."""
        if NORMALIZE not in self.steps or self.request.robot.cameras is not None:
            return
        summarised = {name.rpartition(".")[0] for name in self.steps[NORMALIZE].state()}
        names = {self._client_names.get(feature, feature): feature for feature in self.cameras}
        unseen = tuple(name for name, feature in names.items() if not {name, feature} & summarised)
        if 0 < len(unseen) < len(names):  # some datasets have no statistics of images at all
            message = (
                f"{self.folder} has no statistics of {brief(unseen)}, so it is assumed to have been trained without. "
                "Clients leave those out, unless robot.cameras names them."
            )
            logging.getLogger(__name__).info(message)
            self.change_robot(dropped_cameras=unseen)

    def finish(self) -> Origin:
        for fields in (self.config, *(step.config for step in self.steps.values())):
            fields.finish()
        if "replan_steps" in self.model:
            steps = self.model.pop("replan_steps") or self.model["action_horizon"]
            horizon = self.model.get("action_horizon", steps)
            self.conventions["replan_steps"] = min(steps, horizon) if isinstance(steps, int) else steps
        self.change_robot(conventions=build(Conventions, self.conventions, "robot.conventions", self.robot.conventions))
        missing = missing_settings(self.robot) | self.missing
        if self.model.get("environment_dims"):  # it may do without a camera
            missing.pop("robot.cameras", None)
        if not self.summaries:
            missing.setdefault("robot.statistics", "the meta/stats.json of the robot's LeRobot dataset")
        slot = self.model.pop("slot", None)
        return Published(
            self.model,
            tokenizer=self.tokenizer,
            robots=[self.robot],
            statistics={UNNAMED: self.summaries} if self.summaries else {},
            missing=missing,
            trained_on=self._trained_on(),
            robot_settings={} if slot is None else {UNNAMED: {"slot": slot}},
            open_weights=lambda: self.weights,
        )

    def _trained_on(self) -> list[EpisodeRecord]:
        dataset = says(self.folder, "dataset", "train_config.json")
        if not isinstance(dataset, dict):
            return []
        used = Fields(dataset, f"`dataset` in {self.folder.location('train_config.json')}")
        keys = {"episodes": "episodes", "exclude_episodes": "excluded", "eval_split": "held_share"}
        chosen = {ours: value for theirs, ours in keys.items() if (value := used.take(theirs, None)) is not None}
        names = [name for name in (dataset.get("repo_id"), dataset.get("root")) if isinstance(name, str)]
        return [build(EpisodeRecord, {"dataset": name, **chosen}, used.where) for name in names]


def _width(features: Mapping[str, tuple[str, tuple[int, ...]]], name: str) -> int:
    """0 if there is no such feature."""
    _, shape = features.get(name, ("", (0,)))
    require(shape, f"The feature {name} in config.json has an empty shape.")
    return shape[-1]

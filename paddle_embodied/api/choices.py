"""Loads a config, and remembers which settings the user chose. A checkpoint or a run may supply the others."""

import dataclasses
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from paddle_embodied.api.configs import as_built, base_config_values, config_from, family_class
from paddle_embodied.api.origin import model_type_of
from paddle_embodied.checkpoint.native import FILE, RUN_FILE
from paddle_embodied.checkpoint.reading import list_checkpoints
from paddle_embodied.core.config import Choices, MixedDataset, RunConfig, TrainingConfig
from paddle_embodied.core.config_files import (
    SECTIONS,
    merge,
    named_config,
    parse_dotlist,
    read_config_file,
    shipped_configs,
)
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import read_json
from paddle_embodied.core.registry import canonical, import_extensions
from paddle_embodied.core.settings import build

Sections = Mapping[str, Mapping[str, Any]]  # keys of `model`, `data` and `training`, nested
_WHERE_TO_START = {"resume", "output_dir", "pretrained_checkpoint"}


def load_config(source: str | os.PathLike[str] | None = None, *dotlist: str, **training: Any) -> RunConfig:
    """`source` is a model name or a YAML file. `dotlist` items look like "model.action_horizon=10".

    With `resume=True`, what is not given comes from the run. If nothing names a family, `pretrained_checkpoint` does.
    """
    is_name = isinstance(source, str) and not source.endswith((".yaml", ".yml"))
    is_fast = is_name and canonical(str(source)).startswith(("pi0_fast", "pi0fast"))
    require(not is_fast, "π0-FAST is not supported. pi0 and pi05 are, and model.fast lets them learn FAST tokens too.")
    path = None if source is None else named_config(str(source)) if is_name else Path(source)
    flags = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in training.items()}
    overrides = merge({"training": flags}, parse_dotlist(dotlist))

    def read(leave_out: Collection[Path] = ()) -> dict[str, Any]:
        return merge(
            read_config_file(path, (), lambda file: file not in leave_out) if path else {"imports": []}, overrides
        )

    values, shipped = read(), shipped_configs()
    import_extensions(values.pop("imports"))
    own = read(leave_out=shipped.values())
    keys = {key: values["training"][key] for key in values["training"].keys() & _WHERE_TO_START}
    start, model_type = build(TrainingConfig, keys, "training"), values.get("model", {}).get("model_type")
    if start.resume and (stored := _settings_of_run(Path(start.output_dir).expanduser())):
        saved = config_from(stored)
        require_same_family(model_type or saved.model.model_type, saved, start.output_dir)
        return with_choices(saved, merge({"model": stored["chosen"]}, own))
    if model_type is None:
        require(not start.resume, f"There is no run in {start.output_dir} to resume. Check --output-dir.")
        model_type = model_type_of(start.pretrained_checkpoint) if start.pretrained_checkpoint else None
        require(model_type, "Choose a model with --model-name pi05_tiny, or with `base:` in the file that -c gives.")
        usual = read_config_file(shipped[model_type]) if model_type in shipped else base_config_values(str(model_type))
        values = merge(usual, values)
    else:
        usual = read_config_file(path, (), lambda file: file in shipped.values()) if path else {}
    config, name = config_from(values), canonical(str(model_type))
    # NAME, NAME_tiny and NAME_bench only pick a size. The model settings of a recipe hold over a checkpoint's.
    recipe = read(leave_out=[file for stem, file in shipped.items() if stem in (name, f"{name}_tiny", f"{name}_bench")])
    usual_iters = usual.get("training", {}).get("train_iters", TrainingConfig.train_iters)
    return dataclasses.replace(config, choices=Choices(own, recipe.get("model", {}), config.to_dict(), usual_iters))


def _settings_of_run(folder: Path) -> dict[str, Any] | None:
    """Those that it was last started with. Its checkpoint has the last word, once the ranks have found a sound one."""
    checkpoints = list_checkpoints(folder)
    files = [folder / RUN_FILE, *(checkpoint / FILE for checkpoint in reversed(checkpoints))]
    file = next(filter(Path.is_file, files), None)
    if file is None:
        return None
    try:
        values = read_json(file)
        entries = [MixedDataset.written(entry, entry.get("own_keys", ())) for entry in values["data"]["mixture"]]
        chosen = {} if checkpoints else values.get("chosen", {})
        sections = {section: dict(values[section]) for section in SECTIONS}
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(f"{file} is damaged ({error!r}). Remove it, and give the run's own command.") from None
    return merge(sections, {"data": {"mixture": entries}, "chosen": chosen})


def require_same_family(model_type: str, saved: RunConfig, where: str) -> None:
    require(
        family_class(model_type) is family_class(saved.model.model_type),
        f"{where} was trained with another model.model_type, {saved.model.model_type}. Resume with that one.",
    )


def with_choices(saved: RunConfig, own: Sections) -> RunConfig:
    """A run's settings, with the user's over them."""
    given = {section: dict(own.get(section, {})) for section in SECTIONS}
    given["training"] = {"profile": False, **given["training"]}
    if "sharding_stage" in given["training"]:
        given["training"].setdefault("hsdp_shard_size", None)
    if given["training"].get("dataset_path"):
        given["data"].setdefault("mixture", ())
    elif given["data"].get("mixture"):
        given["training"].setdefault("dataset_path", None)
    parts = [build(type(getattr(saved, name)), given[name], name, getattr(saved, name)) for name in SECTIONS]
    config = RunConfig(*parts)
    return dataclasses.replace(config, choices=Choices(own, {}, config.to_dict(), usual_iters=0))


def given_settings(config: RunConfig) -> dict[str, dict[str, Any]]:
    """By section, the keys that the user set: in a YAML file of their own, on the command line, or in Python."""
    now, choices = config.to_dict(), config.choices
    if choices is None:
        return now
    return {
        section: as_built(choices.own.get(section, {}), values)
        | {key: value for key, value in values.items() if choices.loaded[section].get(key) != value}
        for section, values in now.items()
    }


def given_model_settings(config: RunConfig) -> dict[str, Any]:
    """The user's, and those of a shipped recipe."""
    recipe = as_built(config.choices.recipe, dataclasses.asdict(config.model)) if config.choices else {}
    return merge(recipe, given_settings(config)["model"])

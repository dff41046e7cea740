"""From names, files and overrides to a typed config."""

import importlib
import os
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_embodied import models
from paddle_embodied.core.config import RunConfig, TrainingConfig
from paddle_embodied.core.config_files import merge, named_config, parse_dotlist, read_config_file
from paddle_embodied.core.errors import UserError, require, unknown
from paddle_embodied.core.extensions import import_extensions
from paddle_embodied.core.family import Family
from paddle_embodied.core.registry import MODELS, canonical
from paddle_embodied.core.settings import build


def family_class(model_type: object) -> type[Family]:
    require(isinstance(model_type, str), "model.model_type must name a family, such as pi05.")
    name = canonical(str(model_type))
    shipped = [module.name for module in pkgutil.iter_modules(models.__path__) if not module.name.startswith("_")]
    if name not in MODELS and name in shipped:
        importlib.import_module(f"{models.__name__}.{name}")
    if name not in MODELS:
        error = unknown("model type", model_type, {*shipped, *MODELS.entries})
        raise UserError(f"{error} A family of your own must be imported first: `imports:` in the YAML, or --import.")
    return MODELS[name]


def config_from(values: Mapping[str, Any]) -> RunConfig:
    family = family_class(values.get("model", {}).get("model_type"))
    return RunConfig(
        build(family.config_class, values["model"], "model"),
        build(family.data_config_class, values.get("data", {}), "data"),
        build(TrainingConfig, values.get("training", {}), "training"),
    )


def load_config(source: str | os.PathLike[str], *dotlist: str, **training: Any) -> RunConfig:
    """`source` is a model name or a YAML file. `dotlist` items look like "model.action_horizon=10"."""
    is_file = not isinstance(source, str) or source.endswith((".yaml", ".yml"))
    values = read_config_file(Path(source) if is_file else named_config(str(source)))
    import_extensions(values.pop("imports"))
    flags = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in training.items()}
    overrides = merge({"training": flags}, parse_dotlist(dotlist))
    return config_from(merge(values, overrides))

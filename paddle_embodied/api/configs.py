"""From names, files and overrides to a typed config."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from paddle_embodied import models
from paddle_embodied.core.config import RunConfig, TrainingConfig
from paddle_embodied.core.config_files import read_config_file, shipped_configs
from paddle_embodied.core.errors import UserError, require, unknown
from paddle_embodied.core.model import Model
from paddle_embodied.core.registry import MODELS, canonical
from paddle_embodied.core.settings import build


def _shipped_families() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(models.__path__) if not module.name.startswith("_")]


def family_class(model_type: object) -> type[Model]:
    require(isinstance(model_type, str), "model.model_type must name a family, such as pi05.")
    name, shipped = canonical(str(model_type)), _shipped_families()
    if name not in MODELS and name in shipped:
        importlib.import_module(f"{models.__name__}.{name}")
    if name not in MODELS:
        error = unknown("model type", model_type, {*shipped, *MODELS.entries})
        ways = "`imports:` in the YAML, --import, or `import` in a script"
        raise UserError(f"{error} A family of your own must be imported first: {ways}.")
    return MODELS[name]


def name_of(family: type[Model]) -> str:
    return next(name for name, entry in MODELS.entries.items() if entry is family)


def known_models() -> dict[str, type[Model]]:
    """The shipped ones, then those that the user has imported."""
    return {name: family_class(name) for name in (*_shipped_families(), *MODELS.entries)}


def base_config_values(model_type: str) -> dict[str, Any]:
    """The `model:` section of a family's config at its published size, if it ships one."""
    path = shipped_configs().get(model_type)
    return {"model": (read_config_file(path)["model"] if path else {}) | {"model_type": model_type}}


def config_from(values: Mapping[str, Any]) -> RunConfig:
    family = family_class(values.get("model", {}).get("model_type"))
    return RunConfig(
        build(family.config_class, values["model"], "model"),
        build(family.data_config_class, values.get("data", {}), "data"),
        build(TrainingConfig, values.get("training", {}), "training"),
    )


def as_built(given: Mapping[str, Any], built: Mapping[str, Any]) -> dict[str, Any]:
    """The given keys, with the values that their text stands for."""
    return {
        key: as_built(value, built[key]) if isinstance(value, Mapping) else built[key] for key, value in given.items()
    }

"""Opens a run's data with all the checks of a real start, for `inspect` and the dry run. No weights are downloaded."""

import dataclasses
import logging

from paddle_embodied.api.choices import given_model_settings
from paddle_embodied.api.configs import family_class
from paddle_embodied.api.datasets import RunData, open_run_data
from paddle_embodied.api.inheriting import starting_origin
from paddle_embodied.core.config import RunConfig
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.hub import is_hub_name, locate
from paddle_embodied.core.layouts import Origin
from paddle_embodied.core.processors import EPISODES
from paddle_embodied.core.text import TOKENIZER_FILES


def local_origin(config: RunConfig) -> Origin:
    """A checkpoint on the hub is left there."""
    name = config.training.pretrained_checkpoint
    return Origin() if name and is_hub_name(name) else starting_origin(config)


def try_data(config: RunConfig, origin: Origin | None = None) -> RunData:
    origin = origin or local_origin(config)
    if origin.open_weights is None:  # so there are no statistics to keep
        config = dataclasses.replace(config, training=dataclasses.replace(config.training, statistics=None))
    return open_run_data(config, _stand_in_tokenizer(config, origin), origin, is_first=False)


def _stand_in_tokenizer(config: RunConfig, origin: Origin) -> str | None:
    """None if the run's own can be had. A run is often planned on a machine that cannot reach the hub."""
    name = {**vars(config.model), **origin.model, **given_model_settings(config)}["tokenizer"]
    is_for_robots = EPISODES in family_class(config.model.model_type).sample_kinds
    if is_for_robots and is_hub_name(name) and not (origin.folder and name == origin.model["tokenizer"]):
        try:
            locate(name, "tokenizer", TOKENIZER_FILES)
        except UserError as error:
            logging.getLogger(__name__).warning(f"{error} Until then, the lengths of prompts are only estimates.")
            return "builtin"
    return None

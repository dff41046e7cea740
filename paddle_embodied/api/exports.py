"""Writes a policy as a folder of its own: in our layout, or in one that another project's loader takes."""

import dataclasses
import functools
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paddle_embodied.api import policies
from paddle_embodied.api.encoders import Encoders
from paddle_embodied.api.model_card import public_name, write_card
from paddle_embodied.api.onnx_exports import require_exportable, write_onnx
from paddle_embodied.api.origin import PathLike, config_of
from paddle_embodied.checkpoint.exporting import MODEL_FILE, own_tensors, save_tensors, upstream_tensors
from paddle_embodied.checkpoint.native import ONNX, write_description
from paddle_embodied.checkpoint.reading import MANIFEST
from paddle_embodied.core import advantage
from paddle_embodied.core.config import RunConfig
from paddle_embodied.core.errors import UserError, brief, require, unknown
from paddle_embodied.core.files import is_free, new_folder
from paddle_embodied.core.layouts import Export, Origin, WritableLayout
from paddle_embodied.core.model import Model

logger = logging.getLogger(__name__)

OUR_LAYOUTS = ("native", "upstream", ONNX)
_MOVED = "after_moving.py"
_MOVING_SCRIPT = '''"""Run this after moving the folder. It corrects the paths by which that names its own parts."""

import json
from pathlib import Path

OLD = {old!r}

script = Path(__file__).resolve()
old, new = (json.dumps(path, ensure_ascii=False)[:-1] for path in (OLD, str(script.parent)))
for name in {names!r}:
    file = script.parent / name
    file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")
script.write_text(script.read_text("utf-8").replace(repr(OLD), repr(str(script.parent)), 1), "utf-8")
'''


def export(
    source: PathLike,
    out: PathLike,
    layout: str = "native",
    weights: str | None = None,
    settings: Sequence[str] = (),
    dtype: str = "float32",
) -> Path:
    """Writes whole float32 weights, with adapters merged, and all else that serving needs.

    `weights` is "ema" or "raw". Unset, it is the moving average if the run kept one. `settings` are `load_policy`'s.
    The `onnx` layout also takes the `dtype` float16.
    """
    out = Path(out).expanduser().resolve()
    require(is_free(out), f"{out} already exists. Choose another --out.")
    origin, model = policies.open_stored(source, settings, averaged=weights != "raw")
    config = dataclasses.replace(config_of(origin), model=model.config)
    embodiment = origin.request.robot.embodiment
    _check_weights_choice(weights, origin, config)
    require(layout == ONNX or dtype == "float32", f"--layout {layout} is written in float32. Leave --dtype out.")
    if layout == ONNX:
        require_exportable(model, dtype)
    writer = None if layout in OUR_LAYOUTS else _foreign_layout(layout, model)
    require(
        writer or not (origin.sections and embodiment),
        f"--layout {layout} keeps every robot. Leave robot.embodiment out.",
    )
    require(
        not (writer and model.config.advantage_guidance),
        f"The {layout} layout cannot add an advantage label to the prompt. Set model.advantage_guidance=0, and end "
        f"each prompt there with {advantage.POSITIVE!r}.",
    )
    policy = policies.build_lazily(model)
    matched = policies.match_whole(origin, policy, model)
    own = own_tensors(matched.shapes, matched.read)
    tensors = own if layout in ("native", ONNX) else upstream_tensors(own, model.weight_map(policy))
    encoders = Encoders(model, origin.folder)
    with new_folder(out) as folder:
        if writer is None:
            public_config, public_history = _without_paths(config, origin)
            write_description(folder, public_config, model, public_history, layout)
        if layout == ONNX:
            load = functools.partial(policies.make_runner, origin, model, device="cpu")
            write_onnx(folder, model, load, policy, matched.read, dtype)
        elif writer is None:
            save_tensors(folder / MODEL_FILE, tensors, sharded=True)
            encoders.export(folder)
        else:
            encoder_tensors = functools.partial(encoders.tensors, upstream=True)
            writer.write(
                Export(model, model.statistics, tensors, encoder_tensors, save_tensors, out, embodiment), folder
            )
            _allow_moving(folder, out)
        is_as_served = not origin.request.model and (weights != "raw" or config.training.ema_decay is None)
        write_card(folder, origin, model, layout, is_as_served)
    return out


def _without_paths(config: RunConfig, origin: Origin) -> tuple[RunConfig, Origin]:
    """An export is for others. Its episodes are still recognised, by their content."""

    def public(section: Any) -> Any:
        paths = {key: value for key, value in vars(section).items() if isinstance(value, str) and os.path.isabs(value)}
        return dataclasses.replace(section, **{key: public_name(path) for key, path in paths.items()})

    data = dataclasses.replace(public(config.data), mixture=(), instruction=config.data.instruction)
    training = dataclasses.replace(public(config.training), dataset_path=None)
    history = origin.replace(
        trained_on=list(map(public, origin.trained_on)), own_episodes=list(map(public, origin.own_episodes))
    )
    return dataclasses.replace(config, data=data, training=training), history


def _allow_moving(folder: Path, out: Path) -> None:
    """Other projects' loaders find a backbone or an encoder only on the hub or by its path, even inside the folder."""
    path = json.dumps(str(out), ensure_ascii=False)[:-1]
    files = [file for file in folder.rglob("*.json") if path in file.read_text(encoding="utf-8")]
    if files:
        names = sorted(file.relative_to(folder).as_posix() for file in files)
        (folder / _MOVED).write_text(_MOVING_SCRIPT.format(old=str(out), names=names), encoding="utf-8")
        logger.warning(
            f"The export names parts of itself by their path. Whoever moves it runs `python {_MOVED}` in it."
        )


def _check_weights_choice(weights: str | None, origin: Origin, config: RunConfig) -> None:
    if weights not in (None, "ema", "raw"):
        raise unknown("value of --weights", weights, ("ema", "raw"))
    name = origin.name
    if weights is not None:
        is_checkpoint = origin.folder and (origin.folder / MANIFEST).exists()
        require(is_checkpoint, f"{name} holds one set of weights. Leave --weights out, or export from the run.")
    require(
        weights != "ema" or config.training.ema_decay is not None,
        f"{name} has no moving average: it was trained without --ema-decay. Leave --weights out.",
    )


def _foreign_layout(name: str, model: Model) -> WritableLayout:
    writable = {layout.name: layout for layout in model.layouts if isinstance(layout, WritableLayout)}
    if name not in writable:
        choices = brief([*OUR_LAYOUTS, *writable])
        raise UserError(f"Unknown layout '{name}' for {model.config.model_type}. Choose from: {choices}.")
    return writable[name]

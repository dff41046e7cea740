"""LeRobot's folders, such as `lerobot/lingbot_va_libero_long`, and the authors', such as `robbyant/lingbot-va-base`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paddle_embodied.backbones.wan_tokens import PATCH, WanSize
from paddle_embodied.core.errors import require
from paddle_embodied.core.files import read_json
from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Export, Layout, Origin, Published, Request, cannot_express
from paddle_embodied.core.sample import UNNAMED, Robot
from paddle_embodied.core.settings import build
from paddle_embodied.core.text import FileTokenizer, Tokenizer
from paddle_embodied.layouts.keys import COUNT, Always, Conversion, Fields, Fixed, Key, read_keys, renamed, says
from paddle_embodied.layouts.lerobot.layout import LeRobotLayout
from paddle_embodied.layouts.lerobot.reading import SavedPolicy
from paddle_embodied.layouts.lerobot.steps import LAYOUT, NORMALIZE, RENAME, TO_BATCH, TO_DEVICE, UNNORMALIZE
from paddle_embodied.layouts.lerobot.writing import NewPolicy, write_tokenizer
from paddle_embodied.layouts.wan import (
    DIFFUSERS_BOOKKEEPING,
    SUBFOLDERS,
    UMT5_TOKENIZER,
    encoder_settings,
    frozen_parts,
    hub_repository,
    location_in,
    tokenizer_location,
    write_encoder,
)
from paddle_embodied.models.lingbot_va.config import LingBotVAConfig, LingBotVARobot
from paddle_embodied.robots.conventions import Conventions
from paddle_embodied.robots.scaling import READS, Normalizer
from paddle_embodied.robots.statistics import Summary

_BASE = "robbyant/lingbot-va-base"
_CAMERAS = ["observation.images.image", "observation.images.image2"]
_ROBOTWIN_CHANNELS = (*range(7), 28, *range(7, 14), 29)
_SIZE = WanSize()
_TRANSFORMER = (
    Key("num_layers", "dit.layers", _SIZE.layers),
    Key("num_attention_heads", "dit.heads", _SIZE.heads, COUNT),
    Key("attention_head_dim", "dit.head_size", _SIZE.head_size, COUNT),
    Key("ffn_dim", "dit.mlp", _SIZE.mlp),
    Key("in_channels", "dit.in_channels", _SIZE.in_channels),
    Key("out_channels", "dit.out_channels", _SIZE.out_channels),
    Key("text_dim", "dit.text_width", _SIZE.text_width),
    Key("freq_dim", "dit.time_width", _SIZE.time_width),
    Key("action_dim", "action_dim", 30, COUNT),
    Fixed("patch_size", [1, PATCH, PATCH], written=True),
    Fixed("cross_attn_norm", True, written=True),
    Fixed("eps", 1e-6, written=True),
    "attn_mode rope_max_seq_len",  # which kernel runs, and a limit that is never applied
)
_AT_LEAST_1 = Conversion(lambda scale: max(scale, 1.0), demand="a number")  # LeRobot applies no guidance below 1


def _steps_run(passes: Any) -> int | None:
    """LeRobot counts the pass that fills the cache as a step."""
    return None if passes == -1 else COUNT.read(passes) - 1


def _completed(model: dict[str, Any], robot: Robot, request: Request) -> Robot:
    """Adds the transformer's width to `model`. The network reads no state, so a robot's may have any width."""
    model["dit"]["width"] = model["dit"]["heads"] * model["dit"]["head_size"]
    keys = ("camera_layout", "action_channels", "relative_poses")
    own: Any = LingBotVARobot().updated(
        {key: value for key, value in {**model, **request.model}.items() if key in keys}
    )
    # Upstream, a policy in RoboTwin's set-up returns offsets from the first poses, and the environment adds them.
    is_robotwin = (own.camera_layout, own.action_channels) == ("wrists_above", _ROBOTWIN_CHANNELS)
    from_start = True if is_robotwin and not own.relative_poses and not request.run else None
    return dataclasses.replace(robot, conventions=Conventions(poses_from_start=from_start), unknown=("state_dim",))


class LingBotVALayout(LeRobotLayout):
    policy_type = "lingbot_va"
    before = (RENAME, TO_BATCH, NORMALIZE, TO_DEVICE)
    after = (UNNORMALIZE, TO_DEVICE)
    is_sharded = True
    table = (
        *_TRANSFORMER,
        Key("max_sequence_length", "max_text_tokens", 512),
        Key("action_per_frame", "actions_per_frame", 4),
        Key("frame_chunk_size", "chunk_frames", 4),
        Key("attn_window", "window", 30),
        Key("snr_shift", "video_shift", 5.0),
        Key("action_snr_shift", "action_shift", 0.05),
        Key("num_inference_steps", "video_steps", 20),
        Key("action_num_inference_steps", "action_steps", 50),
        Key("guidance_scale", "video_guidance", 5.0, _AT_LEAST_1),
        Key("action_guidance_scale", "action_guidance", 1.0, _AT_LEAST_1),
        Key("image_hflip", "mirror_images", False),
        Key("used_action_channel_ids", "action_channels", list(range(7)), Conversion(list, demand="a list")),
        Key(
            "camera_layout",
            "camera_layout",
            "width_concat",
            renamed(row="width_concat", wrists_above="robotwin_tshape"),
        ),
        Key(
            "video_exec_step",
            "video_steps_run",
            -1,
            Conversion(_steps_run, lambda n: -1 if n is None else n + 1, "-1, or a number of steps"),
        ),
        Always("relative_poses", ()),
        "text_encoder_device save_predicted_video return_predicted_video",
    )

    def camera_features(self, saved: SavedPolicy) -> Sequence[str]:
        """`obs_cam_keys` picks and orders them, whatever the input features are."""
        return list(map(str, saved.config.take_as("obs_cam_keys", list, _CAMERAS)))

    def complete(self, saved: SavedPolicy) -> None:
        config, model, folder = saved.config, saved.model, saved.folder
        size = model["image_size"] = config.take_as("height", int, 128), config.take_as("width", int, 128)
        saved.change_robot(cameras=dict.fromkeys(saved.robot.cameras, size), action_dim=len(model["action_channels"]))
        saved.modes = {"ACTION": "QUANTILES"}
        saved.read_scaling(only_actions_as="q99")
        saved.robot = _completed(model, saved.robot, saved.request)
        frozen = frozen_parts(saved, config.take_as("wan_pretrained_path", str, _BASE), _BASE)
        saved.tokenizer = tokenizer_location(folder, location_in(frozen, "tokenizer"))
        config.finish()  # before anything is asked of the hub
        for name, subfolder in SUBFOLDERS.items():
            model |= encoder_settings(name, folder, saved.request, location_in(frozen, subfolder))

    def write_extras(self, new: NewPolicy) -> None:
        config, robot, active = new.config, new.robot, list(new.robot.active_cameras)
        is_first_of_row = config.camera_layout == "row" and active == list(robot.cameras)[: len(active)]
        new.refuse(
            {
                "a model.vae other than version 2.2 with 48 channels": not config.vae.has_wan22_latents,
                "a model.dit.width other than its heads times their head_size": config.dit.width
                != config.dit.heads * config.dit.head_size,
                "a dropped camera, which is black here": robot.dropped_cameras and not is_first_of_row,
            }
        )
        height, width, _ = new.family.resize(robot, next(iter(robot.cameras)))
        new.keys |= {
            "dtype": "float32",
            "image_hflip": config.mirrors(robot),
            "obs_cam_keys": list(new.cameras),
            "height": height,
            "width": width,
            "used_action_channel_ids": config.channels(robot),
            "wan_pretrained_path": _write_frozen_parts(new.export, new.folder),
        }
        new.has_state = False
        new.write_scaling("q99")  # the normaliser too, so that a fine-tune in LeRobot learns what is unnormalised


def _write_frozen_parts(export: Export, folder: Path) -> str:
    """LeRobot takes all three from one place: a repository on the hub that has them, or else this folder."""
    config, tokenizer = export.model.config, export.model.tokenizer
    repository = hub_repository(config.vae_weights, "vae")
    if (
        repository is not None
        and config.text_weights == f"{repository}/text_encoder"
        and config.tokenizer in (UMT5_TOKENIZER, f"{repository}/tokenizer")
    ):
        return repository
    if not _is_like_t5(tokenizer):
        raise cannot_express(LAYOUT, f"a model.tokenizer that is not of T5's kind, as {UMT5_TOKENIZER} is")
    write_tokenizer(folder / "tokenizer", tokenizer, pad_token=0)
    for name in SUBFOLDERS:
        write_encoder(name, export, folder)
    return str(export.destination)


def _is_like_t5(tokenizer: Tokenizer) -> bool:
    """LeRobot keeps only the vocabulary, and builds T5's tokenizer around it."""
    if not isinstance(tokenizer, FileTokenizer):
        return False
    backend = tokenizer.backend
    return type(backend.model).__name__ == "Unigram" and tokenizer.encode("") == [backend.token_to_id("</s>")]


_CONFIGS = ("transformer/config.json", "config.json")  # the second is for the transformer's folder given alone
_PLAIN_WAN = (
    Fixed("qk_norm", "rms_norm_across_heads"),
    *(Fixed(key, None) for key in ("image_dim", "added_kv_proj_dim", "pos_embed_seq_len")),
)
# The settings in which the authors' set-ups differ, with their names in wan_va/configs/.
_IN_CODE = {
    "action_channels": "the authors' `used_action_channel_ids`",
    "image_size": "their `height` and `width`",
    "camera_layout": "wrists_above if their `env_type` is robotwin_tshape, else row",
    "mirror_images": "true for LIBERO, else false",
    "actions_per_frame": "their `action_per_frame`",
    "chunk_frames": "their `frame_chunk_size`",
    "window": "their `attn_window`",
    "action_shift": "their `action_snr_shift`",
}


class AuthorsLayout(Layout):
    """transformer/, and perhaps the frozen parts. How a policy sees and acts is in their Python files, so it asks."""

    name = "lingbot_va"

    def recognises(self, folder: Folder) -> bool:
        return _config_file(folder) is not None

    def read(self, folder: Folder, request: Request) -> Origin:
        file, given = str(_config_file(folder)), request.robot
        config = Fields.of(folder, file)
        model = read_keys(config, (*_TRANSFORMER, *_PLAIN_WAN, *DIFFUSERS_BOOKKEEPING))
        config.finish()
        stated = build(LingBotVAConfig, {"action_channels": request.model.get("action_channels")}, "model")
        channels = stated.action_channels or ()
        missing = {f"model.{key}": meaning for key, meaning in _IN_CODE.items() if request.model.get(key) is None}
        if not given.cameras:
            missing["robot.cameras"] = "the cameras' names, in the order of their `obs_cam_keys`"
        statistics = {}
        if given.statistics and channels:
            statistics[UNNAMED] = {"action": _read_quantiles(Path(given.statistics), channels, model["action_dim"])}
        elif given.statistics:
            missing["model.action_channels"] = _IN_CODE["action_channels"]
        else:
            missing["robot.statistics"] = 'a JSON file with their `norm_stat`: {"q01": [...], "q99": [...]}'
        cameras = dict.fromkeys(given.cameras or (), stated.image_size)
        robot = Robot(UNNAMED, cameras, given.state_dim or 0, len(channels), given.fps, takes_any_size=True)
        for name in SUBFOLDERS:
            model |= encoder_settings(name, folder, request, None)
        return Published(
            model,
            weights=request.file or file.rpartition("/")[0],
            tokenizer=tokenizer_location(folder, None),
            robots=[_completed(model, robot, request)],
            statistics=statistics,
            # A run's own settings stand where the folder is silent.
            missing={key: text for key, text in missing.items() if not (request.run and key.startswith("model."))},
        )


def _config_file(folder: Folder) -> str | None:
    """Plain Wan's transformer has the same class name, but neither an action width nor a choice of kernel."""
    for file in _CONFIGS:
        is_wan = says(folder, "_class_name", file) == "WanTransformer3DModel"
        if is_wan and (says(folder, "action_dim", file) or says(folder, "attn_mode", file)):
            return file
    return None


def _read_quantiles(path: Path, channels: tuple[int, ...], width: int) -> Summary:
    """The authors list them by the model's channels. A LeRobot dataset's stats.json lists them by action dimension."""
    stored = read_json(path.expanduser())
    is_dataset = isinstance(stored, dict) and "action" in stored
    summary = Summary.published(
        stored["action"] if is_dataset else stored,
        Normalizer(range_epsilon=1e-6),
        f"The statistics in {path}",
        READS["q99"],
    )
    length = len(channels) if is_dataset else width
    require(summary.width == length, f"{path} must give `q01` and `q99` as {length} numbers each.")
    require(all(0 <= channel < width for channel in channels), f"model.action_channels must be from 0 to {width - 1}.")
    return summary if is_dataset else summary.columns(list(channels))

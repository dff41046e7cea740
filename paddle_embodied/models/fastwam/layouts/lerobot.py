"""LeRobot's folders of the type `fastwam`, such as `lerobot/fastwam_base`."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from paddle_embodied.backbones.wan_tokens import PATCH, WanSize
from paddle_embodied.core.layouts import Export
from paddle_embodied.layouts.keys import COUNT, Always, Fixed, Key, Section, Table, read_keys, write_keys
from paddle_embodied.layouts.lerobot.layout import LeRobotLayout
from paddle_embodied.layouts.lerobot.reading import SavedPolicy
from paddle_embodied.layouts.lerobot.steps import (
    ABSOLUTE,
    NORMALIZE,
    RELATIVE,
    RENAME,
    TO_BATCH,
    TO_DEVICE,
    UNNORMALIZE,
    Step,
)
from paddle_embodied.layouts.lerobot.writing import NewPolicy, write_tokenizer
from paddle_embodied.layouts.wan import (
    UMT5_TOKENIZER,
    encoder_settings,
    frozen_parts,
    hub_repository,
    location_in,
    tokenizer_location,
    write_encoder,
)
from paddle_embodied.models.fastwam.config import PROMPT, FastWamConfig
from paddle_embodied.nn.flow import TRAIN_STEPS

logger = logging.getLogger(__name__)

_WAN = "Wan-AI/Wan2.2-TI2V-5B-Diffusers"  # LeRobot always takes the VAE from here, and by default the text encoder
# The same encoders, as Wan's authors publish them.
_ORIGINAL_VAE = "Wan-AI/Wan2.2-TI2V-5B/Wan2.2_VAE.pth"
_ORIGINAL_TEXT = "Wan-AI/Wan2.2-TI2V-5B/models_t5_umt5-xxl-enc-bf16.pth"
_TOGGLE = "fastwam_action_toggle_processor"
_IMAGES = "observation.images."

_SIZE = WanSize()
_SHARED_SIZES = (  # both experts have these
    Key("num_layers", "video.layers", _SIZE.layers),
    Key("num_heads", "video.heads", _SIZE.heads),
    Key("attn_head_dim", "video.head_size", _SIZE.head_size),
    Key("text_dim", "video.text_width", _SIZE.text_width),
    Key("freq_dim", "video.time_width", _SIZE.time_width),
)
_EACH_EXPERT: Table = (Fixed("eps", 1e-6, written=True), "action_dim use_gradient_checkpointing fp32_attention")
_VIDEO: Table = (
    *_SHARED_SIZES,
    *_EACH_EXPERT,
    Key("hidden_dim", "video.width", _SIZE.width),
    Key("ffn_dim", "video.mlp", _SIZE.mlp),
    Key("in_dim", "video.in_channels", _SIZE.in_channels),
    Key("out_dim", "video.out_channels", _SIZE.out_channels),
    Fixed("patch_size", [1, PATCH, PATCH], written=True),
    Fixed("seperated_timestep", True, written=True),
    Fixed("video_attention_mask_mode", "first_frame_causal", written=True),
    Fixed("action_conditioned", False, written=True),
    Fixed("fuse_vae_embedding_in_latents", True),
    *(Fixed(key, False) for key in ("has_image_input", "has_image_pos_emb", "has_ref_conv", "add_control_adapter")),
    *(Fixed(key, False) for key in ("require_vae_embedding", "require_clip_embedding")),
    "action_group_causal_mask_mode in_dim_control_adapter",  # for the parts that are off
)
_EXPERT = (
    *_EACH_EXPERT,
    Key("hidden_dim", "expert_width", FastWamConfig.expert_width),
    Key("ffn_dim", "expert_mlp", FastWamConfig.expert_mlp),
    Fixed("use_text_cross_attention", True),
)
_TRAIN_STEPS = Fixed("num_train_timesteps", TRAIN_STEPS, written=True)
_ACTION_SHIFTS = (Key("train_shift", "action_shift", 5.0), Key("infer_shift", "action_inference_shift", 5.0))


class FastWamLayout(LeRobotLayout):
    policy_type = "fastwam"
    before = (RENAME, TO_BATCH, TO_DEVICE, RELATIVE, NORMALIZE)
    after = (UNNORMALIZE, ABSOLUTE, _TOGGLE, TO_DEVICE)
    is_sharded = True
    table = (
        Key("action_horizon", "action_horizon", 32),
        Key("n_action_steps", "replan_steps", 32),
        Key("num_inference_steps", "inference_steps", 10),
        Key("action_video_freq_ratio", "frame_interval", 4, COUNT),
        Key("tokenizer_max_len", "text_tokens", 128),
        Key("prompt_template", "prompt_template", PROMPT),
        Key("toggle_action_dimensions", "toggle_action_dims", []),
        Section("video_dit_config", _VIDEO, is_optional=True),
        # The video's inference shift is not needed, since this variant acts without sampling video.
        Section("video_scheduler", (Key("train_shift", "video_shift", 5.0), "infer_shift", _TRAIN_STEPS), True),
        Section("action_scheduler", (*_ACTION_SHIFTS, _TRAIN_STEPS), is_optional=True),
        Always("mosaic", "row"),
        Fixed("tiled", False),
        "loss freeze_video_expert base_model_id model_id torch_dtype fp32_attention text_encoder_device",
        "load_text_encoder use_gradient_checkpointing mot_checkpoint_mixed_attn return_predicted_video",
        "inference_seed rand_device",  # noise comes from our seed
        "context_len text_cfg_scale negative_prompt",  # LeRobot accepts these, and uses none of them
    )

    def camera_features(self, saved: SavedPolicy) -> Sequence[str]:
        return sorted(saved.cameras)

    def complete(self, saved: SavedPolicy) -> None:
        config, model, folder = saved.config, saved.model, saved.folder
        for key in ("lite_kv_fusion", "retracted_1d_rope", "world_model_only_conditioning"):
            if config.take(key, False):
                raise config.refusal(key, True, "Faster-WAM is another architecture")
        same = [Fixed(key, value) for key, value in write_keys(model, _SHARED_SIZES).items()]
        model |= read_keys(config, [Section("action_dit_config", (*_EXPERT, *same), is_optional=True)])
        config.expect("action_expert_layers", None, model["video"]["layers"])
        shift = config.take("sigma_shift", None) or model["action_inference_shift"]
        model |= {
            "variant": "uncond",
            "scaled_limit": None,
            "clean_prompt": False,
            "action_inference_shift": None if shift == model["action_shift"] else shift,
            "video_frames": (config.take_as("num_video_frames", int, 33) - 1) // model["frame_interval"] + 1,
            "view_size": _view_size(saved),
        }
        saved.read_scaling()
        saved.read_relative_actions()
        model["toggle_action_dims"] = _toggled(saved)
        if saved.robot.action_dim - 1 in model["toggle_action_dims"] and not saved.request.run:
            saved.conventions["gripper"] = "native"
        config.expect("action_dim", saved.robot.action_dim)
        if config.take("proprio_dim", saved.robot.state_dim) is None:
            saved.change_robot(state_dim=0)
            saved.summaries = {kind: own for kind, own in saved.summaries.items() if kind != "state"}
        tokenizer = config.take_as("tokenizer_model_id", str, UMT5_TOKENIZER)
        saved.tokenizer = tokenizer_location(folder, None) or saved.find(tokenizer, "tokenizer*", [UMT5_TOKENIZER])
        text = frozen_parts(saved, config.take_as("text_encoder_model_id", str, _WAN), _WAN)
        config.finish()  # before anything is asked of the hub
        model |= encoder_settings("vae", saved.base, saved.request, f"{_WAN}/vae")
        model |= encoder_settings("text", folder, saved.request, location_in(text, "text_encoder"))

    def write_extras(self, new: NewPolicy) -> None:
        config, robot = new.config, new.robot
        _check_expressible(new)
        new.rename_cameras(_sorted_features(list(new.cameras)))
        new.cameras = dict.fromkeys(new.cameras, config.view_size)
        new.keys["video_dit_config"]["action_dim"] = robot.action_dim
        new.keys["video_scheduler"]["infer_shift"] = config.video_shift
        new.keys["action_scheduler"]["infer_shift"] = config.action_inference_shift or config.action_shift
        new.keys |= _write_frozen_parts(new.export, new.folder) | {
            "dtype": "float32",
            "base_model_id": None,
            "action_dim": robot.action_dim,
            "proprio_dim": robot.state_dim or None,
            "num_video_frames": (config.video_frames - 1) * config.frame_interval + 1,
            "image_size": [config.view_size[0], config.view_size[1] * len(robot.cameras)],
            "context_len": config.text_tokens,
            "loss": {"lambda_video": config.video_loss_weight, "lambda_action": config.action_loss_weight},
            "action_dit_config": write_keys(config, (*_SHARED_SIZES, *_EXPERT)) | {"action_dim": robot.action_dim},
        }
        toggled = config.toggle_action_dims
        new.steps[_TOGGLE] = Step({"toggle_dimensions": toggled}) if toggled else None
        new.write_scaling(config.scaling)
        new.write_relative_actions()


def _toggled(saved: SavedPolicy) -> list[int]:
    """LeRobot runs the stored step, whatever the config says."""
    dims, width = saved.model["toggle_action_dims"], saved.robot.action_dim
    if saved.has_steps:
        dims = saved.steps[_TOGGLE].config.take("toggle_dimensions") if _TOGGLE in saved.steps else []
    if not isinstance(dims, list) or not all(isinstance(dim, int) and -width <= dim < width for dim in dims):
        raise saved.config.refusal("toggle_action_dimensions", dims, f"the action has {width} dimensions")
    return [dim % width for dim in dims]


def _view_size(saved: SavedPolicy) -> tuple[int, int]:
    """LeRobot divides the image's width evenly among the cameras."""
    size, views = saved.config.take("image_size", [224, 448]), max(1, len(saved.robot.cameras))
    is_size = isinstance(size, list) and len(size) == 2 and all(isinstance(side, int) for side in size)
    if not is_size or size[1] % views:
        raise saved.config.refusal("image_size", size, f"it must be a height, and a width that {views} cameras share")
    return size[0], size[1] // views


def _check_expressible(new: NewPolicy) -> None:
    config, robot, state = new.config, new.robot, new.summaries.get("state")
    is_padded = (robot.state_dim, robot.action_dim) != (new.family.width("state"), new.family.width("action"))
    is_clipped = False
    if state is not None and config.scaled_limit is not None and config.scaling != "identity":
        is_clipped = (
            np.abs(state.scale(config.scaling).forward(np.stack([state.min, state.max]))) > config.scaled_limit
        ).any()
    new.refuse(
        {
            f"model.variant={config.variant}": config.samples_video,
            "a dropped camera, which is black here": robot.dropped_cameras,
            f"'{robot.embodiment}', whose state or action is padded to another robot's width": is_padded,
            "a model.action_horizon that does not divide by model.video_frames - 1": config.action_horizon
            % (config.video_frames - 1),
            "a model.video.head_size other than its width over its heads": config.video.head_size
            != config.video.width // config.video.heads,
            f"a model.vae or model.vae_weights other than {_WAN}/vae, its only one": config.vae_weights is None
            or not config.vae.has_wan22_latents,
            "model.scaled_limit, which clips some of this robot's states (null drops it)": is_clipped,
        }
    )


def _sorted_features(features: list[str]) -> list[str]:
    """LeRobot joins the `observation.images.*` in sorted order. Cameras are numbered if that would reorder them."""
    if features == sorted(features) and all(feature.startswith(_IMAGES) for feature in features):
        return features
    return [f"{_IMAGES}{index:02}_{name.rpartition('.')[2]}" for index, name in enumerate(features)]


def _write_frozen_parts(export: Export, folder: Path) -> dict[str, str]:
    """Those that are on the hub are named. The others are copied into the folder, which is then named by its path."""
    config = export.model.config
    tokenizer = hub_repository(config.tokenizer)
    if tokenizer is None:
        write_tokenizer(folder / "tokenizer", export.model.tokenizer, pad_token=0)
    text = hub_repository(config.text_weights, "text_encoder")
    if config.text_weights == _ORIGINAL_TEXT:
        text = _WAN
    if text is None:
        write_encoder("text", export, folder)
    if config.vae_weights not in (_ORIGINAL_VAE, f"{_WAN}/vae"):
        logger.warning(
            f"LeRobot always loads {_WAN}/vae. It acts alike only if {config.vae_weights} is a copy of that."
        )
        write_encoder("vae", export, folder)
    return {
        "tokenizer_model_id": tokenizer or str(export.destination / "tokenizer"),
        "text_encoder_model_id": text or str(export.destination),
    }

"""The transformers folders of X-VLA's authors, such as 2toINF/X-VLA-Pt. The Python files in them are never read."""

from typing import Any

from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Layout, Origin, Published, Request, unscaled
from paddle_embodied.core.sample import UNNAMED, Robot
from paddle_embodied.layouts.keys import Fields, says
from paddle_embodied.layouts.transformers import finish_config
from paddle_embodied.models.xvla.actions import TWO_ARMS
from paddle_embodied.models.xvla.config import DOMAINS
from paddle_embodied.models.xvla.layouts.sizes import read_sizes
from paddle_embodied.models.xvla.processing import IMAGENET_MEAN, IMAGENET_STD

_CONFIG, _IMAGE_CONFIG, _PROCESSOR_CONFIG = "config.json", "preprocessor_config.json", "processor_config.json"
# These are constants of the authors' processor and clients.
_VIEWS, _TEXT_TOKENS, _STEPS = 3, 50, 10
_BICUBIC = 3  # Pillow's number for the filter


class AuthorsLayout(Layout):
    name = "X-VLA"

    def recognises(self, folder: Folder) -> bool:
        return says(folder, "model_type") == "xvla" and says(folder, "florence_config") is not None

    def read(self, folder: Folder, request: Request) -> Origin:
        config = Fields.of(folder, _CONFIG)
        side = _image_size(folder)
        model = read_sizes(config, side)
        mode, real_width, padded_width = _action_space(config)
        model |= {
            "action_mode": mode,
            "action_horizon": config.take("num_actions", 30),
            "max_action_dim": padded_width,
            "max_state_dim": padded_width,
            "use_state": True,
            "scaling": "identity",
            "views": _VIEWS,
            "absent_camera": "keep_slot",
            "resize": "stretch_8bit",
            "text_tokens": _TEXT_TOKENS,
            "inference_steps": _STEPS,
        }
        config.ignore("use_proprio", "soft_prompt_length")  # the authors' network reads neither
        config.ignore("model_type", "auto_map")
        finish_config(config)

        given, domain = request.robot, _requested_domain(request)
        cameras = given.cameras or [f"image{slot}" for slot in range(_VIEWS)]  # as the authors' server names them
        robot = Robot(
            UNNAMED,
            dict.fromkeys(cameras, (side, side)),
            real_width if given.state_dim is None else given.state_dim,
            given.action_dim or real_width,
            given.fps,
            takes_any_size=True,
        )
        missing = {}
        if domain is None:
            missing["robot.embodiment"] = (
                f"the name of the domain that the policy was trained in, one of: {brief(DOMAINS, len(DOMAINS))}. "
                "For another name, also give its number, as model.domains.NAME=NUMBER"
            )
        return Published(
            model,
            tokenizer=folder.location() if folder.has("tokenizer.json") else "facebook/bart-large",
            robots=[robot],
            statistics={UNNAMED: unscaled(robot)},
            robot_settings={UNNAMED: {"slot": domain}},
            missing=missing,
        )


def _requested_domain(request: Request) -> int | None:
    """The folder names no domain: the authors' clients send one with each request."""
    name, listed = request.robot.embodiment or UNNAMED, request.model.get("domains")
    if isinstance(listed, dict) and str(listed.get(name)).isdecimal():
        return int(listed[name])
    return {published.lower(): domain for published, domain in DOMAINS.items()}.get(name.lower())


def _action_space(config: Fields) -> tuple[str, int, int]:
    """The mode, the robot's width and the network's."""
    mode = str(config.take("action_mode", "ee6d")).lower()
    real_width, padded_width = config.take("real_action_dim", 20), config.take("max_action_dim", 20)
    if mode == "auto":
        config.expect("idx_for_delta", [], None)
        config.expect("idx_for_mask_proprio", [], None)
        return mode, real_width, padded_width
    if mode not in TWO_ARMS:
        raise config.refusal("action_mode", mode, f"only auto, {brief(TWO_ARMS)} can be")
    config.ignore("idx_for_delta", "idx_for_mask_proprio")  # only `auto` reads them
    return mode, TWO_ARMS[mode].width, TWO_ARMS[mode].width


def _image_size(folder: Folder) -> int:
    """The side of an image. The folder's CLIP image processor must do what our transforms do."""
    images = _image_settings(folder)
    size: Any = images.take("size")
    if not isinstance(size, dict) or set(size) != {"height", "width"} or size["height"] != size["width"]:
        raise images.refusal("size", size, "it must give an equal height and width")
    for key, needed in (("image_mean", IMAGENET_MEAN), ("image_std", IMAGENET_STD)):
        if (value := images.take(key)) != needed:
            raise images.refusal(key, value, f"only ImageNet's {needed} can be")
    if images.take("do_center_crop", True):
        images.expect("crop_size", size)
    images.expect("image_processor_type", "CLIPImageProcessor", "CLIPImageProcessorFast", "CLIPImageProcessorPil")
    images.expect("resample", _BICUBIC)
    images.expect("rescale_factor", 1 / 255)
    for key in ("do_resize", "do_rescale", "do_normalize"):
        images.expect(key, True)
    images.ignore("crop_size", "do_convert_rgb", "image_seq_length", "auto_map", "processor_class")
    images.ignore("_valid_processor_keys", "feature_extractor_type", "data_format")
    images.finish()
    return size["height"]


def _image_settings(folder: Folder) -> Fields:
    """From release 5 on, transformers saves them inside the processor's file."""
    if folder.has(_PROCESSOR_CONFIG):
        processor = Fields.of(folder, _PROCESSOR_CONFIG)
        nested = processor.take("image_processor", None)
        processor.ignore("auto_map", "processor_class")
        processor.finish()
        if nested is not None:
            return Fields(nested, f"`image_processor` in {processor.where}")
    require(folder.has(_IMAGE_CONFIG), f"{folder} has no {_IMAGE_CONFIG}. Copy it from the model that this came from.")
    return Fields.of(folder, _IMAGE_CONFIG)

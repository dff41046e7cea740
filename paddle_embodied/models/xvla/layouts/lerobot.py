"""LeRobot's folder for X-VLA, such as lerobot/xvla-base."""

from paddle_embodied.core.errors import brief
from paddle_embodied.core.layouts import unscaled
from paddle_embodied.layouts.keys import Conversion, Fixed, Key, checked, read_keys
from paddle_embodied.layouts.lerobot.layout import LeRobotLayout
from paddle_embodied.layouts.lerobot.reading import SavedPolicy
from paddle_embodied.layouts.lerobot.steps import NORMALIZE, RENAME, TO_BATCH, TO_DEVICE, TOKENIZE, UNNORMALIZE, Step
from paddle_embodied.layouts.lerobot.writing import NewPolicy, write_tokenizer
from paddle_embodied.models.xvla.actions import TWO_ARMS
from paddle_embodied.models.xvla.config import DOMAINS
from paddle_embodied.models.xvla.layouts.sizes import read_sizes, written_sizes
from paddle_embodied.models.xvla.processing import BART_PADDING

_TO_FLOAT, _STANDARDISE, _DOMAIN = "xvla_image_to_float", "xvla_imagenet_normalize", "xvla_add_domain_id"
_BART = "facebook/bart-large"
_SECOND_NAME_OF_EMBEDDING = "model.vlm.language_model.shared.weight"
_DOMAIN_KEYS = (
    Key("domain_id", "slot", 0, checked(lambda n: isinstance(n, int) and n >= 0, "a whole number from 0")),
    "device",
)
_PROMPT_KEYS = (
    Key("max_length", "text_tokens", 512),
    Fixed("padding_side", "right"),
    Fixed("padding", "max_length"),
    Fixed("task_key", "task"),
    "truncation",  # here a prompt that is too long is an error
)


class XvlaLayout(LeRobotLayout):
    policy_type = "xvla"
    before = (RENAME, TO_BATCH, TOKENIZE, _TO_FLOAT, _STANDARDISE, _DOMAIN, TO_DEVICE, NORMALIZE)
    after = (UNNORMALIZE, TO_DEVICE)
    anywhere = (_DOMAIN,)
    usual_modes = dict.fromkeys(("VISUAL", "STATE", "ACTION"), "IDENTITY")
    table = (
        Key("action_mode", "action_mode", "ee6d", Conversion(str.lower, demand="text")),
        Key("chunk_size", "action_horizon", 32),
        Key("n_action_steps", "replan_steps", 32),
        Key("num_denoising_steps", "inference_steps", 10),
        Key("use_proprio", "use_state", True),
        Key("max_state_dim", "max_state_dim", 32),
        Key("max_action_dim", "max_action_dim", 20),
        Key("tokenizer_max_length", "text_tokens", 64),
        Fixed("domain_feature_key", None),
        "freeze_vision_encoder freeze_language_encoder train_policy_transformer train_soft_prompts",
    )

    def complete(self, saved: SavedPolicy) -> None:
        config, model = saved.config, saved.model
        # As LeRobot counts on loading: an empty camera counts twice once it has been saved among the features.
        views = max(
            config.take("num_image_views", 0) or 0, len(saved.visual_features) + config.take("empty_cameras", 0)
        )
        model |= read_sizes(config, _image_size(saved)) | {"views": views, "absent_camera": "move_up", "resize": "pad"}
        if model["action_mode"] == "franka_joint7":  # the same as `auto` for seven columns out of twenty
            saved.change_robot(action_dim=7)
            model |= {"action_mode": "auto", "max_action_dim": 20}
        if (mode := model["action_mode"]) not in ("auto", *TWO_ARMS):
            raise config.refusal("action_mode", mode, f"only auto, franka_joint7, {brief(TWO_ARMS)} can be")
        _read_prompt(saved)
        model |= read_keys(saved.steps[_DOMAIN].config, _DOMAIN_KEYS) if _DOMAIN in saved.steps else {"slot": 0}
        for name in {_TO_FLOAT, _STANDARDISE} & set(saved.steps):
            read_keys(saved.steps[name].config, (Fixed("image_keys", None), "validate_range"))
        # lerobot/xvla-libero leaves its images to the steps that LeRobot adds for the LIBERO simulator.
        is_libero = saved.has_steps and _STANDARDISE not in saved.steps
        if (mode, model["slot"]) != ("ee6d", DOMAINS["libero"]):
            saved.required(_STANDARDISE)
        saved.read_scaling()
        has_statistics = any(saved.steps[name].state_file for name in {NORMALIZE, UNNORMALIZE} & set(saved.steps))
        # A fine-tune takes its statistics from the data. Only the two-arm modes have grippers that cannot be scaled.
        is_scaled_later = saved.request.run and saved.request.model.get("action_mode", mode) == "auto"
        is_unscaled = mode == "ee6d" and not has_statistics and not (is_scaled_later and model["scaling"] != "identity")
        if is_unscaled or (is_libero and model["scaling"] == "identity"):
            # LeRobot then scales nothing. Its config's state is the simulator's, and the policy is given two poses.
            if saved.request.robot.state_dim is None:
                saved.change_robot(state_dim=TWO_ARMS[mode].width)
            model["scaling"], saved.summaries = "identity", unscaled(saved.robot)

    def write_extras(self, new: NewPolicy) -> None:
        family, config, robot = new.family, new.config, new.robot
        side, mode, state_width = config.vision.image_size, config.action_mode, family.width("state")
        active = list(robot.active_cameras)
        new.refuse(
            {
                f"model.resize={config.resize}: LeRobot only pads frames (model.resize=pad)": config.resize != "pad"
                and any(tuple(size) != (side, side) for size in new.cameras.values()),
                f"the empty slot of {brief(robot.dropped_cameras)} before another camera": config.absent_camera
                == "keep_slot"
                and active != list(robot.cameras)[: len(active)],
                "relative actions for X-VLA (model.relative_action_dims)": config.relative_action_dims,
                "a robot without a state in a model that takes one (model.use_state)": state_width
                and not new.has_state,
                f"model.action_mode={mode} with a state narrower than both arms": any(
                    column >= state_width for column in family.space.binary_columns
                ),
                f"model.scaling={config.scaling} for one arm in the mode {mode}": mode != "auto"
                and config.scaling != "identity"
                and robot.action_dim < family.space.width,
            }
        )
        write_tokenizer(new.folder / "tokenizer", family.tokenizer, pad_token=BART_PADDING)
        new.keys |= written_sizes(config) | {
            "use_proprio": state_width > 0,
            "num_image_views": family.views,
            "resize_imgs_with_padding": [side, side],
        }
        new.steps |= {
            _TO_FLOAT: Step({"image_keys": None, "validate_range": True}),
            _STANDARDISE: Step({"image_keys": None}),
            _DOMAIN: Step({"domain_id": new.embodiment.slot}),
        }
        new.write_prompt(config.text_tokens)
        new.write_scaling(config.scaling)
        del new.tensors[_SECOND_NAME_OF_EMBEDDING]


def _image_size(saved: SavedPolicy) -> int:
    """Without a size to resize to, the network takes frames at the cameras' own size."""
    stated = saved.config.take("resize_imgs_with_padding", None)
    sides = {side for size in ([stated] if stated else saved.robot.cameras.values()) for side in size}
    if len(sides) != 1:
        raise saved.config.refusal("resize_imgs_with_padding", stated, "the images must be squares of one size")
    return sides.pop()


def _read_prompt(saved: SavedPolicy) -> None:
    """LeRobot obeys the saved step, from which the config may differ."""
    config, step = saved.config, saved.required(TOKENIZE)
    if saved.has_steps:
        config.ignore("tokenizer_padding_side", "pad_language_to")
        saved.model |= read_keys(step, _PROMPT_KEYS)
    read_keys(config, (Fixed("tokenizer_padding_side", "right"), Fixed("pad_language_to", "max_length")))
    saved.read_tokenizer(step, config.take("tokenizer_name", _BART), [_BART])

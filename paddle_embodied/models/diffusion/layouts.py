"""LeRobot's Diffusion Policy folder."""

import numbers

import numpy as np

from paddle_embodied.backbones.resnet_size import feature_grid
from paddle_embodied.core.weights import LazyTensor
from paddle_embodied.layouts.keys import COUNT, Always, Conversion, Key, checked, read_keys, renamed
from paddle_embodied.layouts.lerobot.reading import SavedPolicy
from paddle_embodied.layouts.lerobot.writing import NewPolicy
from paddle_embodied.models._visuomotor.config import Size
from paddle_embodied.models._visuomotor.layout import SHARED_KEYS, VisuomotorLayout
from paddle_embodied.models.diffusion.processing import keypoint_grid

_SIZE = checked(lambda size: size is None or [int(side) for side in size] == [size[0], size[-1]], "two whole numbers")
_NORM = Conversion(lambda is_group: "group" if is_group else "batch", lambda norm: norm == "group")
_BETAS = renamed(cosine="squaredcos_cap_v2", linear="linear", scaled_linear="scaled_linear")
_CROP_RATIO = Key("crop_ratio", "ratio", 1.0, checked(lambda ratio: 0 < ratio <= 1, "above 0 and at most 1"))


class DiffusionLayout(VisuomotorLayout):
    policy_type = "diffusion"
    usual_modes = {"VISUAL": "MEAN_STD", "STATE": "MIN_MAX", "ACTION": "MIN_MAX"}
    table = (
        *SHARED_KEYS,
        Key("n_obs_steps", "observation_steps", 2, COUNT),
        Key("horizon", "action_horizon", 64, COUNT),
        Key("n_action_steps", "replan_steps", 32),
        Key("drop_n_last_frames", "drop_last_steps", 7),
        Key("resize_shape", "image_size", None, _SIZE),
        Key("crop_shape", "crop", None, _SIZE),
        Key("crop_is_random", "random_crop", True),
        Key("use_group_norm", "resnet_norm", False, _NORM),
        Key("use_separate_rgb_encoder_per_camera", "separate_encoders", True),
        Key("spatial_softmax_num_keypoints", "keypoints", 32),
        Key("down_dims", "widths", [512, 1024, 2048]),
        Key("kernel_size", "kernel", 5),
        Key("n_groups", "groups", 8),
        Key("diffusion_step_embed_dim", "time_width", 128),
        Key("use_film_scale_modulation", "film_scale", True),
        Key("noise_scheduler_type", "noise.sampler", "DDPM", renamed(ddpm="DDPM", ddim="DDIM")),
        Key("num_train_timesteps", "noise.levels", 100),
        Key("beta_schedule", "noise.betas", "squaredcos_cap_v2", _BETAS),
        Key("prediction_type", "noise.predicts", "epsilon", renamed(noise="epsilon", actions="sample")),
        Key("clip_sample_range", "noise.clip", 1.0, Conversion(write=lambda limit: limit or 1.0)),
        Key("num_inference_steps", "inference_steps", None),
        Key("do_mask_loss_for_padding", "mask_padding", False),
        Always("mlp", None),
        Always("noise.spacing", "leading"),
        Always("noise.temperature", 1.0),
    )

    def complete(self, saved: SavedPolicy) -> None:
        super().complete(saved)
        model, noise, config = saved.model, saved.model["noise"], saved.config
        model["inference_steps"] = model["inference_steps"] or noise["levels"]
        noise["beta_range"] = [
            config.take_as("beta_start", numbers.Real, 1e-4),
            config.take_as("beta_end", numbers.Real, 0.02),
        ]
        if not config.take("clip_sample", True):
            noise["clip"] = None
        ratio = read_keys(config, [_CROP_RATIO])["ratio"]
        if model["image_size"]:  # LeRobot then ignores `crop_shape`
            model["crop"] = [int(side * ratio) for side in model["image_size"]] if ratio < 1 else None

    def write_extras(self, new: NewPolicy) -> None:
        config, noise = new.config, new.config.noise
        ratio = _crop_ratio(config.image_size, config.crop) if config.image_size and config.crop else 1.0
        new.refuse(
            {
                "model.noise.predicts=velocity": noise.predicts == "velocity",
                "a model.crop that is not one share of both sides of model.image_size": ratio is None,
                "cameras of different sizes": len(set(new.cameras.values())) > 1,
                "a camera that was dropped in fine-tuning": new.robot.dropped_cameras,
            }
        )
        super().write_extras(new)
        new.keys |= {"beta_start": noise.beta_range[0], "beta_end": noise.beta_range[1]}
        new.keys |= {"clip_sample": noise.clip is not None, "crop_ratio": ratio}
        for name in [name for name in new.tensors if name.endswith(".pool.nets.bias")]:
            grid = keypoint_grid(*feature_grid(new.family.view_sizes(new.robot)[0]))
            new.tensors[name.replace("nets.bias", "pos_grid")] = LazyTensor.of(grid)


def _crop_ratio(size: Size, crop: Size) -> float | None:
    """One that LeRobot rounds down to this crop."""
    least, most = np.divide(crop, size).max(), np.divide(np.add(crop, 1), size).min()
    return min(1.0, float(least + most) / 2) if least < most else None

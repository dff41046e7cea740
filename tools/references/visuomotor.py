"""Has LeRobot save small ACT and Diffusion policies, load them again, take a gradient and act for an episode.

Only its draws of noise are replaced. With LeRobot 0.3.3 on the path, it writes that release's folders instead.
Given folders, it checks those exports: `visuomotor.py EXPORT`, with our own actions in EXPORT.npy.
"""

import importlib.metadata
import itertools
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from common import lerobot_features, shapes, store
from lerobot.configs.policies import PreTrainedConfig
from lerobot.configs.types import NormalizationMode, PolicyFeature
from lerobot.policies import factory
from safetensors.torch import load_file

from unittests.models import visuomotor_cases as cases
from unittests.models.visuomotor_cases import HAND, TOP
from unittests.named_values import named_rng, normal

IS_OLD = importlib.metadata.version("lerobot") < "0.4"  # its statistics are among the weights
MARGIN = 1e-5  # of a layer's deviation
ACT = {"chunk_size": 6, "dim_model": 32, "n_heads": 2, "dim_feedforward": 48, "latent_dim": 4, "dropout": 0.0}
ACT |= {"n_encoder_layers": 2, "n_vae_encoder_layers": 2, "n_action_steps": 4}
UNET = {"horizon": 8, "n_action_steps": 3, "down_dims": (16, 32), "n_groups": 4, "diffusion_step_embed_dim": 12}
UNET |= {"spatial_softmax_num_keypoints": 5, "crop_is_random": False}
MODES = {"VISUAL": NormalizationMode.IDENTITY} | dict.fromkeys(("STATE", "ENV"), NormalizationMode.MIN_MAX)
# Name -> its cameras, the width of its environment state, and its settings.
CASES = {
    "act/cameras": ({TOP: (40, 70), HAND: (36, 33)}, 0, ACT),
    "act/ensemble": (
        {TOP: (33, 30)},
        3,
        ACT
        | {"vision_backbone": "resnet50", "temporal_ensemble_coeff": 0.3, "n_action_steps": 1, "use_vae": False}
        | {"pre_norm": True, "feedforward_activation": "gelu", "n_decoder_layers": 2},
    ),
    "diffusion/cameras": (
        dict.fromkeys((TOP, HAND), (60, 64)),
        3,
        UNET
        | {"resize_shape": (38, 44), "crop_ratio": 0.9, "num_inference_steps": 7, "do_mask_loss_for_padding": True},
    ),
    "diffusion/shared": (
        dict.fromkeys((TOP, HAND), (35, 43)),
        0,
        UNET
        | {"use_separate_rgb_encoder_per_camera": False, "use_group_norm": True, "crop_shape": (30, 36)}
        | {"noise_scheduler_type": "DDIM", "prediction_type": "sample", "num_inference_steps": 4, "clip_sample": False}
        | {"beta_schedule": "scaled_linear", "use_film_scale_modulation": False, "kernel_size": 3},
    ),
    "diffusion/keypoints": (
        {},
        16,
        UNET
        | {"down_dims": (16, 32, 48), "n_obs_steps": 3, "num_train_timesteps": 20, "beta_schedule": "linear"}
        | {"noise_scheduler_type": "DDIM", "normalization_mapping": MODES | {"ACTION": NormalizationMode.MEAN_STD}},
    ),
}
OLD_CASES = {
    "act/old": ({TOP: (40, 48)}, 0, ACT),
    "diffusion/old": ({TOP: (40, 48)}, 0, UNET | {"crop_shape": (36, 36), "num_inference_steps": 5}),
}


def input_shapes(config: PreTrainedConfig) -> dict[str, tuple[int, ...]]:
    return {key: tuple(feature.shape) for key, feature in config.input_features.items()}


def as_tensors(features: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    tensors = {key: torch.from_numpy(values) for key, values in features.items()}
    return {key: x.movedim(-1, -3) / 255 if x.dtype == torch.uint8 else x for key, x in tensors.items()}


def statistics_of(config: PreTrainedConfig) -> dict[str, dict[str, torch.Tensor]]:
    """Each camera has its own, as without `use_imagenet_stats`."""
    found = {}
    for key, feature in (config.input_features | config.output_features).items():
        is_image = len(feature.shape) == 3
        rows = named_rng(key).random((20, 3, 1, 1)) if is_image else 0.3 + normal(key, 50, *feature.shape)
        figures = {"mean": rows.mean(0), "std": rows.std(0), "min": rows.min(0), "max": rows.max(0)}
        found[key] = {name: torch.tensor(values, dtype=torch.float32) for name, values in figures.items()}
    return found


def load(folder: Path) -> tuple:
    """The policy and its two processors. Every tensor of either side is accounted for."""
    config = PreTrainedConfig.from_pretrained(folder)
    policy = factory.get_policy_class(config.type).from_pretrained(folder, strict=True)
    stored, built = load_file(folder / "model.safetensors"), type(policy)(config)
    for name, buffer in built.named_buffers():
        if name.endswith(("pos_grid", "pos_enc")):
            torch.testing.assert_close(stored[name], buffer, atol=1e-6, rtol=0)
    if IS_OLD:
        return policy, dict, torch.clone
    return policy, *factory.make_pre_post_processors(config, pretrained_path=folder)


def episode(folder: Path) -> np.ndarray:
    policy, before, after = load(folder)
    actions = []
    for step in range(cases.STEPS):
        draws = itertools.count()

        def randn(size: tuple, step: int = step, draws: itertools.count = draws, **_: object) -> torch.Tensor:
            return torch.from_numpy(cases.noise_of(step, next(draws), *size))

        batch = before(as_tensors(cases.features_of(f"step {step}", input_shapes(policy.config), 1)))
        with patch.object(torch, "randn", randn):
            actions.append(after(policy.select_action(batch))[0].numpy())
    return np.stack(actions)


def training_pass(folder: Path) -> tuple[dict, str]:
    """Rounding decides the gradient of a ReLU whose input is all but 0, so it takes the first batch that has none."""
    policy, before, _ = load(folder)
    config, margins = policy.config, []
    start = {name: tensor.clone() for name, tensor in policy.state_dict().items()}
    for name, layer in policy.named_modules():
        if isinstance(layer, torch.nn.ReLU):
            layer.register_forward_pre_hook(lambda _, x: margins.append((x[0].abs().min() / x[0].std()).item()))
        elif name.endswith("linear1"):
            layer.register_forward_hook(lambda _, __, y: margins.append((y.abs().min() / y.std()).item()))
    is_act, sizes = config.type == "act", input_shapes(config)
    if resized := getattr(config, "resize_shape", None):  # our resizing rounds to 1/256 of a grey level
        sizes |= dict.fromkeys(config.image_features, (3, *resized))
    for name in (f"batch {index}" for index in itertools.count()):
        margins.clear()
        policy.train().load_state_dict(start)
        actions, is_real = cases.targets_of(name, len(config.action_delta_indices), config.action_feature.shape[0])
        features = cases.features_of(name, sizes, cases.SAMPLES, *([] if is_act else [config.n_obs_steps]))
        batch = before(as_tensors(features | {"action": actions})) | {"action_is_pad": torch.from_numpy(~is_real)}
        with (
            patch.object(torch, "randn", lambda size, **_: torch.from_numpy(normal("noise", *size))),
            patch.object(torch, "randn_like", lambda x: torch.from_numpy(normal("noise", *x.shape))),
            patch.object(torch, "randint", lambda **_: torch.tensor(cases.LEVELS)),
        ):
            loss = policy(batch)[0]
        if min(margins, default=1) > MARGIN:
            break
    loss.backward()
    arrays = {f"grad/{key}": cases.thinned(item.grad.numpy()) for key, item in policy.named_parameters()}
    moved = {key: item for key, item in policy.state_dict().items() if "running" in key and not item.equal(start[key])}
    return {
        "loss": loss,
        **arrays,
        **{f"after/{key}": cases.thinned(item.numpy()) for key, item in moved.items()},
    }, name


def write(name: str, cameras: dict[str, tuple[int, int]], environment: int, settings: dict, scratch: Path) -> None:
    kind, features = name.partition("/")[0], lerobot_features(list(cameras), (), 5, 4, environment)
    inputs = features["input_features"]
    inputs |= {camera: PolicyFeature(inputs[camera].type, (3, *size)) for camera, size in cameras.items()}
    config = factory.make_policy_config(kind, **features, **settings, pretrained_backbone_weights=None)
    statistics = statistics_of(config)
    policy = factory.get_policy_class(kind)(config, dataset_stats=statistics)
    kept = {}
    for key, tensor in policy.state_dict().items():
        if key.endswith(("pos_grid", "pos_enc", "num_batches_tracked")) or ".buffer_" in key:
            kept[f"kept/{key}"] = tensor
        else:
            tensor.copy_(torch.from_numpy(cases.weight_named(key, tensor.shape)))
    policy.save_pretrained(scratch)
    for pipeline in () if IS_OLD else factory.make_pre_post_processors(config, dataset_stats=statistics):
        pipeline.save_pretrained(scratch)
    trained, batch = ({}, None) if IS_OLD else training_pass(scratch)
    store(name.replace("/", "_"), kept | trained | {"actions": episode(scratch)}, shapes=shapes(policy), batch=batch)
    shutil.rmtree(cases.PUBLISHED / name, ignore_errors=True)
    shutil.copytree(scratch, cases.PUBLISHED / name, ignore=shutil.ignore_patterns("model.safetensors"))


if __name__ == "__main__":
    for export in map(Path, sys.argv[1:]):
        error = np.abs(episode(export) - np.load(export.with_suffix(".npy"))).max()
        print(f"{export.name}: every tensor was loaded, and the actions differ from ours by at most {error:.1e}")
        assert error <= 1e-4
    for name, case in ({} if sys.argv[1:] else OLD_CASES if IS_OLD else CASES).items():
        with tempfile.TemporaryDirectory() as folder:
            write(name, *case, Path(folder))

"""Trains tiny π0.5 and π0 policies, exports them, and has LeRobot's and openpi's own loaders act on the exports.

    python tools/references/pi05_exports.py "$(bash tools/references/setup_env.sh)" [OPENPI_PYTHON]

Unlike its neighbours, it runs in the package's environment. setup_openpi_env.sh prints OPENPI_PYTHON.
"""

import dataclasses
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from paddle_embodied import api, load_config, load_policy, train  # noqa: E402
from unittests.models import pi05_robots as robots  # noqa: E402
from unittests.paligemma_tokenizer import write_tokenizer  # noqa: E402

CAMERAS = {
    "observation.images.front": (48, 64),
    "observation.images.left": (64, 40),
    "observation.images.right": (32, 32),
}
AS_OPENPI = [
    "model.vision.image_size=224",
    "model.max_action_dim=32",
    "model.resize_method=bilinear_8bit",
    "model.float32_times=true",
]
PI0_AS_OPENPI = [*AS_OPENPI, "model.max_state_dim=32", "model.prompt_format=openpi"]
ALOHA = ["model.action_horizon=50", "model.adapt_to_pi=true", "model.relative_action_dims=[0,1,2,3,4,5,7,8,9,10,11,12]"]
# Name -> layout, cameras, state and action widths, and settings. An openpi case has the name of its config there.
CASES = {
    "quantiles": ("lerobot", 2, 8, 7, []),
    "relative_lora": ("lerobot", 3, 8, 7, ["model.relative_action_dims=[0,3,4]", "training.use_lora=true"]),
    "mean_std": ("lerobot", 1, 6, 6, ["model.scaling=mean_std", "model.max_action_dim=32", "model.inference_steps=3"]),
    "stateless": ("lerobot", 2, 8, 7, ["model.scaling=min_max", "model.state_in_prompt=false"]),
    "pi0_relative_lora": ("lerobot", 3, 8, 7, ["model.relative_action_dims=[0,3,4]", "training.use_lora=true"]),
    "pi0_quantiles": ("lerobot", 1, 6, 6, ["model.scaling=q99", "model.max_state_dim=32", "model.rtc.schedule=exp"]),
    "pi05_libero": ("openpi", 2, 8, 7, [*AS_OPENPI, "model.state_in_prompt=false", "model.prompt_format=openpi"]),
    "pi05_droid": ("openpi", 2, 8, 8, [*AS_OPENPI, "model.action_horizon=15", "model.scaling=mean_std"]),
    "pi05_aloha": ("openpi", 3, 14, 14, [*AS_OPENPI, *ALOHA]),
    "pi0_droid": ("openpi", 2, 8, 8, [*PI0_AS_OPENPI, "model.scaling=q99"]),
    "pi0_aloha": ("openpi", 3, 14, 14, [*PI0_AS_OPENPI, *ALOHA]),
}


def export_case(folder: Path, tokenizer: Path) -> None:
    """Leaves the export in the folder, and beside it our own policy's actions."""
    layout, camera_count, state_dim, action_dim, settings = CASES[folder.name]
    data, run = folder.with_suffix(".data"), folder.with_suffix(".run")
    states = robots.write_dataset(data, dict(list(CAMERAS.items())[:camera_count]), state_dim, action_dim)
    settings = [*settings, f"model.tokenizer={tokenizer}"]
    model = "pi0_tiny" if folder.name.startswith("pi0_") else "pi05_tiny"
    train(load_config(model, *settings, dataset_path=data, output_dir=run, train_iters=10))
    api.export(run, folder, layout)
    policy = load_policy(run)
    family = policy.family
    noise_shape = (family.config.action_horizon, family.width("action"))
    cameras, act = family.robots["arm"].cameras, robots.acting(policy)
    robots.record(
        folder.with_suffix(".json"), cameras, states, act, noise_shape, sizes=dataclasses.asdict(family.config)
    )


def main() -> None:
    loaders = {"lerobot": [sys.argv[1], HERE / "pi05_folder.py"]}
    if len(sys.argv) > 2:
        loaders["openpi"] = [sys.argv[2], HERE / "pi05_openpi.py"]
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = write_tokenizer(Path(scratch) / "tokenizer", rows=2048)
        for layout, command in loaders.items():
            folders = [Path(scratch) / name for name, case in CASES.items() if case[0] == layout]
            for folder in folders:
                export_case(folder, tokenizer)
            subprocess.run([*command, *folders], check=True)


if __name__ == "__main__":
    main()

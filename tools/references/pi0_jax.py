"""Has openpi's JAX code save a tiny π0 with LoRA adapters as its trainer does, load it, and act on raw observations.

It runs in the environment of setup_openpi_env.sh. The size constants are patched, and the cast to bfloat16 is off.
"""

import dataclasses
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import pi05_cases as cases
import pi05_openpi  # first, since it stands in for a module that openpi imports

# isort: split
import jax
import jax.numpy as jnp
from flax import nnx
from openpi.models import gemma, lora, model, siglip
from openpi.policies.policy_config import create_trained_policy
from openpi.shared import normalize
from openpi.training import checkpoints
from openpi.training.config import get_config

from unittests.models.pi05_robots import record, robot_rows
from unittests.named_values import normal

RUN, STEP = cases.PUBLISHED / "pi0" / "jax", 29999
ROBOT = pi05_openpi.ROBOTS["libero"]
VISION = {"width": 16, "depth": 2, "mlp_dim": 24, "num_heads": 2, "patch_size": (14, 14)}
# Unlike in openpi's configs, alpha is not the rank: the scales are 2 and 0.5.
ADAPTERS = {"gemma_2b": lora.LoRAConfig(rank=2, alpha=4.0), "gemma_300m": lora.LoRAConfig(rank=4, alpha=2.0)}


def variant(name: str) -> gemma.Config:
    name = name.removesuffix("_lora")
    sizes = cases.TINY | {"language": cases.TINY["language"] | {"layers": 3, "heads": 4, "key_heads": 2}}
    return gemma.Config(*cases.gemma_sizes(sizes)[name], lora_configs=dict.fromkeys(("attn", "ffn"), ADAPTERS[name]))


def randomised(path: tuple, array: jax.Array) -> jax.Array:
    """In bfloat16, as the trainer keeps frozen weights."""
    name = jax.tree_util.keystr(path)
    spread = 0.03 if "['embedding']" in name else 0.2
    is_gain = "img" in name and "scale" in name
    return jnp.asarray(is_gain + spread * normal(name, *array.shape), jnp.bfloat16)


def main() -> None:
    config = get_config("pi0_libero_low_mem_finetune")
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, dtype="float32"))
    shapes = nnx.state(nnx.eval_shape(config.model.create, jax.random.key(0)))
    states, actions = robot_rows("state", ROBOT.state_dim), robot_rows("action", ROBOT.action_dim)
    figures = {"state": pi05_openpi.statistics(states, 0), "actions": pi05_openpi.statistics(actions, 0)}
    manager, _ = checkpoints.initialize_checkpoint_dir(RUN, keep_period=None, overwrite=True, resume=False)
    items = {
        "assets": lambda folder: normalize.save(folder / ROBOT.asset, figures),
        "params": {"params": jax.tree_util.tree_map_with_path(randomised, shapes)},
        "train_state": {"step": STEP},
    }
    manager.save(STEP, items)
    manager.wait_until_finished()
    shutil.rmtree(RUN / str(STEP) / "train_state")
    restored = model.restore_params(RUN / str(STEP) / "params", dtype=jnp.float32)
    with patch.object(model, "restore_params", return_value=restored):
        policy = create_trained_policy(config, RUN / str(STEP))

    def act(frames: dict, state: object, prompt: str, noise: object) -> object:
        return policy.infer(ROBOT.message(list(frames.values()), state) | {"prompt": prompt}, noise=noise)["actions"]

    record(
        RUN.with_suffix(".json"), dict(zip(ROBOT.cameras, [(256, 256), (270, 480)], strict=True)), states, act, (50, 32)
    )


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.multiple(gemma, get_config=variant, PALIGEMMA_VOCAB_SIZE=cases.TINY["vocab_size"]),
        patch.object(siglip, "decode_variant", lambda name: VISION),
    ):
        pi05_openpi.install_tokenizer(Path(scratch), cases.TINY["vocab_size"])
        main()

"""Has LeRobot 0.3.3 write a tiny π0, load it again, and act. Release 0.4 replaced that port with openpi's.

lerobot_releases.sh runs it: `write` with transformers 4.51, whose tensor names older folders have, and then `act` with
4.57, since the release cannot compute with 4.51. The size constants are patched, and its casts to bfloat16 are off.
"""

import contextlib
import functools
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock, patch

import numpy as np
import pi05_cases as cases
import torch
from common import lerobot_features
from transformers import PreTrainedTokenizerFast

from unittests.models.pi05_robots import record, robot_rows
from unittests.paligemma_tokenizer import write_tokenizer

sys.modules["pytest"] = MagicMock()  # the release imports it by mistake

from lerobot.policies.pi0 import modeling_pi0, paligemma_with_expert  # noqa: E402
from lerobot.policies.pi0.configuration_pi0 import PI0Config  # noqa: E402

FOLDER = cases.PUBLISHED / "pi0" / "lerobot_0_3"
CAMERAS = {"observation.images.top": (84, 112), "observation.images.hand": (112, 56)}
STATES = robot_rows("state", 8)


def smaller(make: type, **settings: object) -> object:
    config, vision = make(**settings), cases.TINY["vision"]
    vlm, tower = config.paligemma_config, config.paligemma_config.vision_config
    names = ("hidden_size", "num_hidden_layers", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    for gemma, sizes in zip(
        (vlm.text_config, config.gemma_expert_config), cases.gemma_sizes(cases.TINY).values(), strict=True
    ):
        gemma.update(dict(zip((*names, "head_dim"), sizes, strict=True)) | {"vocab_size": cases.TINY["vocab_size"]})
    tower.update(dict(zip(names, (vision[key] for key in ("width", "layers", "mlp", "heads")), strict=False)))
    tower.image_size, tower.projection_dim = 56, vlm.text_config.hidden_size
    return config


def write() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    sizes = {"resize_imgs_with_padding": (56, 56), "proj_width": cases.TINY["expert_width"]}
    config = PI0Config(chunk_size=8, n_action_steps=6, **sizes, **lerobot_features(list(CAMERAS), (84, 112), 8, 7))
    rows = {"observation.state": torch.from_numpy(STATES), "action": torch.from_numpy(robot_rows("action", 7))}
    policy = modeling_pi0.PI0Policy(
        config, {key: {"mean": own.mean(0), "std": own.std(0)} for key, own in rows.items()}
    )
    cases.randomise_in_bfloat16(policy.model)
    policy.save_pretrained(FOLDER)


def record_actions() -> None:
    policy = modeling_pi0.PI0Policy.from_pretrained(FOLDER, strict=True).float()
    config = policy.config
    with patch.object(torch, "bfloat16", torch.float32):

        def act(frames: dict, state: np.ndarray, prompt: str, noise: np.ndarray) -> np.ndarray:
            batch = {name: torch.from_numpy(frame).permute(2, 0, 1)[None] / 255 for name, frame in frames.items()}
            batch |= {"observation.state": torch.from_numpy(state)[None], "task": [prompt]}
            start = torch.from_numpy(noise)[None]
            return torch.cat([policy.select_action(batch, start) for _ in range(config.n_action_steps)]).numpy()

        record(FOLDER.with_suffix(".json"), CAMERAS, STATES, act, (config.n_action_steps, config.max_action_dim))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as patches:
        file = write_tokenizer(Path(scratch), cases.TINY["vocab_size"]) / "tokenizer.json"
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(file), pad_token="<pad>")
        patches.enter_context(patch.object(modeling_pi0.AutoTokenizer, "from_pretrained", return_value=tokenizer))
        make = functools.partial(smaller, paligemma_with_expert.PaliGemmaWithExpertConfig)
        patches.enter_context(patch.object(modeling_pi0, "PaliGemmaWithExpertConfig", make))
        {"write": write, "act": record_actions}[sys.argv[1]]()

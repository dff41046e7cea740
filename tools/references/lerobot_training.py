"""LeRobot opens each of the folders that are named, reads what we read, and takes a training step on it."""

import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.configs.default import DatasetConfig
from lerobot.configs.train import TrainPipelineConfig
from lerobot.datasets.factory import make_dataset
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.factory import make_policy, make_pre_post_processors

SMALL = {"chunk_size": 3, "n_action_steps": 3, "dim_model": 32, "n_heads": 2, "dim_feedforward": 32, "use_vae": False}


def train_on(folder: Path) -> None:
    policy_config = ACTConfig(**SMALL, n_encoder_layers=1, pretrained_backbone_weights=None, device="cpu")
    dataset = make_dataset(TrainPipelineConfig(DatasetConfig("local/data", root=str(folder)), policy=policy_config))
    items = [dataset[0], dataset[len(dataset) - 1]]
    if (ours := folder.with_suffix(".npz")).exists():  # the last step, as our reader gives it from the original
        for key, wanted in np.load(ours).items():
            found = items[1][key].numpy()
            if key in dataset.meta.camera_keys:
                found = found.transpose(1, 2, 0) * (1 if found.dtype == np.uint8 else 255)
                assert np.abs(found - wanted.astype(float)).mean() < 3, (folder, key)  # some were encoded again
            else:
                np.testing.assert_array_equal(found[0] if key == "action" else found, wanted)
    batch = torch.utils.data.default_collate(items)
    batch |= {key: batch[key] / 255 for key in dataset.meta.camera_keys if batch[key].dtype == torch.uint8}
    # LeRobot reads any column of one dimension as scalars, also in its own datasets, and its policies want vectors.
    single = [key for key in ("observation.state", "action") if tuple(dataset.features[key]["shape"]) == (1,)]
    batch |= {key: batch[key][..., None] for key in single}
    policy = make_policy(policy_config, ds_meta=dataset.meta).train()
    loss = policy(make_pre_post_processors(policy_config, dataset_stats=dataset.meta.stats)[0](batch))[0]
    loss.backward()
    assert torch.isfinite(loss), folder
    print(f"{folder.name}: {dataset.num_episodes} episodes, {len(dataset)} frames, loss {loss:.3f}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        train_on(Path(name))

"""Stores a sample of each of our formats, which every later release must open. Run it once for a new format version:

    python -m unittests.formats.store unittests/formats/v3

Never store a released version again. Its files stand for those on users' disks.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from paddle_embodied import load_policy
from paddle_embodied.checkpoint.reading import checksum, manifest_checksum
from paddle_embodied.core.files import read_json, write_json
from unittests.named_values import pixels
from unittests.packing.cases import sample, write_image, write_rows
from unittests.training.runs import metrics

# The config travels with the files, since the shipped ones may change.
CONFIG = """
model:
  model_type: fastwam
  video: {layers: 1, width: 8, heads: 1, head_size: 8, mlp: 8, in_channels: 2, out_channels: 2,
          text_width: 4, time_width: 4}
  expert_width: 8
  expert_mlp: 8
  vae: {channels: 2, width: 2, decoder_width: 2, blocks: 1}
  text: {layers: 1, width: 4, heads: 1, head_size: 4, mlp: 4, vocab_size: 512}
  view_size: [32, 32]
  video_frames: 5
  action_horizon: 4
  inference_steps: 2
data:
  feature_cache: features
  dummy: {cameras: 1, image_size: [32, 32], state_dim: 3, action_dim: 2, episode_frames: [5, 5]}
training:
  dataset_format: dummy
  num_samples: 5
  output_dir: run
  train_iters: 4
  save_interval: 2
  global_batch_size: 2
  lr_base: 1e-2
  lr_warmup_iters: 0
  ema_decay: 0.5
  use_lora: true  # so that the checkpoint refers to frozen weights
  lora_r: 1
  num_workers: 0
  visualdl: false
"""


def actions_of(source):
    images = {"observation.images.camera_0": pixels("camera", 32, 32, 3)}
    return load_policy(source).infer({"images": images, "state": np.zeros(3), "prompt": "open the drawer"})["actions"]


def command(line):
    subprocess.run([sys.executable, "-m", "paddle_embodied", *line.split()], check=True, timeout=600)


def make_paths_relative(checkpoint):
    """A run records absolute paths, which no other checkout has."""
    for file in (Path("run/run.json"), checkpoint / "run_config.json"):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
    manifest = read_json(checkpoint / "manifest.json")
    manifest["files"]["run_config.json"] = checksum(checkpoint / "run_config.json")
    write_json(checkpoint / "manifest.json", manifest | {"checksum": manifest_checksum(manifest)})


def store_run():
    Path("config.yaml").write_text(CONFIG.lstrip())
    command("precompute -c config.yaml")
    command("train -c config.yaml --nproc 2 --sharding-stage 3")
    losses = [row["loss"] for row in metrics("run")]
    shutil.rmtree("run/checkpoints/step_4")
    for path in Path("run").iterdir():
        if path.is_file() and path.name != "run.json":
            path.unlink()
    make_paths_relative(Path("run/checkpoints/step_2"))
    command("export run --out export")
    Path("expected.json").write_text(json.dumps({"losses": losses, "actions": actions_of("run").tolist()}) + "\n")


def store_packs():
    write_image(Path("page.png"), 30, 70)
    write_rows(Path("rows.jsonl"), [sample("<image>\nRead it.", "word " * n, images=["page.png"]) for n in range(1, 7)])
    Path("list.txt").write_text("rows.jsonl\n")
    command("pack --model-path builtin --input-list list.txt --output packs.jsonl --pack-length 400")
    packs = Path("packs.jsonl")
    packs.write_text(packs.read_text().replace(f"{Path.cwd()}/", ""))  # so that the image is found in any checkout
    for name in ("rows.jsonl", "list.txt"):
        os.remove(name)


if __name__ == "__main__":
    os.mkdir(sys.argv[1])
    os.chdir(sys.argv[1])
    store_run()
    store_packs()

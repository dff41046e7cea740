"""Compares the memory that `train --dry-run` predicts with what each `_bench` size takes. Linux only, about 4 minutes.

    python tools/benchmarks/dry_run.py [FAMILY ...]

The measure is one process's peak over four steps, less its level after a tiny run of the same family.
"""

import subprocess
import sys
import tempfile

from sharding import megabytes

from paddle_embodied import load_config, train
from paddle_embodied.cli.console import import_paddle
from paddle_embodied.core.config_files import shipped_configs


def compare(family: str) -> None:
    import_paddle()
    command = ["train", "--model-name", f"{family}_bench", "--dataset-format", "dummy", "--dry-run"]
    lines = subprocess.check_output([sys.executable, "-m", "paddle_embodied", *command], text=True).splitlines()
    predicted = float(lines[2].split()[1]) * 1e9 / 2**20
    flags = {"dataset_format": "dummy", "save_interval": 0, "visualdl": False, "num_workers": 0, "num_samples": 400}
    with tempfile.TemporaryDirectory() as folder:
        train(load_config(f"{family}_tiny", output_dir=f"{folder}/idle", train_iters=1, global_batch_size=1, **flags))
        idle = megabytes("VmRSS")
        train(load_config(f"{family}_bench", output_dir=f"{folder}/run", train_iters=4, **flags))
    measured = megabytes("VmHWM") - idle
    print(f"{family:<12} predicted {predicted:5.0f} MB  measured {measured:5.0f} MB  {predicted / measured - 1:+.0%}")


if __name__ == "__main__":
    families = sys.argv[1:] or [name.removesuffix("_bench") for name in shipped_configs() if name.endswith("_bench")]
    if len(families) == 1:
        compare(families[0])
    for name in families if len(families) > 1 else ():
        subprocess.run([sys.executable, __file__, name], check=True)

"""Either side of `../pusht.py`: SIDE FOLDER JOB. The clock sets the learning rate, and ends the run."""

import itertools
import json
import math
import signal
import sys
import time
from pathlib import Path

import numpy as np

WARM_UP = 0.02  # of the time
OBSERVED, DROPPED, CORNERS = 2, 7, 16  # steps that a policy sees; last steps at which no sample starts; columns


class Clock:
    """The process's CPU time, so that a busy machine favours neither side. It starts when it is first read."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.started = seconds, 0.0

    def progress(self) -> float:
        self.started = self.started or time.process_time()
        return min(1.0, (time.process_time() - self.started) / self.seconds)

    def rate(self) -> float:
        progress = self.progress()
        return min(1.0, progress / WARM_UP) * (1 + math.cos(math.pi * progress)) / 2


def ours(folder: Path, job: dict, clock: Clock) -> int:
    from paddle_embodied import load_config, register_trainer, train
    from paddle_embodied.training import Trainer

    @register_trainer("timed")
    class Timed(Trainer):
        def _update(self, rate: float) -> None:
            super()._update(clock.rate())
            if clock.progress() == 1:
                signal.raise_signal(signal.SIGTERM)  # on which it saves, and returns

    settings = [f"model.widths={job['widths']}", f"model.action_horizon={job['horizon']}", "model.noise.sampler=ddim"]
    settings += [f"model.inference_steps={job['steps']}", f"model.environment_dims={CORNERS}"]
    settings += [f"data.conventions.replan_steps={job['run']}"]
    flags = {"per_device_batch_size": job["batch"], "lr_base": job["rate"], "seed": job["seed"], "num_workers": 0}
    flags |= {"trainer_type": "timed", "train_iters": 10**7, "save_interval": 10**7, "log_interval": 500}
    config = load_config("diffusion", *settings, dataset_path=folder / "dataset", output_dir=folder / "ours", **flags)
    return train(config).step


def lerobot(folder: Path, job: dict, clock: Clock) -> int:
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "references"))
    import torch
    from common import lerobot_features
    from lerobot.configs.types import NormalizationMode
    from lerobot.policies.diffusion.modeling_diffusion import DiffusionConfig, DiffusionPolicy
    from lerobot.policies.factory import make_pre_post_processors

    torch.manual_seed(job["seed"])
    config = DiffusionConfig(
        **lerobot_features([], (), 2, 2, CORNERS),
        down_dims=job["widths"],
        horizon=job["horizon"],
        n_action_steps=job["run"],
        noise_scheduler_type="DDIM",
        num_inference_steps=job["steps"],
        normalization_mapping=dict.fromkeys(("STATE", "ENV", "ACTION"), NormalizationMode.MIN_MAX),
    )
    stored = np.load(folder / "arrays.npz")
    states, ends = torch.from_numpy(stored["states"]), np.cumsum(stored["lengths"])
    columns = {"observation.state": states[:, :2], "observation.environment_state": states[:, 2:]}
    columns["action"] = torch.from_numpy(stored["actions"])
    starts = [
        (step, first, end - 1) for first, end in itertools.pairwise([0, *ends]) for step in range(first, end - DROPPED)
    ]
    steps, firsts, lasts = torch.tensor(starts).T[..., None]
    wanted = steps + torch.tensor(config.action_delta_indices)
    windows = wanted.clamp(firsts, lasts)
    statistics = {key: {"min": rows.amin(0), "max": rows.amax(0)} for key, rows in columns.items()}
    policy, processors = DiffusionPolicy(config).train(), make_pre_post_processors(config, dataset_stats=statistics)
    optimizer = torch.optim.Adam(
        policy.parameters(), 0, config.optimizer_betas, weight_decay=config.optimizer_weight_decay, fused=True
    )
    batches = (rows for _ in itertools.count() for rows in torch.randperm(len(windows)).split(job["batch"]))
    count = 0
    for rows in itertools.takewhile(lambda _: clock.progress() < 1, batches):
        batch = {key: values[windows[rows, : None if key == "action" else OBSERVED]] for key, values in columns.items()}
        policy(processors[0](batch) | {"action_is_pad": windows[rows] != wanted[rows]})[0].backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 10.0)
        optimizer.param_groups[0]["lr"] = job["rate"] * clock.rate()
        optimizer.step()
        optimizer.zero_grad()
        count += 1
    for part in (policy, *processors):
        part.save_pretrained(folder / "lerobot")
    return count


if __name__ == "__main__":
    side, folder, job = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    clock = Clock(job["seconds"])
    steps = {"ours": ours, "lerobot": lerobot}[side](folder, job, clock)
    (folder / f"{side}_steps.txt").write_text(f"{steps:,}")

"""Compares our reader with LeRobotDataset and torchcodec, in samples and in speed, and times large datasets.

    python tools/benchmarks/data_loading.py speed DATASET [data.key=value ...]
    python tools/benchmarks/data_loading.py hour DATASET [data.key=value ...]
    python tools/benchmarks/data_loading.py scale
    python tools/benchmarks/data_loading.py receive

A sample is one frame and 50 actions. Speed is shuffled samples per CPU-second, on one thread.
"""

import json
import math
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
os.environ["OMP_NUM_THREADS"] = "1"
COMPARED = 12


def per_cpu_second(load, order, budget=8.0):
    started = time.process_time()
    for done, index in enumerate(order, start=1):
        load(int(index))
        if time.process_time() - started > budget:
            return done / (time.process_time() - started)
    return len(order) / (time.process_time() - started)


def lerobot(path, keys, out, budget="8"):
    """Runs in the reference environment."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    fps, keys = json.loads((Path(path) / "meta/info.json").read_text())["fps"], keys.split(",")
    offsets = {key: [step / fps for step in range(50)] for key in keys}
    dataset = LeRobotDataset("local/data", root=path, delta_timestamps=offsets, video_backend="torchcodec")
    order = np.random.default_rng(0).permutation(len(dataset))
    items = [dataset[int(index)] for index in order[:COMPARED]]
    np.savez(
        out,
        frames=[
            (255 * item[sorted(dataset.meta.camera_keys)[0]]).round().byte().permute(1, 2, 0).numpy() for item in items
        ],
        actions=[np.hstack([item[key].reshape(50, -1) for key in keys]) for item in items],
        padding=[item[f"{keys[0]}_is_pad"].numpy() for item in items],
        tasks=[item["task"] for item in items],
        rate=per_cpu_second(dataset.__getitem__, order, float(budget)),
    )


def run_data(path, *dotlist):
    import cv2

    from paddle_embodied import load_config
    from paddle_embodied.api.datasets import open_run_data

    cv2.setNumThreads(0)
    config = load_config("pi05", "model.tokenizer=builtin", "model.max_action_dim=0", *dotlist, dataset_path=path)
    return open_run_data(config)


def ours(path, *dotlist):
    from paddle_embodied.core.sample import Draw

    source = run_data(path, *dotlist).train
    return source, lambda index: source.load(index, Draw(0, 0))


def run_lerobot(path, keys, budget):
    python = subprocess.check_output(["bash", ROOT / "tools/references/setup_env.sh"], text=True).strip()
    out = Path(os.environ["PADDLE_EMBODIED_CACHE"]) / "lerobot.npz"
    subprocess.run([python, __file__, "lerobot", path, ",".join(keys), out, str(budget)], check=True)
    return np.load(out)


def speed(path, *dotlist):
    plain, load = ours(path, *dotlist, "data.frame_cache_gb=0")
    plain.family.resize = lambda *_: None  # LeRobot does not resize while loading
    theirs = run_lerobot(path, plain.parts[0].scan.dataset.action_keys, budget=8)
    order = np.random.default_rng(0).permutation(len(plain))
    samples = [load(int(index)) for index in order[:COMPARED]]
    np.testing.assert_array_equal([sample.actions for sample in samples], theirs["actions"])
    np.testing.assert_array_equal([~sample.action_valid for sample in samples], theirs["padding"])
    pixels = np.abs(np.int16([next(iter(sample.images.values()))[0] for sample in samples]) - theirs["frames"]).max()
    same_tasks = [sample.instruction for sample in samples] == theirs["tasks"].tolist()
    print(f"Actions and padding are equal; instructions equal: {same_tasks}; largest pixel difference: {pixels}")
    rates = {"LeRobot": float(theirs["rate"]), "cache off": per_cpu_second(load, order)}
    load = ours(path, *dotlist)[1]
    rates["first epoch, resized to 224"] = per_cpu_second(load, order, np.inf)
    rates["later epochs"] = per_cpu_second(load, order)
    for name, rate in rates.items():
        print(f"{name:<30}{rate:8.0f} samples per CPU-second  ({rate / rates['LeRobot']:.1f}x)")


def repeated(source, path, seconds):
    """A v3 dataset of one episode, repeated in files of its own until it lasts that long. Returns its frames."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    shutil.copytree(source, path, copy_function=shutil.copyfile)
    for folder in (path, *(item for item in path.rglob("*") if item.is_dir())):
        folder.chmod(0o755)
    info, listing = json.loads((path / "meta/info.json").read_text()), path / "meta/episodes/chunk-000/file-000.parquet"
    (first,), table = pq.read_table(listing).to_pylist(), pq.read_table(path / "data/chunk-000/file-000.parquet")
    length, episodes = first["length"], []
    for number in range(math.ceil(seconds * info["fps"] / length)):
        counters = {"episode_index": np.full(length, number), "index": number * length + np.arange(length)}
        columns = {name: counters.get(name, table[name]) for name in table.column_names}
        pq.write_table(pa.table(columns), path / f"data/chunk-000/file-{number:03d}.parquet")
        for video in Path(source).glob("videos/*/chunk-000/file-000.mp4"):
            shutil.copyfile(video, path / video.relative_to(source).with_stem(f"file-{number:03d}"))
        places = {key: number for key in first if key.endswith("/file_index") and not key.startswith("meta")}
        rows = {"dataset_from_index": number * length, "dataset_to_index": (number + 1) * length}
        episodes.append(first | places | rows | {"episode_index": number})
    pq.write_table(pa.Table.from_pylist(episodes), listing)
    totals = {"total_episodes": len(episodes), "total_frames": len(episodes) * length}
    (path / "meta/info.json").write_text(json.dumps(info | totals | {"splits": {"train": f"0:{len(episodes)}"}}))
    return totals["total_frames"]


def hour(source, *dotlist):
    """One whole epoch from an empty cache that holds a tenth of the resized frames, opening the dataset included."""
    from paddle_embodied.core.sample import Draw

    cache = Path(os.environ["PADDLE_EMBODIED_CACHE"])
    path = cache / "sets" / "hour"
    frames = repeated(source, path, 3600)
    single, load = ours(source, *dotlist, "data.frame_cache_gb=0", "data.shuffle_window=null")
    gigabytes = frames * sum(2 * image.size for image in load(0).images.values()) / 10 / 1e9
    theirs = float(run_lerobot(path, single.parts[0].scan.dataset.action_keys, budget=30)["rate"])
    print(f"{frames:,} frames, a cache of {gigabytes:.2f} GB. LeRobot: {theirs:.1f} samples per CPU-second", flush=True)
    started = time.process_time()
    data = run_data(path, *dotlist, f"data.frame_cache_gb={gigabytes}")
    sampler, episodes, largest = data.sampler(32), [], 0
    for step in range(-(-frames // 32)):
        samples = [data.train.load(index, Draw(0, step)) for index in sampler.indices(step)]
        episodes.append(len({sample.extras["episode"] for sample in samples}))
        largest = max(largest, int((cache / "frames" / "used").read_text()))
    rate = frames / (time.process_time() - started)
    print(f"Ours: {rate:.0f} samples per CPU-second ({rate / theirs:.1f}x), with at most {largest / 1e9:.2f} GB cached")
    print(f"A batch of 32 has samples of {np.mean(episodes):.1f} episodes on average")


def start_and_read(path):
    """Runs in a fresh process."""
    source, load = ours(path, "model.vision.image_size=28")
    started, order, sizes = time.process_time(), np.random.default_rng(0).permutation(len(source)), []
    for part in np.array_split(order[:6000], 3):
        for index in part:
            load(int(index))
        sizes.append(round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))
    print(f"start {started:.1f} CPU-s; peak MB after each 2,000 samples: {sizes}")


def scale():
    sys.path.insert(0, str(ROOT))
    from unittests.datasets import write_lines, write_v2

    for count in (1000, 10_000):
        path = write_v2(Path(os.environ["PADDLE_EMBODIED_CACHE"]) / "sets" / str(count), [20])
        for first in [*path.rglob("*.parquet"), *path.rglob("*.mp4")]:
            for episode in range(1, count):
                copy = Path(str(first).replace("chunk-000", f"chunk-{episode // 1000:03d}")).with_stem(
                    f"episode_{episode:06d}"
                )
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(first, copy)
        write_lines(path / "meta/episodes.jsonl", [{"episode_index": index, "length": 20} for index in range(count)])
        for state in ("first", "later"):
            print(f"{count:,} episodes, {state} run: ", end="", flush=True)
            subprocess.run([sys.executable, __file__, "start_and_read", path], check=True, stderr=subprocess.DEVNULL)


def receive(steps=24, size=32):
    """What SmolVLA's batches cost the trainer's own process, with each page of their pixels touched."""
    from paddle_embodied import load_config
    from paddle_embodied.api.datasets import open_run_data
    from paddle_embodied.core.sample import Draw
    from paddle_embodied.data.loader import BatchMaker, load_steps
    from paddle_embodied.transforms.pipeline import Pipeline

    data = open_run_data(load_config("smolvla", "model.tokenizer=builtin", dataset_format="dummy"))
    maker = BatchMaker(data.train, data.processor, Pipeline(data.family, data.statistics), augment=True)
    orders = ([[(place, Draw(0, step, place, size)) for place in range(size)]] for step in range(steps))
    started = time.process_time()
    for (batch,) in load_steps(maker, orders, 1, "spawn"):
        patches = batch.observations.images.patches
        patches.ravel()[:: 4096 // patches.itemsize].sum()
    cost = 1e3 * (time.process_time() - started) / (steps * size)
    print(f"{cost:.2f} ms of CPU a sample, for batches of {patches.nbytes / 1e6:.0f} MB in {patches.dtype}")


if __name__ == "__main__":
    if sys.argv[1:2] in (["lerobot"], ["start_and_read"]):
        globals()[sys.argv[1]](*sys.argv[2:])
    elif sys.argv[1:2] in (["speed"], ["hour"], ["scale"], ["receive"]):
        with tempfile.TemporaryDirectory() as cache:
            os.environ["PADDLE_EMBODIED_CACHE"] = cache
            globals()[sys.argv[1]](*sys.argv[2:])
    else:
        sys.exit(__doc__)

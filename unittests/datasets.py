"""Small datasets whose every frame shows its own number."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from paddle_embodied.data.writer import DatasetWriter
from paddle_embodied.transforms.encoding import write_video


def numbered_frames(first, count):
    """Frame n has twelve stripes, the bits of n."""
    bits = (np.arange(first, first + count)[:, None] >> np.arange(12) & 1) * 200 + 20
    return np.broadcast_to(bits.repeat(4, axis=1)[:, None, :, None], (count, 32, 48, 3)).astype(np.uint8)


def numbers_on(frames):
    return ((frames[:, 16, 2::4, 0] > 120) @ (1 << np.arange(12))).tolist()


def columns(first, count):
    steps = np.arange(first, first + count, dtype=np.float32)[:, None]
    return {"observation.state": steps * [1, -1], "action": steps * [1, 2, 0] + [0.5, 0, 7]}


def write_v3(path, lengths=(12, 9, 15), cameras=("front",), **options):
    with DatasetWriter(path, 10, "arm", **options) as writer:
        for episode, (first, length) in enumerate(zip(np.cumsum([0, *lengths]), lengths, strict=False)):
            writer.add_episode(
                f"task {episode}", columns(first, length), dict.fromkeys(cameras, numbered_frames(first, length))
            )
    return path


def write_walks(path, numbers, edit=lambda number, columns: None, task=lambda number: "go"):
    """Replaces the folder. A number always gives the same episode, a random walk of four joints."""
    shutil.rmtree(path, ignore_errors=True)
    with DatasetWriter(path, 10, "arm") as writer:
        for number in numbers:
            state = 0.1 * np.random.default_rng(number).normal(size=(12, 4)).cumsum(0)
            walk = {"observation.state": state, "action": state + 0.01}
            edit(number, walk)
            writer.add_episode(task(number), walk, {"front": numbered_frames(12 * number, 12)})
    return path


def write_v2(path, lengths=(12, 9, 15), camera="front"):
    (path / "meta").mkdir(parents=True)
    (path / "data" / "chunk-000").mkdir(parents=True)
    for episode, (first, length) in enumerate(zip(np.cumsum([0, *lengths]), lengths, strict=False)):
        table = {name: values.tolist() for name, values in columns(first, length).items()}
        table |= {
            "timestamp": np.arange(length) / 10,
            "episode_index": [episode] * length,
            "task_index": [episode] * length,
        }
        pq.write_table(pa.table(table), path / f"data/chunk-000/episode_{episode:06d}.parquet")
        write_video(path / f"videos/chunk-000/{camera}/episode_{episode:06d}.mp4", numbered_frames(first, length), 10)
    info = {"codebase_version": "v2.1", "fps": 10, "robot_type": "arm", "features": {camera: {"dtype": "video"}}}
    (path / "meta/info.json").write_text(json.dumps(info))
    write_lines(path / "meta/episodes.jsonl", [{"episode_index": i, "length": n} for i, n in enumerate(lengths)])
    write_lines(path / "meta/tasks.jsonl", [{"task_index": i, "task": f"task {i}"} for i in range(len(lengths))])
    return path


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def edit_episode_table(path, edit):
    file = path / "meta/episodes/chunk-000/file-000.parquet"
    rows = pq.read_table(file).to_pylist()
    edit(rows)
    pq.write_table(pa.Table.from_pylist(rows), file)

"""Datasets on the hub, through the real client and a mock on loopback."""

import itertools
import json

import pytest
from huggingface_hub import constants

from paddle_embodied import UserError, open_dataset
from paddle_embodied.cli import main
from paddle_embodied.data.scan import DatasetScan
from unittests.data.recordings import key_of, record, spelled, write

pytestmark = pytest.mark.usefixtures("cache")
WRIST = key_of("wrist")


def test_lerobots_tag_is_taken_unless_a_revision_is_given(tmp_path, hub):
    hub.add("lab/tagged", write(record("v2", [3]), tmp_path / "main"), kind="dataset")
    hub.add("lab/tagged", write(record("v3", [3, 3]), tmp_path / "tag"), "v3.0", "dataset")
    hub.add("lab/plain", tmp_path / "main", kind="dataset")
    assert [len(open_dataset(name).episode_ids) for name in ("lab/tagged", "lab/tagged@main", "lab/plain")] == [2, 1, 1]
    with pytest.raises(UserError, match="no revision 'v9'"):
        open_dataset("lab/tagged@v9")


@pytest.mark.parametrize(
    ("format", "wanted"),
    [
        ("v2", ["data/chunk-000/episode_000002.parquet", f"videos/chunk-000/{WRIST}/episode_000002.mp4"]),
        ("v3", ["data/chunk-000/file-001.parquet", f"videos/{WRIST}/chunk-000/file-001.mp4"]),
    ],
)
def test_only_the_chosen_episodes_and_cameras_are_downloaded(tmp_path, hub, capsys, format, wanted):
    write(record(format, [3] * 5, cameras=["front", "wrist"], takes_a_file=2), tmp_path / "repo/kitchen")
    hub.add("lab/sets", tmp_path / "repo", kind="dataset")
    assert main(["inspect", "lab/sets/kitchen", "data.episodes=[2]", f"data.cameras={WRIST}", "--json"]) == 0
    assert "no data file" not in " ".join(json.loads(capsys.readouterr().out)["warnings"])
    names = [name.removeprefix("kitchen/") for name in hub.downloaded]
    assert all(name.startswith("meta/") for name in names[:-2])
    assert names[-2:] == wanted
    later = open_dataset("lab/sets/kitchen")
    assert not DatasetScan(later).problems
    assert spelled(later.episode(4).frames(key_of("front"), [1])[0]) == (4, 1, 0)
    assert len(hub.downloaded) == len(set(hub.downloaded))


def test_a_mistake_is_refused_before_any_video_is_downloaded(tmp_path, hub):
    write(record("v3", [3]), tmp_path / "repo/kitchen")
    hub.add("lab/sets", tmp_path / "repo", kind="dataset")
    with pytest.raises(UserError, match="Did you mean lab/sets/kitchen"):
        open_dataset("lab/sets")
    assert not hub.downloaded
    with pytest.raises(UserError, match="Unknown camera"):
        open_dataset("lab/sets/kitchen", cameras=["top"])
    assert not [name for name in hub.downloaded if name.endswith(".mp4")]


def test_hdf5_files_and_pictures_named_in_a_table(tmp_path, hub):
    (write(record("aloha", [3, 3, 3]), tmp_path / "aloha") / "replay.mp4").write_text("large")
    hub.add("lab/aloha", tmp_path / "aloha", kind="dataset")
    assert open_dataset("lab/aloha", episodes=[1]).episode(1).actions[0, 0] == 1000.125
    assert open_dataset("lab/aloha/episode_2.hdf5").episode_ids == [2]
    assert hub.downloaded == ["episode_1.hdf5", "episode_2.hdf5"]
    hub.add("lab/pictures", write(record("v3", [3, 3], storage="path"), tmp_path / "pictures"), kind="dataset")
    assert spelled(open_dataset("lab/pictures").episode(1).frames(key_of("front"), [2])[0]) == (1, 2, 0)


def test_what_was_downloaded_opens_offline(tmp_path, hub, monkeypatch):
    hub.add("lab/tagged", write(record("v3", [3, 3]), tmp_path / "tag"), "v3.0", "dataset")
    online = DatasetScan(open_dataset("lab/tagged"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert DatasetScan(open_dataset("lab/tagged")).key == online.key


@pytest.mark.parametrize("revision", ["v3.0", "main"])
def test_a_busy_hub_leaves_the_revision_that_was_read_before(tmp_path, hub, monkeypatch, revision):
    monkeypatch.setattr("paddle_embodied.core.hub.RETRY_PAUSES", ())
    hub.add("lab/set", write(record("v3", [3]), tmp_path / "main"), kind="dataset")
    hub.add("lab/set", write(record("v3", [3, 3]), tmp_path / "newer"), revision, "dataset")
    online = DatasetScan(open_dataset("lab/set"))
    hub.busy = itertools.repeat(429)
    assert DatasetScan(open_dataset("lab/set")).key == online.key
    with pytest.raises(UserError, match=r"hub is busy \(429\)"):
        open_dataset("lab/other")

"""Our recordings beside LeRobot's own: adding to them, merging with them, and depth."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
from lerobot.configs.video import RGBEncoderConfig
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.dataset_tools import merge_datasets
from lerobot.utils.feature_utils import hw_to_dataset_features
from recordings import IMAGE, cut_the_power, read, record, start

from vlachunk import VlachunkError
from vlachunk.cli import main
from vlachunk.robots import spool

pytestmark = pytest.mark.slow


def recorded_by_lerobot(folder, episodes, extra=None, side=64, **settings):
    """Return a dataset as `lerobot-record` writes one, in which each frame is known by its value."""
    features = hw_to_dataset_features({"a.pos": float, "top": (side, side, 3)}, "observation")
    features |= hw_to_dataset_features({"a.pos": float}, "action")
    features |= {key: {"dtype": "bool", "shape": (1,), "names": None} for key in extra or ()}
    dataset = LeRobotDataset.create("local/test", 30, features, root=folder, robot_type="test", **settings)
    for values in episodes:
        for value in values:
            frame = {IMAGE: np.full((side, side, 3), value, np.uint8), "task": f"count from {values[0]}"}
            frame |= dict.fromkeys(("action", "observation.state"), np.float32([value]))
            dataset.add_frame(frame | {key: np.array([False]) for key in extra or ()})
        dataset.save_episode()
    dataset.finalize()
    return folder


def test_adding_to_an_h264_dataset_keeps_its_files_and_its_statistics_right(tmp_path, capfd):
    episodes = [[10, 20, 30], [40, 50], [60, 70, 80], [90, 100]]
    folder = recorded_by_lerobot(tmp_path / "data", episodes[:2], rgb_encoder=RGBEncoderConfig(vcodec="h264"))
    videos = {path: path.stat().st_ino for path in folder.rglob("*.mp4")}
    capfd.readouterr()
    (recorder := start(folder, 64, resume=True)).await_ready()
    for values in episodes[2:]:
        recorder.end_episode()
        record(recorder, values, 64)
    recorder.finish()
    assert "x264" not in capfd.readouterr().err
    assert videos == {path: path.stat().st_ino for path in videos}
    expected = [(index, value, value) for index, values in enumerate(episodes) for value in values]
    np.testing.assert_allclose(read(folder), expected, atol=3)

    ours = LeRobotDataset("local/test", folder)
    assert [frame["task"] for frame in ours] == ["count from 10"] * 3 + ["count from 40"] * 2 + ["go"] * 5
    assert ours.meta.features[IMAGE]["info"]["video.codec"] == "h264"
    theirs = LeRobotDataset("local/test", recorded_by_lerobot(tmp_path / "whole", episodes))
    for key in ("action", "index", "episode_index"):
        for name in ("min", "max", "mean", "std", "count"):
            assert ours.meta.stats[key][name] == pytest.approx(theirs.meta.stats[key][name], rel=1e-5)


def test_a_dataset_that_cannot_take_the_session_is_refused_before_it(tmp_path):
    recorder = start(recorded_by_lerobot(tmp_path / "data", [[1, 2]], side=96), 64, resume=True)
    with pytest.raises(VlachunkError, match=r"images\.top is video \[96, 96, 3\]"):
        recorder.await_ready()
    assert recorder.finish() == "Nothing was recorded."
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_depth_is_recorded_in_millimetres(tmp_path):
    recorder = start(tmp_path / "data", cameras={"top": (64, 64, 3), "top_depth": (64, 64, 1)})
    recorder.await_ready()
    depth = np.repeat(np.uint16([400, 800, 1500, 3000]), 1024).reshape(64, 64, 1)
    record(recorder, [1, 2, 3], 64, top_depth=depth)
    recorder.finish()
    dataset = LeRobotDataset("local/test", tmp_path / "data")
    assert dataset.meta.depth_keys == [f"{IMAGE}_depth"]
    np.testing.assert_allclose(dataset[1][f"{IMAGE}_depth"][0], depth[..., 0], rtol=0.01)


@pytest.mark.parametrize("kept", [(), ("intervention",)], ids=["plain", "DAgger"])
def test_the_manuals_step_lets_lerobot_merge_a_recording_with_its_own(kept, tmp_path):
    record(recorder := start(tmp_path / "ours", 64), [30, 40], 64)
    recorder.finish()
    removed = [key for key in spool.MARKS if key not in kept]
    command = [sys.executable, "-m", "lerobot.scripts.lerobot_edit_dataset", "--repo_id=local/test"]
    command += [
        f"--root={tmp_path / 'ours'}",
        "--new_repo_id=local/plain",
        f"--new_root={tmp_path / 'plain'}",
    ]
    command += ["--operation.type=remove_feature", f"--operation.feature_names={removed}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    folders = recorded_by_lerobot(tmp_path / "theirs", [[10, 20]], kept), tmp_path / "plain"
    merge_datasets(
        [LeRobotDataset("local/test", folder) for folder in folders], "local/test", tmp_path / "both"
    )
    np.testing.assert_allclose(
        read(tmp_path / "both"), [(0, 10, 10), (0, 20, 20), (1, 30, 30), (1, 40, 40)], atol=3
    )


@pytest.mark.parametrize(("listed", "verdicts"), [("episodes", ["success"]), ("discarded", [])])
def test_after_a_kill_the_dataset_has_the_reports_verdict(listed, verdicts, tmp_path):
    recorder = start(tmp_path / "data", report=tmp_path / "report.json")
    recorder.begin_episode(7)
    record(recorder, [1, 2])
    recorder.judge("failure")
    cut_the_power(recorder)  # as the operator's change of mind has reached only the report
    report = {"format": "vlachunk.robot", "format_version": 1, "settings": {}, "episodes": []}
    (tmp_path / "report.json").write_text(json.dumps(report | {listed: [{"attempt": 7, "success": True}]}))
    assert main(["recover", str(tmp_path / "data")]) == 0
    notes = tmp_path.glob("data/meta/real_times/*.json")
    assert [json.loads(path.read_text())["verdict"] for path in notes] == verdicts


def test_cameras_that_this_machine_cannot_compress_in_time_are_refused(tmp_path, monkeypatch):
    compress = spool._as_jpeg
    monkeypatch.setattr(spool, "_as_jpeg", lambda image: (time.sleep(0.04), compress(image))[1])
    with pytest.raises(VlachunkError, match=r"ms to compress one frame.*lower width and height"):
        start(tmp_path / "data", 64)

"""Recordings, through whatever happens to their process, their disk or their power."""

import json
import os
import shutil
import time
from unittest import mock

import numpy as np
import pytest
from lerobot.datasets import LeRobotDataset
from recordings import IMAGE, cut_the_power, read, record, start

from vlachunk import VlachunkError
from vlachunk.cli import main
from vlachunk.robots import recording, spool


@pytest.fixture(autouse=True)
def _environment_restored():
    with mock.patch.dict(os.environ):  # `recover` quietens libraries through it
        yield


@pytest.mark.slow
def test_video_is_recorded_with_no_frame_dropped_and_resumed_beside_the_users_files(tmp_path):
    record(recorder := start(tmp_path / "data", 96), range(0, 240, 3), 96)
    recorder.await_ready()
    assert "80 frames" in recorder.finish()
    (tmp_path / "data/videos/mine.mp4").write_text("mine")
    with pytest.raises(VlachunkError, match=r"--dataset\.root.*--resume=true"):
        start(tmp_path / "data", 96)
    with pytest.raises(VlachunkError, match=r"fps .* is 30, not 10"):
        start(tmp_path / "data", 96, resume=True, fps=10)
    recorder = start(tmp_path / "data", 96, resume=True)
    for values, verdict in (([1] * 5, "discard"), ([100] * 5, "failure")):
        record(recorder, values, 96)
        recorder.judge(verdict)
        recorder.end_episode()
    assert "5 frames" in recorder.finish()
    expected = [(0, value, value) for value in range(0, 240, 3)] + [(1, 100, 100)] * 5
    np.testing.assert_allclose(read(tmp_path / "data"), expected, atol=3)
    assert LeRobotDataset("local/test", tmp_path / "data").meta.video_keys == [IMAGE]
    assert (tmp_path / "data/videos/mine.mp4").read_text() == "mine"
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.slow
def test_the_death_of_its_process_is_told_at_once_and_a_gap_keeps_its_real_times(tmp_path, caplog):
    (recorder := start(tmp_path / "data")).await_ready()
    recorder._process.kill()
    for _ in range(300):
        if "recorder's process ended" not in caplog.text:
            time.sleep(0.1)
    assert "recorder's process ended" in caplog.text
    record(recorder, [1, 2, 3], late_from=2)
    assert "Gaps between frames: 1" in recorder.finish() and "gap of 0.8 s" in caplog.text
    assert read(tmp_path / "data") == [(0, value, value) for value in (1, 2, 3)]
    times = json.loads((tmp_path / "data/meta/real_times/episode_000000.json").read_text())
    assert np.diff(times["wall_time_s"]) == pytest.approx([1 / 30, 0.8 + 1 / 30])


@pytest.fixture(scope="module")
def unfinished(tmp_path_factory):
    """Two episodes, of which the second has no end, as a power cut leaves them."""
    work = tmp_path_factory.mktemp("unfinished")
    record(recorder := start(work / "data"), [1, 2])
    recorder.end_episode()
    record(recorder, [3, 4, 5])
    cut_the_power(recorder)
    return work


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[: len(data) // 3 * 2] + bytes(999)]
)
def test_a_power_cut_loses_only_the_last_frames(unfinished, tmp_path, damage, capsys):
    shutil.copytree(unfinished, tmp_path, dirs_exist_ok=True)
    last = spool.spool_path(tmp_path / "data.recording", 1)
    last.write_bytes(damage(last.read_bytes()))
    (tmp_path / "data.recording/notes.txt").write_text("mine")
    with pytest.raises(VlachunkError, match="vlachunk recover"):
        start(tmp_path / "data")
    assert main(["recover", str(tmp_path / "data")]) == 0
    assert read(tmp_path / "data") == [(0, 1, 1), (0, 2, 2), (1, 3, 3), (1, 4, 4)]
    assert [path.name for path in (tmp_path / "data.recording").iterdir()] == ["notes.txt"]
    assert [path.name for path in (tmp_path / "data.unread").iterdir()] == [last.name]
    assert main(["recover", str(tmp_path / "data")]) == 2
    assert "no unfinished recording" in capsys.readouterr().err


@pytest.mark.parametrize("step", ["_merge", "files.remove_folder", "shutil.move"])
@pytest.mark.slow
def test_a_recovery_that_is_cut_short_adds_each_episode_once(unfinished, tmp_path, monkeypatch, step):
    for is_cut_short in (False, True):
        shutil.copytree(unfinished, tmp_path, dirs_exist_ok=True)
        if is_cut_short:
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                patch.setattr(f"{recording.__name__}.{step}", lambda *_, **__: 1 / 0)
                main(["recover", str(tmp_path / "data")])
        assert main(["recover", str(tmp_path / "data")]) == 0
    assert [(episode, action) for episode, action, _ in read(tmp_path / "data")] == list(
        zip([0, 0, 1, 1, 1, 2, 2, 3, 3, 3], [1, 2, 3, 4, 5] * 2, strict=True)
    )


def test_a_full_disk_ends_the_run(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(spool, "_write_message", fail)
    record(recorder := start(tmp_path / "data"), [1])
    cut_the_power(recorder)
    with pytest.raises(VlachunkError, match=r"The run ends.*No space left"):
        record(recorder, [2])


@pytest.mark.slow
def test_a_recording_of_version_1_is_recovered_and_resumed(tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as released:
        released.setattr(spool, "MARKS", ())
        released.setitem(spool.FORMAT, "format_version", 1)
        record(recorder := start(tmp_path / "data"), [1, 2])
        cut_the_power(recorder)
    record(recorder := start(tmp_path / "data", resume=True), [3])
    recorder.judge("success")
    recorder.finish()
    assert read(tmp_path / "data") == [(0, 1, 1), (0, 2, 2), (1, 3, 3)]
    notes = json.loads((tmp_path / "data/meta/real_times/episode_000001.json").read_text())
    assert (notes["verdict"], notes["intervention"]) == ("success", [False])
    assert "has no intervention, next.success" in caplog.text

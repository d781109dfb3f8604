"""Datasets with other columns, names and instructions than LeRobot's own recorder gives."""

import json
import shutil

import numpy as np
import pytest
from tiny_recipe import command, save_recipe
from toy_dataset import episode, save_dataset

import vlachunk
from vlachunk import VlachunkError
from vlachunk.cli import main
from vlachunk.spec import joint_name
from vlachunk.training.dataset import NO_INSTRUCTION, Dataset, DatasetSource
from vlachunk.training.store import progress_folder

OPENPI = {"action": "actions", "observation.state": "state", "observation.images.top": "wrist_images"}
RENAMES = {"actions": "action", "state": "observation.state", "wrist_images": "wrist"}
TASKS = ("wave", "", "x" * 1001, " ", "nod")
EPISODES = [episode(seed, 5 + seed, 2, {"top": (16, 16, 3)}) for seed in range(5)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    episodes = [
        [{OPENPI.get(key, key): value for key, value in frame.items()} | {"task": task} for frame in frames]
        for frames, task in zip(EPISODES, TASKS, strict=True)
    ]
    return save_dataset(tmp_path_factory.mktemp("foreign") / "data", episodes, names=[["shoulder", "elbow"]])


def test_each_refusal_comes_at_once_with_its_remedy(root):
    for source, cause in (
        (DatasetSource(root), """--rename-map='{"actions": "action", "state": "observation.state"}'"""),
        (DatasetSource(root, {"actoins": "action"}), "Did you mean 'actions'"),
        (DatasetSource(root, RENAMES | {"state": "action"}), "would both be action"),
        (DatasetSource(root, RENAMES), "episode 2: .*1001 characters.*--episodes"),
        (DatasetSource(root, RENAMES, [range(3, 10**9)]), "no episode 5; it has 0 to 4"),
    ):
        with pytest.raises(VlachunkError, match=cause):
            Dataset(source)


def test_a_subset_has_its_own_frames_chunks_and_instructions(root, caplog):
    dataset = Dataset(DatasetSource(root, RENAMES, [range(3, 5), range(1, 2)]), chunk_steps=2)
    frames = [frame for number in (1, 3, 4) for frame in EPISODES[number]]
    assert (dataset.joints, dataset.tasks) == (("shoulder", "elbow"), [NO_INSTRUCTION, "nod"])
    assert dataset.episode_starts == [0, 6, 14] and "no instruction, such as 1" in caplog.text
    for (seen, task), index in zip(dataset.requests(range(4, 16)), range(4, 16), strict=True):
        np.testing.assert_array_equal(seen["pixels"]["wrist"], frames[index]["observation.images.top"])
        np.testing.assert_array_equal(seen["agent_pos"], frames[index]["observation.state"])
        assert task == (NO_INSTRUCTION if index < 14 else "nod")
    np.testing.assert_array_equal(dataset.numbers(range(5, 6)).chunks[0], [frames[5]["action"]] * 2)


@pytest.mark.slow
def test_train_distill_and_bench_agree_on_it(root, tmp_path):
    work, flags = (
        save_recipe(tmp_path),
        ["--dataset", root, "--rename-map", json.dumps(RENAMES), "--episodes"],
    )
    assert command(work, "train", *flags, "0-1", "3", "--out", work / "target") == 0
    assert (
        command(work, "distill", *flags, "[0, 1, 3]", "--policy", work / "target", "--out", work / "both")
        == 0
    )
    bench = ["bench", *flags, "1", "--policy", work / "both", "--observations", 2, "--out", work]
    assert main(list(map(str, bench))) == 0
    assert tuple(map(joint_name, vlachunk.load_policy(work / "both").spec.action_keys)) == (
        "shoulder",
        "elbow",
    )


def test_only_our_own_files_leave_a_progress_folder(tmp_path):
    for name in (
        "out.progress/frames-0123456789ab",
        "out.progress/mine",
        ".partial-0123abcd-out",
        ".partial-mine-out",
    ):
        (tmp_path / name).mkdir(parents=True)
    with progress_folder(tmp_path / "out"):
        pass
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".partial-mine-out", "mine", "out.progress"]


@pytest.mark.parametrize("name", ["meta/info.json", "meta/tasks.parquet", "data/chunk-000/file-000.parquet"])
def test_a_damaged_file_is_named(root, tmp_path, name):
    shutil.copytree(root, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes((root / name).read_bytes()[:50])
    with pytest.raises(VlachunkError, match=f"{name} is cut short"):
        Dataset(tmp_path)


def test_a_recipe_too_large_for_memory_is_refused_before_any_stage(root, tmp_path, capsys):
    work = save_recipe(tmp_path, hidden_size=16384, intermediate_size=16384, layers=128)
    flags = ["--dataset", root, "--rename-map", json.dumps(RENAMES), "--episodes", 0, "--out", work / "out"]
    assert command(work, "train", *flags, "--differences") == 2
    assert "this machine's" in capsys.readouterr().err
    assert not list(work.glob("out*"))

import json
import sys
from argparse import ArgumentParser

import pytest
from PIL import Image
from processes import run_without

from vlachunk.cli import main
from vlachunk.cli import robot as robot_flags
from vlachunk.evaluation.episodes import Trial
from vlachunk.sim.env import Scene


def rollout(out, *arguments):
    return main(["rollout", "--clock", "virtual", "--episodes", "2", "--out", str(out), *arguments])


def test_help_imports_nothing_heavy():
    assert "distill" in run_without(["torch", "mujoco", "lerobot", "pydantic"], "--help")


@pytest.mark.slow
def test_the_demo_prints_a_table_and_draws_a_gif_without_a_download(tmp_path):
    lines = run_without(
        ["torch", "transformers", "huggingface_hub", "lerobot"], "demo", "--episodes", 1, "--out", tmp_path
    )
    assert all(f"\n{name} " in lines for name in ("plain", "exact", "relaxed (lossy)"))
    *_, exact, relaxed, next_step = lines.splitlines()
    assert exact.endswith("times the speed, and the actions are the model's own.")
    assert relaxed.endswith("the actions may differ.") and "vlachunk bench --policy" in next_step
    with Image.open(tmp_path / "demo.gif") as gif:
        assert gif.width > 1000
        assert gif.n_frames > 10


def test_a_virtual_rollout_is_labelled_repeatable_and_traced(tmp_path, capsys):
    for name in "ab":
        assert rollout(tmp_path / name, "--pass-ms", "10", "--decoding", "relaxed") == 0
    printed = capsys.readouterr().out
    assert "Simulated" in printed
    assert "relaxed (lossy)" in printed
    trace = (tmp_path / "a/trace.jsonl").read_text()
    assert trace == (tmp_path / "b/trace.jsonl").read_text()
    header, *ticks = map(json.loads, trace.splitlines())
    summary = json.loads((tmp_path / "a/summary.json").read_text())
    assert (header["format_version"], header["settings"]["lossy"], header["settings"]["simulated"]) == (
        1,
        True,
        True,
    )
    assert len(ticks) == summary["ticks"] == sum(episode["ticks"] for episode in summary["episodes"])
    assert sum(tick["starved"] for tick in ticks) == summary["starved_ticks"] >= 2


def test_another_cube_is_named_in_the_same_scene(tmp_path, start):
    assert rollout(tmp_path, "--episodes", "1", "--other-cube") == 0
    (episode,) = json.loads((tmp_path / "summary.json").read_text())["episodes"]
    assert (start[1], episode["task"]) == tuple(
        f"Sort the {color} cube into the left bin." for color in ("green", "red")
    )


@pytest.mark.slow
def test_chunks_that_are_cut_short_count_pro_rata(tmp_path):
    assert rollout(tmp_path, "--pass-ms", "3", "--decoding", "plain") == 0
    assert not any(json.loads(line).get("chunks") for line in (tmp_path / "trace.jsonl").open())
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["chunk_passes"], summary["chunk_ms"]) == (
        pytest.approx(72),
        pytest.approx(72 * 3, rel=0.1),
    )


def test_an_interrupted_rollout_keeps_its_finished_episodes(tmp_path, monkeypatch):
    run = Trial.run

    def first_only(self, seed, *arguments, **hooks):
        if seed:
            raise KeyboardInterrupt
        return run(self, seed, *arguments, **hooks)

    monkeypatch.setattr(Trial, "run", first_only)
    assert rollout(tmp_path) == 130
    (episode,) = json.loads((tmp_path / "summary.json").read_text())["episodes"]
    assert len((tmp_path / "trace.jsonl").read_text().splitlines()) == 1 + episode["ticks"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rollout", "--policy", "nope"], "Valid choices: conveyor"),
        (["rollout", "--decoding", "nope"], "Valid choices: exact"),
        (["rollout", "--dtype", "int4"], "Valid choices: float32"),
        (["rollout", "--pass-ms", "5"], "--clock virtual"),
        (["rollout", "--clock", "virtual", "--pass-ms", "nan"], "0 ms or more"),
        (["rollout", "--env", "nope"], "Any registered gymnasium id"),
        (["rollout", "--env", "metaworld/mt10"], "takes one scene"),
        (["rollout", "--env", "toy_scene:Line-v0", "--other-cube"], "no use for --other-cube"),
        (["collect", "--env", "toy_scene:Line-v0", "metaworld/mt10"], "one kind of robot"),
        (["bench", "--decoders", "9b"], "conveyor, 0.5b, 3b, 7b"),
        (["collect", "--recipe", "nope"], "one of: conveyor"),
        pytest.param(
            ["rollout", "--view"],
            "needs a display and OpenGL, and DISPLAY is not set",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="X11"),
        ),
    ],
)
def test_errors_exit_2_with_the_cause(arguments, cause, tmp_path, capsys, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    assert main([*arguments, "--out", str(tmp_path)]) == 2
    assert cause in capsys.readouterr().err


def test_true_and_false_are_read_in_any_case():
    robot_flags.add_arguments(parser := ArgumentParser())
    options = parser.parse_args(["--return_to_initial_position=False", "--dataset.video=TRUE"])
    assert (options.return_to_initial_position, options.video) == (False, True)


@pytest.mark.parametrize("command", ["demo", "rollout", "bench", "collect", "distill"])
def test_a_users_scene_gets_a_renderer_before_it_is_made(command, monkeypatch, tmp_path):
    monkeypatch.setattr(Scene, "prepare_process", lambda scene: sys.exit(scene.name))
    policy = [] if command == "collect" else ["--policy=conveyor"]
    with pytest.raises(SystemExit, match="own:Scene-v0"):
        main([command, "--env=own:Scene-v0", *policy, f"--out={tmp_path}"])


def test_a_rollout_keeps_earlier_traces_and_expands_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert [rollout("~/run", "--episodes", "1", "--seed", seed) for seed in "01"] == [0, 0]
    traces = [path.read_text() for path in sorted(tmp_path.glob("run/runs/*/trace.jsonl"))]
    assert [json.loads(trace.splitlines()[1])["seed"] for trace in traces] == [0, 1]
    assert (tmp_path / "run/trace.jsonl").read_text() == traces[1]

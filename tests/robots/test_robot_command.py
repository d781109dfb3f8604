"""`vlachunk robot` on LeRobot's own SO-101 class, with the MuJoCo arm for its motors and cameras."""

import json
import os
import signal
import time

import numpy as np
import pytest
from lerobot.datasets import LeRobotDataset
from lerobot.robots.so_follower import SO101Follower
from tiny_lerobot import save_policy

from vlachunk import load_policy
from vlachunk.bench.engines import benchmark_engines, read_commands
from vlachunk.cli import main
from vlachunk.files import bundled
from vlachunk.inspection.frames import RecordedFrames
from vlachunk.inspection.replay import replay
from vlachunk.inspection.trace import find_trace, read_trace
from vlachunk.sim.conveyor import lerobot as simulated_so101
from vlachunk.sim.conveyor.env import SimulatedArm
from vlachunk.sim.conveyor.world import CAMERAS

TASK = "--task=Sort the green cube into the left bin."


@pytest.fixture
def so101(monkeypatch, tmp_path):
    """Runs the command with an SO-101's usual flags, and keeps the robot and what its bus was sent."""
    build = SO101Follower.__init__

    def run(*flags, units=1.0):
        def simulate(robot, config):
            build(robot, config)
            assert (config.port, list(config.cameras)) == (str(tmp_path / "port"), list(CAMERAS))
            arm = SimulatedArm()
            robot.bus = bus = simulated_so101._Bus(arm, robot.bus.motors)
            robot.cameras = {name: simulated_so101._Camera(arm, name) for name in config.cameras}
            run.robot, run.start, run.sent, write, read = (
                robot,
                arm.sorting.world.joints,
                [],
                bus.sync_write,
                bus.sync_read,
            )
            bus.sync_read = lambda *args, **_: {joint: units * value for joint, value in read(*args).items()}

            def sync_write(register, values):
                run.sent.append(list(values.values()))
                write(register, values)
                run.on_send()

            bus.sync_write = sync_write

        monkeypatch.setattr(SO101Follower, "__init__", simulate)
        cameras = {
            name: {
                "type": "opencv",
                "index_or_path": str(tmp_path / name),
                "width": width,
                "height": height,
                "fps": 30,
            }
            for name, (height, width, _) in CAMERAS.items()
        }
        robot = [
            "--robot.type=so101_follower",
            f"--robot.port={tmp_path / 'port'}",
            f"--robot.cameras={json.dumps(cameras)}",
        ]
        return main(["robot", "--policy.path=conveyor", *robot, "--out", str(tmp_path), *flags])

    run.on_send = lambda: None
    return run


def episodes(folder):
    return json.loads((folder / "report.json").read_text())["episodes"]


@pytest.mark.slow
def test_a_run_is_recorded_and_returns_to_its_start(so101, tmp_path, capsys):
    assert so101(TASK, "--duration=2", f"--dataset.root={tmp_path / 'data'}") == 0
    printed, (episode,) = capsys.readouterr(), episodes(tmp_path)
    assert "This machine" in printed.out
    assert all(word in printed.err for word in ("Hz", "lead", "acceptance", "starved"))
    np.testing.assert_allclose(so101.sent[-1], so101.start, atol=0.5)
    assert (so101.robot.is_connected, so101.robot.bus.has_torque) == (False, False)

    dataset = LeRobotDataset("local/rollout", tmp_path / "data")
    assert len(dataset) == episode["ticks"] - episode["startup_ticks"] > 0
    np.testing.assert_array_equal([frame["action"] for frame in dataset], so101.sent[: len(dataset)])
    assert (dataset[0]["task"], dataset[0]["observation.images.front"].shape) == (TASK[7:], (3, 48, 64))

    header, *ticks = map(json.loads, next(tmp_path.glob("runs/*/trace.jsonl")).read_text().splitlines())
    stored = json.loads(bundled("policies", "conveyor", "config.json").read_text())
    assert (header["weights"]["hash"], header["date"][:4]) == (stored["weights_sha256"], time.strftime("%Y"))
    assert [tick["action"] for tick in ticks if tick["action"]] == so101.sent

    assert main(["inspect", str(tmp_path), "--policy", "conveyor"]) == 0
    assert "The other policy is conveyor" in next(tmp_path.glob("runs/*/inspect.html")).read_text()
    trace = read_trace(find_trace(tmp_path))
    other = replay(trace, load_policy("conveyor"), RecordedFrames(tmp_path / "data"), 500, None)
    frame, first = dataset[8], episode["startup_ticks"]
    expected = load_policy("conveyor").predict(frame, frame["task"]).actions[:4]
    np.testing.assert_array_equal(other[first + 8 : first + 12], expected)
    assert np.isnan(other[:first]).all()


@pytest.mark.slow
def test_a_dry_run_sends_nothing(so101, tmp_path):
    assert so101(TASK, "--duration=1", "--dry-run") == 0
    assert (so101.sent, episodes(tmp_path)[0]["accepted"] > 0) == ([], True)


@pytest.mark.slow
def test_a_camera_fault_holds_the_arm_keeps_its_torque_and_is_reported(so101, tmp_path, caplog):
    def unplug():
        so101.robot.cameras["wrist"].read_latest = lambda: [][0]

    so101.on_send = unplug
    assert so101(TASK, "--robot.disable_torque_on_disconnect=false") == 2
    assert "last ticks" in caplog.text
    (episode,) = episodes(tmp_path)
    assert "IndexError" in episode["fault"]
    assert episode["last_ticks"][-1]["action"] in so101.sent
    np.testing.assert_allclose(so101.sent[-1], so101.start, atol=3)  # where it was last measured
    assert (so101.robot.bus.is_connected, so101.robot.bus.has_torque) == (False, True)


@pytest.mark.slow
def test_sigterm_disconnects_and_leaves_a_report(so101, tmp_path):
    so101.on_send = lambda: os.kill(os.getpid(), signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        so101(TASK)
    assert (so101.robot.is_connected, episodes(tmp_path)[0]["fault"]) == (False, "SystemExit: 143")
    assert episodes(tmp_path)[0]["ticks"] - episodes(tmp_path)[0]["startup_ticks"] == 1
    np.testing.assert_allclose(so101.sent[-1], so101.start, atol=0.5)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("flags", "units", "cause"),
    [
        ([TASK], np.pi / 180, "radians where the policy expects degrees"),
        ([TASK, "--fps=50"], 1, "trained at 30 Hz"),
        ([TASK, "--rename_map={wrist: side}"], 1, "lacks the camera 'wrist'"),
        ([], 1, "--task"),
    ],
)
def test_preflight_refuses_before_any_motion(so101, capsys, flags, units, cause):
    assert so101(*flags, units=units) == 2
    assert cause in capsys.readouterr().err
    assert (so101.sent, so101.robot.is_connected) == ([], False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--robot.type=so101_folower"], "Did you mean 'so101_follower'"),
        (["--robot.type=so101_follower"], "port"),
        (["--robot.type=vlachunk_so101", "--robot.prot=1"], "--robot.prot"),
        (["--robot.type=vlachunk_so101", "--max-step=-1"], "max_step"),
        ([], "--robot.type"),
    ],
)
def test_bad_flags_are_named(capsys, flags, cause):
    assert main(["robot", *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_the_simulated_so101_runs_episodes_with_their_own_instructions(tmp_path):
    flags = ["--robot.type=vlachunk_so101", "--robot.seed=3", "--episodes=2", "--duration=0.3"]
    assert main(["robot", *flags, "--return_to_initial_position=false", "--out", str(tmp_path)]) == 0
    assert [episode["task"] for episode in episodes(tmp_path)] == [
        SimulatedArm(seed).task_description for seed in (3, 4)
    ]


@pytest.mark.slow
def test_doctor_reports_with_no_robot(capsys, monkeypatch):
    monkeypatch.setattr("vlachunk.sim.opengl.display_problem", lambda: "it is dark")
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert all(
        word in printed for word in ("lerobot 0.", "Device: ", "Rendering: ", "as it is dark", "This machine")
    )


def test_a_held_or_missed_tick_counts_as_starved():
    ticks = [(0, 0, -1), (1, 0, 0), (2, 0, 1), (3, 0, 1), (4, 3, 0), (7, 3, 1)]
    result = read_commands([(tick / 30, seen / 30, row) for tick, seen, row in ticks])
    assert result == pytest.approx(
        {"ticks": 7, "starved_ticks": 3, "mean_age_ms": 2000 / 30, "max_age_ms": 4000 / 30}
    )


@pytest.mark.slow
def test_the_engine_benchmark_runs_lerobots_engines_and_ours():
    rows = benchmark_engines(0.7, seed=0, inference_ms=[20])
    assert [(row["engine"], row["ticks"] > 0) for row in rows] == [
        (name, True) for name in ("vlachunk", "LeRobot sync", "LeRobot RTC")
    ]


@pytest.mark.slow
def test_a_relaxed_flow_policy_drives_the_arm_and_every_output_says_lossy(
    so101, drafted_flows, tmp_path, capsys
):
    flags = [
        f"--policy.path={drafted_flows['smolvla']}",
        "--decoding=relaxed",
        "--tolerance=0.5",
        "--refresh=2",
    ]
    assert (
        so101(
            TASK, *flags, "--replan-ticks=6", "--duration=2", "--force", f"--dataset.root={tmp_path / 'data'}"
        )
        == 0
    )
    printed, settings = capsys.readouterr(), json.loads((tmp_path / "report.json").read_text())["settings"]
    assert "relaxed (lossy)" in printed.out and "lossy" in printed.err
    assert [settings[key] for key in ("lossy", "tolerance", "refresh", "replan_ticks")] == [True, 0.5, 2, 6]
    header, *ticks = map(json.loads, find_trace(tmp_path).read_text().splitlines())
    assert header["weights"]["lossy"] and "| drafted" in printed.err
    assert {delivery.get("verdict") for tick in ticks for delivery in tick["deliveries"]} == {None, "passed"}
    unrecorded = "going home", "strayed joint"  # the way home waits for a reading that is in doubt
    drove = [
        tick.get("drafted", False) for tick in ticks if tick["action"] and tick["hold"] not in unrecorded
    ]
    assert not drove[0] and any(drove)
    assert json.loads((tmp_path / "data/meta/real_times/episode_000000.json").read_text())["drafted"] == drove


@pytest.mark.slow
def test_a_run_from_when_act_defaulted_to_float32_resumes_in_it(tmp_path):
    policy = save_policy(tmp_path / "act", "act", {"wrist": CAMERAS["wrist"]})
    flags = ["robot", "--robot.type=vlachunk_conveyor", "--duration=0.1", "--episodes=2", f"--out={tmp_path}"]
    flags += ["--compare", str(policy), f"{{policy: {policy}, replan_ticks: 2}}"]
    assert main([*flags, "--dtype=float32"]) == 0
    (path,) = tmp_path.glob("runs/*/report.json")
    stored = json.loads(path.read_text())
    for settings in (stored["settings"], *stored["settings"]["compare"]):
        del settings["blend_ticks"]
    path.write_text(json.dumps(stored))

    assert main([*flags, "--episodes=3", "--resume=true"]) == 0
    resumed = json.loads(path.read_text())
    assert [settings["dtype"] for settings in resumed["settings"]["compare"]] == ["float32"] * 2
    assert len(resumed["episodes"]) == 6


@pytest.mark.slow
def test_the_simulated_so101_gives_an_act_frames_of_its_own_size(tmp_path):
    policy = save_policy(tmp_path / "act", "act", {"top": (96, 130, 3), "wrist": (30, 40, 3)})
    flags = ["--robot.type=vlachunk_so101", "--rename-map={front: top}", "--duration=2", f"--out={tmp_path}"]
    assert main(["robot", f"--policy={policy}", *flags]) == 0
    (path,) = tmp_path.glob("runs/*/report.json")
    (episode,) = json.loads(path.read_text())["episodes"]
    assert episode["starved_ticks"] < episode["ticks"]

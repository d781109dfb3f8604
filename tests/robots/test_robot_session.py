"""`vlachunk robot` under an operator's hand, on a robot that has LeRobot's interface and no more."""

import base64
import io
import json
import os
import re
import subprocess
import sys
from argparse import ArgumentParser
from dataclasses import dataclass

import numpy as np
import pytest
from fakes import Arm, MockLeader, Numbered
from lerobot.datasets import LeRobotDataset
from lerobot.robots import RobotConfig
from PIL import Image
from servers import eventually

from vlachunk import Chunk, Safety, VlachunkError
from vlachunk.cli import main
from vlachunk.cli import robot as robot_command
from vlachunk.cli.robot import chosen_safety
from vlachunk.robots import lerobot as lerobot_robots
from vlachunk.robots.comparison import candidate_for
from vlachunk.robots.terminal import Console
from vlachunk.spec import PolicySpec

pytestmark = pytest.mark.slow  # these sessions run in real time


@RobotConfig.register_subclass("test_bare")
@dataclass(kw_only=True)
class BareConfig(RobotConfig):
    pass


class Reaching(Numbered):
    """It goes to the length of its instruction."""

    spec, description = PolicySpec(), "A test's policy."

    def __init__(self, name):
        super().__init__()
        self.name = name

    def predict(self, observation, task):
        return Chunk(np.full((12, 1), {"old": 3, "new": 4}.get(self.name, len(task)), np.float32))

    def describe_weights(self):
        return {"hash": self.name, "lossy": False}


@pytest.fixture
def operator(monkeypatch, tmp_path):
    """Runs the command with lines typed ahead, and more once the arm has had so many commands."""

    def run(*flags, typed="", later=None):
        reader, writer = os.pipe()
        os.write(writer, typed.encode())
        run.arm = arm = Arm()
        arm.frames["top"], arm.observation_features["top"] = np.zeros((8, 8, 3), np.uint8), (8, 8, 3)
        waiting = list(later or ())

        def on_read():
            if waiting and waiting[0][0](arm):
                os.write(writer, waiting.pop(0)[1].encode())

        arm.on_read = on_read
        if not later:
            os.close(writer)
        monkeypatch.setattr(lerobot_robots, "make_robot", lambda config: arm)
        monkeypatch.setattr(robot_command, "chosen_policy", lambda options: Reaching(options.policy))
        with os.fdopen(reader) as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            code = main(["robot", "--robot.type=test_bare", "--task=go", f"--out={tmp_path}", *flags])
        if later:
            os.close(writer)
        return code

    monkeypatch.setattr("vlachunk.control.binding.FALLBACK_SPEED", 30.0)
    monkeypatch.setattr("vlachunk.control.limits._MIN_HOMING_S", 0.1)
    return run


def report(folder):
    return json.loads((folder / "report.json").read_text())


def trace(folder):
    (path,) = folder.glob("runs/*/trace.jsonl")
    return list(map(json.loads, path.read_text().splitlines()))[1:]


def test_an_interactive_run_follows_lerobots_commands(operator, tmp_path, caplog):
    def rests_at(value, ticks=8):
        return lambda arm: arm.path()[-ticks:] == [value] * ticks

    later = [
        (lambda arm: True, "/frobnicate\n/start\n"),
        (rests_at(2), '/subtask ""\n/subtask "come here"\n'),
        (rests_at(9), "/pause\n"),
        (rests_at(9, 20), "/reset\n"),
        (rests_at(0), "/start\n"),
        (rests_at(2), "/stop\n"),
    ]
    assert operator("--interactive=true", later=later) == 0
    ticks = trace(tmp_path)
    assert (ticks[0]["hold"], ticks[0]["action"]) == ("paused", None)
    assert [tick["task"] for tick in ticks if "task" in tick] == ["go", "come here", "go"]
    assert {"paused", "going home"} <= {tick["hold"] for tick in ticks if tick["action"]}
    assert operator.arm.log[-2:] == [{"a.pos": 0}, "stop"]
    assert "Unknown command '/frobnicate'" in caplog.text and "instruction is empty" in caplog.text


def test_an_interactive_run_stops_when_its_input_ends(operator):
    assert (operator("--interactive"), operator.arm.log) == (0, ["stop"])


def test_episodes_are_judged_counted_and_resumed(operator, tmp_path, capsys):
    flags = ["--episodes=3", "--duration=0.5"]
    assert operator(*flags, typed="\ns\n\nwhat\nd\n\r\nF\r\n") == 0
    said = capsys.readouterr().out
    assert re.findall(r"Episode \d: .*", said) == [
        "Episode 0: success. Successes so far: 1 of 1.",
        "Episode 1: discarded. Successes so far: 1 of 1.",
        "Episode 1: failure. Successes so far: 1 of 2.",
    ]
    assert "Success: 1/2" in said
    assert (operator.arm.log.count("stop"), operator.arm.path().count(0)) == (1, 3)
    assert operator(*flags, "--resume=true", "--fps=20") == 2
    assert "its fps was 30.0, not 20.0" in capsys.readouterr().err
    assert operator(*flags, "--resume=true", typed="\nsuccess\n\ns\n") == 0
    assert "Success: 2/3, or 67% (95% interval 21% to 94%). Discarded: 1." in capsys.readouterr().out
    stored = report(tmp_path)
    assert [(episode["episode"], episode["success"]) for episode in stored["episodes"]] == [
        (0, True),
        (1, False),
        (2, True),
    ]
    assert {(line["episode"], line["attempt"]) for line in trace(tmp_path)} == {
        (0, 0),
        (1, 1),
        (1, 2),
        (2, 3),
    }


def test_a_verdict_can_change_until_the_next_episode_starts(operator, tmp_path):
    assert operator("--episodes=2", "--duration=0.2", typed="\ns\nd\nf\n\ns\n") == 0
    stored = report(tmp_path)
    assert ([episode["success"] for episode in stored["episodes"]], stored["discarded"]) == (
        [False, True],
        [],
    )


def test_a_comparison_is_blind_until_its_end_and_resumes_in_its_order(operator, tmp_path, capsys):
    flags = ["--compare", "old", "{policy: new, replan_ticks: 2}", "--episodes=3", "--duration=0.3"]
    assert operator(*flags, typed="\ns\n\nd\n\nf\n\ns\n") == 0
    said = capsys.readouterr()
    during = said.out.partition("Episode 0 (6 to go)")[2] + said.err.partition("Connecting the robot")[2]
    assert "stays hidden" in during and not re.search(r"\b(old|new|lead|starved|so far)\b", during)
    assert operator.arm.log.count("stop") == 1 and report(tmp_path)["comparison"] is None

    assert operator(*flags[:2], "new", *flags[3:], "--resume=true") == 2
    assert "its compare was" in capsys.readouterr().err
    assert main(["inspect", str(tmp_path), f"--out={tmp_path / 'early.html'}"]) == 0
    assert ">candidate<" not in (tmp_path / "early.html").read_text()
    assert operator(*flags, "--resume=true", typed="\ns\n" * 3) == 0
    stored = report(tmp_path)
    order = [candidate_for(place, 2, stored["order_seed"]) for place in range(6)]
    assert [episode["candidate"] for episode in stored["episodes"]] == order
    assert stored["discarded"][0]["candidate"] == order[1]
    proposed = {tick["attempt"]: tick["proposed"] for tick in trace(tmp_path) if tick["proposed"]}
    assert [proposed[episode["attempt"]] for episode in stored["episodes"]] == [
        [3 + candidate] for candidate in order
    ]
    assert [candidate["successes"] for candidate in stored["comparison"]["candidates"]] == [
        3 - (candidate == order[1]) for candidate in (0, 1)
    ]
    assert "That could be chance." in capsys.readouterr().out
    assert main(["inspect", str(tmp_path), f"--out={tmp_path / 'page.html'}"]) == 0
    shown = re.findall(r"<td>([AB]), ", (tmp_path / "page.html").read_text())
    assert shown == ["AB"[candidate] for candidate in [*order[:2], *order[1:]]]


@pytest.mark.parametrize("changed", ["--task=stay", "--duration=0.2"])
def test_a_comparison_resumes_only_with_its_task_and_duration(changed, operator, capsys):
    flags = ["--compare", "old", "new", "--episodes=2", "--duration=0.1"]
    assert operator(*flags, typed="\ns\n") == 0
    assert (operator(*flags, changed, "--resume=true"), operator.arm.log) == (2, [])
    assert f"its {changed[2:].partition('=')[0]} was" in capsys.readouterr().err


def test_a_subtask_in_a_comparison_ends_with_its_episode(operator, tmp_path):
    later = [
        (lambda arm: arm.sent, "/subtask come here\n"),
        (lambda arm: len(arm.sent) > 10, "s\n/subtask and here\n\n"),
        (lambda arm: arm.path().count(0) and arm.path()[-1] > 2, "s\n\n"),
        (lambda arm: arm.path().count(0) > 1 and arm.path()[-1] > 2, "s\n/stop\n"),
    ]
    assert operator("--compare", "old", "new", "--episodes=2", typed="\n", later=later) == 0
    assert [line["task"] for line in trace(tmp_path) if "task" in line] == ["go", "come here", "go", "go"]


def test_a_session_that_still_runs_cannot_be_resumed(operator, tmp_path, capsys):
    flags = ["--episodes=2", "--duration=0.2"]
    codes = []

    def resumes(arm):
        codes.append(
            main(["robot", "--robot.type=test_bare", "--task=go", f"--out={tmp_path}", *flags, "--resume"])
        )
        return True

    assert operator(*flags, typed="\n", later=[(resumes, "s\n/stop\n")]) == 0
    assert codes == [2] and "is still running" in capsys.readouterr().err
    assert [episode["success"] for episode in report(tmp_path)["episodes"]] == [True]


@pytest.mark.parametrize(
    ("flag", "code", "said"),
    [
        ("--dataset.push_to_hub=false", 0, ""),
        ("--dataset.num_image_writer_processes=2", 0, ""),
        ("--dataset.push_to_hub=true", 2, "Nothing is uploaded"),
        ("--dataset.colour=red", 2, "has no flag --dataset.colour"),
    ],
)
def test_a_dataset_flag_is_never_blamed_on_the_robot(flag, code, said, operator, capsys):
    assert operator("--duration=0.1", flag) == code
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--limits={a: [0, 1]}", "a.pos was past its highest value, 1, which comes from --limits"),
        ("--max-step=0.5", "a.pos was past its largest step, 0.5 a tick, which comes from --max-step"),
    ],
)
def test_a_warning_names_the_joint_the_limit_and_its_origin(flag, said, operator, caplog):
    assert operator("--duration=1.2", flag) == 0
    assert said in caplog.text


def test_a_rehearsal_asks_for_resets_and_verdicts(tmp_path):
    command = [sys.executable, "-m", "vlachunk", "robot", "--robot.type=vlachunk_so101", "--rehearse"]
    command += ["--episodes=2", "--duration=0.5", f"--out={tmp_path}"]
    done = subprocess.run(command, input="\ns\n\nf\n", capture_output=True, text=True)
    assert done.stdout.count("reset the scene") == done.stdout.count("Was that a [s]uccess") == 2
    assert [episode["success"] for episode in report(tmp_path)["episodes"]] == [True, False]
    assert re.search(r"(?s)Loading LeRobot.*Reading the checkpoint.*Loading and timing", done.stderr)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--compare", "old"], "needs 2 to 8"),
        (["--compare", "old", "{decodng: exact}"], "Did you mean 'decoding'"),
        (["--compare", "old", "{refresh: soon}"], "needs a whole number"),
        (["--teleop.type=so101_leadr"], "Did you mean 'so101_leader'"),
        (
            ["--discover_packages_path=mock_leader", "--teleop.type=test_leader"],
            "does not give the robot's a.pos",
        ),
    ],
)
def test_a_bad_candidate_or_leader_is_named_before_any_motion(flags, said, operator, capsys):
    assert (operator(*flags), operator.arm.log) == (2, [])
    assert said in capsys.readouterr().err


def test_a_leader_that_fails_costs_no_frame(operator, tmp_path, monkeypatch, caplog):
    leader = MockLeader({"a.pos": 2.5})
    monkeypatch.setattr(lerobot_robots, "make_leader", lambda config, robot: leader)

    def garbles(arm):
        if arm.path()[-5:] == [2.5] * 5:
            leader.pose["a.pos"] = np.nan
        return "The leader mock failed" in caplog.text

    later = [
        (lambda arm: arm.path()[-3:] == [2] * 3, "/takeover\n"),
        (garbles, "/handback\n"),
        (lambda arm: arm.path()[-3:] == [2] * 3, "s\n"),
    ]
    flags = ["--discover_packages_path=mock_leader", "--teleop.type=test_leader", "--interactive=true"]
    assert operator(*flags, f"--dataset.root={tmp_path / 'data'}", typed="/start\n", later=later) == 0
    frames = list(LeRobotDataset("local/rollout", tmp_path / "data"))
    left_out = ("paused", "going home", "handing over")
    ticks = [tick for tick in trace(tmp_path) if tick["action"] and tick["hold"] not in left_out]
    assert [(float(frame["action"]), bool(frame["intervention"])) for frame in frames] == [
        (tick["action"][0], "intervention" in tick) for tick in ticks
    ]
    assert sum(frame["intervention"] for frame in frames) >= 5 and frames[-1]["next.success"]


def test_a_verdict_ends_an_episode_that_has_no_time_limit(operator, tmp_path):
    later = [(lambda arm: arm.path()[-1:] == [2], "f\n/stop\n")]
    assert operator("--episodes=5", typed="\n", later=later) == 0
    assert [episode["success"] for episode in report(tmp_path)["episodes"]] == [False]


def test_a_resumed_run_adds_to_its_dataset_and_a_discard_is_left_out(operator, tmp_path):
    flags = ["--episodes=2", "--duration=1", "--max-step=9", f"--dataset.root={tmp_path / 'data'}"]
    assert operator(*flags, typed="\nd\n/subtask again\n\ns\n") == 0
    assert operator(*flags, "--resume=true", typed="\nf\n") == 0
    frames = LeRobotDataset("local/rollout", tmp_path / "data")
    assert {(int(frame["episode_index"]), frame["task"], int(frame["action"])) for frame in frames} == {
        (0, "again", 5),
        (1, "go", 2),
    }
    assert (
        operator(*flags, "--fps=30", "--replan-ticks=2", "--resume=true", typed="\ns\n") == 0
    )  # a new session
    assert [episode["episode"] for episode in report(tmp_path)["episodes"]] == [2]
    assert LeRobotDataset("local/rollout", tmp_path / "data").num_episodes == 3

    assert main(["inspect", str(tmp_path), f"--out={tmp_path / 'page.html'}"]) == 0
    (strip,) = re.findall(
        r'episode 2" src="data:image/jpeg;base64,([^"]+)', (tmp_path / "page.html").read_text()
    )
    assert np.array(Image.open(io.BytesIO(base64.b64decode(strip))))[60, 80::160].max() < 10


def test_a_second_run_keeps_the_first_ones_trace_and_report(operator, tmp_path):
    assert [operator("--duration=0.1") for _ in range(2)] == [0, 0]
    assert (
        sorted(path.name for path in tmp_path.glob("runs/*/*")) == ["report.json"] * 2 + ["trace.jsonl"] * 2
    )


def test_rerun_gets_the_cameras_and_the_proposed_and_sent_actions(operator, tmp_path, monkeypatch):
    import rerun

    logged, log = {}, rerun.log
    monkeypatch.setattr(rerun, "spawn", lambda **_: rerun.save(tmp_path / "shown.rrd"))
    monkeypatch.setattr(
        rerun, "log", lambda key, entity, **more: (logged.update({key: entity}), log(key, entity, **more))
    )
    assert operator("--duration=1", "--display_data=true", "--limits={a: [0, 1]}") == 0
    values = {
        key: entry.scalars.as_arrow_array().to_pylist() for key, entry in logged.items() if "a.pos" in key
    }
    assert values == {"observation.a.pos": [1], "action.a.pos": [1], "action.proposed.a.pos": [2]}
    assert isinstance(logged["observation.top"], rerun.Image) and (tmp_path / "shown.rrd").stat().st_size


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--max-step=5e-2"], {"max_step": 0.05}),
        (["--max-step=010"], {"max_step": 10}),
        (['--limits={"x": [-1e-2, .inf]}'], {"limits": {"x": [-0.01, np.inf]}}),
        (["--limits={x: [0, 1]}", "--limits={1: [2, 3]}"], {"limits": {"x": [0, 1], "1": [2, 3]}}),
        (["--limits={x: [0, 1], x: [0, 9]}"], None),
        (["--limits={x: [0, 1], x.pos: [0, 9]}"], None),
        (["--limits={x: [0, 1]}", "--limits={x: [0, 9]}"], None),
        (["--limits={x: [no, yes]}"], None),
        (["--limits=" + "[" * 9999], None),
        *(([f"--max-step={text}"], None) for text in ("", "~", "yes", "1:30", "0x10", "1,5", "{x: }")),
    ],
)
def test_safety_flags_mean_what_was_typed_or_are_refused(flags, expected):
    robot_command.add_arguments(parser := ArgumentParser())
    try:
        safety = chosen_safety(parser.parse_args(flags))
    except (SystemExit, VlachunkError):
        safety = None
    assert safety == (expected and Safety(return_to_start=True, refuse_untrained_state=True, **expected))


def test_an_episodes_time_does_not_end_a_takeover(operator, tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_robots, "make_leader", lambda config, robot: MockLeader({"a.pos": 2.5}))
    later = [
        (lambda arm: arm.sent, "/takeover\n"),
        (lambda arm: arm.path()[-30:] == [2.5] * 30, "/handback\n"),
        (lambda arm: arm.path()[-1] < 2.5, "s\n/stop\n"),
    ]
    flags = [
        "--discover_packages_path=mock_leader",
        "--teleop.type=test_leader",
        "--episodes=2",
        "--duration=0.5",
    ]
    assert operator(*flags, typed="\n", later=later) == 0
    assert report(tmp_path)["episodes"][0]["intervention_ticks"] >= 30


@pytest.mark.parametrize(
    ("goes_home", "robot_flags", "keeps"),
    [
        ("false", [], True),
        ("false", ["--robot.disable_torque_on_disconnect=true"], False),
        ("false", ["--robot.disable_torque_on_disconnect", "True"], False),
        ("true", ["--robot.disable_torque_on_disconnect=true"], True),
    ],
)
def test_a_raised_arm_is_let_go_only_at_the_users_word(goes_home, robot_flags, keeps):
    robot_command.add_arguments(parser := ArgumentParser())
    options = parser.parse_args([f"--return_to_initial_position={goes_home}"])
    assert chosen_safety(options, robot_flags).keep_torque == keeps


@pytest.mark.parametrize(
    ("keys", "has_keyboard", "lines"),
    [
        ("q\t", False, ["/tab"]),
        ("q ", False, ["/space"]),
        ("/subtask go left\n", False, ["/subtask go left"]),
        ("/sub\t", False, ["/tab"]),
        ("s\n", False, ["s"]),
        ("wws\n/stop\nwd ", True, ["", "/stop", "/space"]),
    ],
)
def test_no_stray_key_disables_a_hotkey_and_a_keyboard_leaders_keys_give_no_verdict(
    keys, has_keyboard, lines, monkeypatch
):
    ours, theirs = pytest.importorskip("pty").openpty()
    with os.fdopen(theirs) as terminal:
        monkeypatch.setattr(sys, "stdin", terminal)
        console = Console()
        console.hotkeys = {"\t": "/tab", " ": "/space"}
        console.takes_only_commands = has_keyboard
        with console.echoed_by(bool):
            console.listen()
            os.write(ours, keys.encode())
            eventually(lambda: len(console.lines) == len(lines))
        os.close(ours)
    assert list(console.lines) == lines

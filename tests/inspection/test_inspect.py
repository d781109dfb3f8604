"""Traces, and what `vlachunk inspect` makes of them."""

import gc
import json
import math
import tracemalloc
from html import unescape

import numpy as np
import pytest
from fakes import TICK_S, Arm, Fixed, Numbered, latencies

from vlachunk import Chunk, Executor, Safety, VlachunkError
from vlachunk.cli import main
from vlachunk.control import trace as report
from vlachunk.control.clocks import VirtualClock
from vlachunk.inspection.jumps import worst_jumps
from vlachunk.inspection.trace import read_trace

KEYS = ("pan.pos", "lift.pos", "elbow.pos", "gripper.pos")


class SwingingArm(Arm):
    """Its joints lag, and are read with noise. It is also its own policy, of offsets from its pose."""

    def __init__(self, seed, glitch=None):
        super().__init__(KEYS)
        self.clock, self.rng, self.glitch = latencies(2), np.random.default_rng(seed), glitch
        self.angles, self.rates = np.zeros(4), self.rng.uniform(0.5, 2, 4)

    def goal(self, time_s):
        swing = [80, 50, 20, 1] * np.sin(self.rates * time_s)
        return np.append(swing[:3], 100 * (swing[3] > 0.5))

    def get_observation(self):
        read = self.angles + self.rng.normal(0, 0.1, 4)
        if self.glitch and 0 <= self.clock.now() - self.glitch[1] < 0.15:
            read[self.glitch[0]] += self.glitch[2]
        return dict(zip(KEYS, read.tolist(), strict=True)) | self.frames

    def send_action(self, action):
        self.angles += np.clip(0.5 * (list(action.values()) - self.angles), -12, 12)
        return action

    def predict(self, observation, task):
        now_s = self.clock.now()
        error = (observation["agent_pos"] - self.goal(now_s)) * [0.8, 0.8, 0.8, 0]
        return Chunk(np.float32([self.goal(now_s + (row + 2) * TICK_S) + error for row in range(12)]))

    def reset(self):
        pass


def traced(folder, policy, arm, seconds, clock=None, on_tick=None, **safety):
    safety = Safety(**{"return_to_start": False, "max_step": math.inf} | safety)
    with Executor(policy, arm, clock=clock or VirtualClock(), safety=safety, trace=folder) as executor:
        executor.run("go", seconds, on_tick=on_tick and (lambda tick: on_tick(executor, tick)))
    return executor.trace_path


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_a_reading_that_is_40_degrees_wrong_for_150_ms_comes_first(tmp_path, seed):
    joint, at_s, size = seed % 3, np.random.default_rng(seed).uniform(2, 58), 40 * (-1) ** seed
    arm = SwingingArm(seed, (joint, at_s, size))
    trace = read_trace(traced(tmp_path, arm, arm, 60, arm.clock, max_step=[math.inf, 6][seed // 4]))
    first, second, *_ = worst_jumps(trace, 5)
    assert (first.joint, first.source) == (KEYS[joint][:-4], "reading")
    assert trace["time_s"][first.tick] == pytest.approx(at_s, abs=TICK_S + 1e-6)
    assert first.size == pytest.approx(size, abs=4) and "A wrong reading" in first.cause
    if seed < 4:
        assert f"acted on the jump in {first.joint}'s reading" in second.cause
    else:  # a limit tells that the joint cannot be there, so the robot held
        assert np.abs(np.diff(trace["action"][5:], axis=0)).max() <= 6 + 1e-3


def test_a_clean_run_blames_no_reading(tmp_path):
    arm = SwingingArm(0)
    jumps = worst_jumps(read_trace(traced(tmp_path, arm, arm, 60, arm.clock)), 10)
    assert jumps and {jump.source for jump in jumps} == {"command"}


@pytest.mark.parametrize(
    ("policy", "delays", "safety", "cause"),
    [
        (Numbered(), (0,), {}, "A new chunk"),
        (Numbered(), (0,), {"max_step": 20}, "The step limit cut 100 to 23"),
        (Numbered(2), (0, 9), {}, "after a hold of"),
        (Fixed([[0], [0], [30], [30], [30], [30]]), (0, 99), {}, "own chunk"),
    ],
)
def test_a_commands_jump_gets_its_cause(tmp_path, policy, delays, safety, cause):
    path = traced(tmp_path, policy, Arm(), 0.2 + 0.2 * (9 in delays), latencies(*delays), **safety)
    assert cause in worst_jumps(read_trace(path), 1)[0].cause


def test_a_trace_has_what_was_seen_proposed_and_sent_and_replaces_no_other(tmp_path):
    def on_tick(executor, tick):
        if tick.index == 2:
            raise KeyError("oops")

    first = traced(tmp_path, Numbered(), Arm(), 0.1)
    with pytest.raises(KeyError):
        safety = {"max_step": 2, "limits": {"a": (-9, 3)}, "return_to_start": True}
        traced(tmp_path, Fixed([[7, 1]] * 9), Arm(("a.pos", "x.vel")), 1, on_tick=on_tick, **safety)
    (second,) = set(tmp_path.rglob("trace.jsonl")) - {first}
    header, *ticks, fault = lines(second)
    assert (len(lines(first)), fault["fault"], header["differences"]) == (4, "KeyError: 'oops'", ["x.vel"])
    assert header["limits"]["a"] == {"low": -9, "high": 3, "max_step": 2}
    assert [[tick[key] for key in ("state", "proposed", "sent", "limited")] for tick in ticks[:2]] == [
        [[0, 0], [7, 1], [2, 1], {"a": "step"}],
        [[2, 1], [7, 1], [3, 1], {"a": "position"}],
    ]
    assert (ticks[0]["task"], ticks[-1]["hold"], ticks[-1]["action"]) == ("go", "going home", [0, 0])


def test_a_trace_waits_for_a_disk_that_is_full_for_a_while(tmp_path):
    def on_tick(tick):
        if tick.index == 20:
            executor.trace_path.rmdir()

    with Executor(Numbered(), Arm(), clock=VirtualClock(), trace=tmp_path) as executor:
        executor.trace_path.mkdir()
        executor.run("go", 1, on_tick=on_tick)
    assert len(read_trace(executor.trace_path)["time_s"]) >= 30


@pytest.mark.slow
def test_a_run_does_not_go_on_without_its_trace(tmp_path, monkeypatch):
    monkeypatch.setattr("vlachunk.control.trace._TIMEOUT_S", 0.05)
    with (
        pytest.raises(VlachunkError, match="Is a directory"),
        Executor(Numbered(), Arm(), trace=tmp_path) as executor,
    ):
        executor.trace_path.mkdir()
        executor.run("go", 600)


@pytest.mark.slow
def test_a_long_run_keeps_nothing_for_each_tick(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_SAMPLES", 100)
    sizes, arm = [], SwingingArm(0)

    def measure(executor, tick):
        if tick.index in (1300, 2500):
            executor._trace.flush()
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    traced(tmp_path, arm, arm, 84, arm.clock, measure)
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 4 * 1200


def test_the_page_opens_a_trace_that_was_cut_short_and_keeps_names_as_text(tmp_path, capsys):
    name = '<script>$\\x$\x01"'
    path = traced(tmp_path, Numbered(), Arm([f"{name}.pos"]), 1)
    path.write_bytes(path.read_bytes()[:-20])
    assert main(["inspect", str(tmp_path)]) == 0
    assert "A new chunk" in capsys.readouterr().out
    page = (path.parent / "inspect.html").read_text()
    assert "<script>" not in page and name in unescape(page)
    assert "29 ticks" in page and "left out: 1." in page


def test_a_trace_and_a_report_of_the_first_release_open(tmp_path, capsys):
    header = {
        "format": "vlachunk.trace",
        "format_version": 1,
        "joints": ["a"],
        "settings": {"simulated": True},
    }
    common = {
        "lateness_s": 0,
        "overrun": False,
        "starved": False,
        "row": 0,
        "observation_age_s": 0,
        "lead": 1,
    }
    ticks = [
        common
        | {"seed": seed, "tick": at, "time_s": at / 30, "state": [40 * (at == 5) * seed], "action": [0]}
        for seed in (0, 1)
        for at in range(12)
    ]
    old = [header, *(tick | {"request": 0, "chunks": []} for tick in ticks)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, old)))
    assert main(["inspect", str(tmp_path), "--out", str(tmp_path / "page.html")]) == 0
    assert capsys.readouterr().out.splitlines()[2].split()[:7] == [
        "1",
        "a",
        "1",
        "0.17",
        "-",
        "reading",
        "+40",
    ]

    last = [
        common | {"time_s": at / 30, "request_id": 0, "limited": False, "action": [at // 3]}
        for at in range(5)
    ]
    episode = {"fault": "PolicyError: gone", "last_ticks": last}
    stored = {
        "format": "vlachunk.robot",
        "format_version": 1,
        "settings": {"joints": ["a.pos"]},
        "episodes": [episode],
    }
    (folder := tmp_path / "robot").mkdir()
    (folder / "report.json").write_text(json.dumps(stored))
    assert main(["inspect", str(folder)]) == 0
    assert "fault: PolicyError: gone" in capsys.readouterr().out


def test_what_cannot_be_inspected_is_named(tmp_path, capsys):
    path = traced(tmp_path / "out", Numbered(), Arm(), 0.1)
    (tmp_path / "other.jsonl").write_bytes(b"\xff[")
    for arguments, cause in (
        ([tmp_path / "nowhere"], "holds no trace.jsonl"),
        ([tmp_path / "other.jsonl"], "other.jsonl is not a vlachunk trace"),
        ([path, "--episode", 3], "no ticks in episode 3"),
        ([path, "--policy", "conveyor"], "--dataset.root"),
    ):
        assert main(["inspect", *map(str, arguments)]) == 2
        assert cause in capsys.readouterr().err


def test_a_long_trace_is_read_in_parts_that_leave_out_no_tick(tmp_path, monkeypatch):
    monkeypatch.setattr("vlachunk.inspection.trace.PART_TICKS", 25)
    path = traced(tmp_path, Numbered(), Arm(), 2)
    parts = [read_trace(path, part=part)["time_s"] for part in (1, 2, 3)]
    assert np.concatenate(parts) == pytest.approx(np.arange(60) * TICK_S, abs=1e-5)
    assert read_trace(path)["time_s"].tolist() == parts[-1].tolist()


def test_a_leap_that_both_chunks_have_is_not_put_down_to_their_seam(tmp_path):
    clock = VirtualClock()

    class Leaping(Numbered):
        def predict(self, observation, task):
            ticks = round(clock.now() / TICK_S) + np.arange(12)
            return Chunk(np.float32(30 * (ticks >= 8))[:, None])

    trace = read_trace(traced(tmp_path, Leaping(), Arm(), 0.5, clock))
    (jump,) = worst_jumps(trace, 1)
    assert trace["request"][jump.tick] != trace["request"][jump.tick - 1]
    assert "own chunk" in jump.cause


def test_the_page_lists_the_episodes_of_every_part_and_users_text_stays_text(tmp_path, monkeypatch):
    tasks = [f"<script>task {index}</script>" for index in range(5)]
    with Executor(Numbered(), Arm(), clock=VirtualClock(), trace=tmp_path) as executor:
        for task in tasks:
            executor.run(task, 1)
    monkeypatch.setattr("vlachunk.inspection.trace.PART_TICKS", 40)
    assert main(["inspect", str(tmp_path), f"--out={tmp_path / 'page.html'}"]) == 0
    page = (tmp_path / "page.html").read_text()
    assert "<script>" not in page and all(task in unescape(page) for task in tasks) and "--part" in page

"""The executor with real threads and processes. Tests wait for events, never for a duration."""

import io
import os
import subprocess
import sys
import threading
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from fakes import UNLIMITED, FakeRobot, InWorker, Numbered

import vlachunk
from vlachunk import Chunk, Executor, VlachunkError
from vlachunk.control import runners
from vlachunk.control.messages import ChunkUpdate, Request
from vlachunk.control.runners import as_policy, respond
from vlachunk.remote.codec import REPLIES, from_wire, read_pipe, to_wire
from vlachunk.remote.process import inference_threads, write_pipe
from vlachunk.sim.conveyor.env import SimulatedArm
from vlachunk.types import Round

GIVE_UP_S = 60


def first_command(executor, robot, task="go"):
    robot.sent.clear()
    executor.run(task, GIVE_UP_S, until=lambda: bool(robot.sent))
    return robot.sent[0]


def test_ticks_go_on_while_a_thread_infers_and_its_late_answer_is_dropped():
    entered, release = threading.Event(), threading.Event()

    class Stuck(Numbered):
        def predict(self, observation, task):
            entered.set()
            release.wait(GIVE_UP_S)
            return super().predict(observation, task)

    robot, ticks = FakeRobot(), []
    with Executor(Stuck(), robot, fps=200, safety=UNLIMITED) as executor:
        report = executor.run(
            "go", GIVE_UP_S, until=lambda: entered.is_set() and len(ticks) > 5, on_tick=ticks.append
        )
        assert (report.starved_ticks, robot.sent, report.simulated) == (len(ticks), [], False)
        release.set()
        assert first_command(executor, robot) == 100


def test_a_worker_lasts_across_runs_and_ends_with_the_block():
    robot = FakeRobot()
    with Executor(InWorker(), robot, fps=200, safety=UNLIMITED) as executor:
        worker = first_command(executor, robot)
        assert first_command(executor, robot) == worker != os.getpid()
    with pytest.raises(ProcessLookupError):
        os.kill(int(worker), 0)


@pytest.mark.sweep
@pytest.mark.parametrize(("task", "cause"), [("die", "exit code 7"), ("raise", r"KeyError\('lost'\)")])
def test_a_failing_worker_is_reported_and_replaced(task, cause):
    robot = FakeRobot()
    with Executor(InWorker(), robot, fps=200, safety=UNLIMITED) as executor:
        with pytest.raises(VlachunkError, match=cause):
            executor.run(task, GIVE_UP_S)
        assert (robot.sent, robot.events) == ([], ["connect", "disconnect"])
        assert first_command(executor, robot) > 0


@pytest.mark.slow
def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import vlachunk, fakes\nprint('ran')\nrobot = fakes.FakeRobot()\n"
        "vlachunk.Executor(fakes.InWorker(), robot).run('go', 60, until=lambda: robot.sent)\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=environment, check=True
    )
    assert done.stdout == "ran\n"


@pytest.mark.slow
def test_a_loaded_policy_gives_the_same_actions_from_its_worker():
    policy, ticks = vlachunk.load_policy("conveyor"), []

    class Frozen(SimulatedArm):
        def get_observation(self):
            return first

    arm = Frozen()
    arm.connect()
    first = SimulatedArm.get_observation(arm)
    with Executor(policy, arm) as executor:
        executor.run(
            arm.task_description, GIVE_UP_S, until=lambda: ticks and ticks[-1].row == 0, on_tick=ticks.append
        )
    assert "session" not in vars(policy)
    observation = {"pixels": first, "agent_pos": [first[key] for key in arm.action_features]}
    np.testing.assert_array_equal(
        ticks[-1].action, policy.predict(observation, arm.task_description).actions[0]
    )


def test_messages_survive_the_wire_and_a_cut_one_is_dropped():
    pipe, actions = io.BytesIO(), np.float32([[1, 2], [3, 4]]).T
    for _ in range(2):
        write_pipe(pipe, to_wire(ChunkUpdate(3, Chunk(actions, 2, (5, 6), (Round(4, 3, 1),)), 0.5)))
    (delivery,) = (from_wire(message, REPLIES) for message in read_pipe(io.BytesIO(pipe.getvalue()[:-1])))
    np.testing.assert_array_equal(delivery.chunk.actions, actions)
    assert (delivery.id, delivery.chunk.tokens, delivery.chunk.rounds) == (3, (5, 6), (Round(4, 3, 1),))


def test_only_a_small_policy_leaves_one_core_to_the_tick(monkeypatch):
    for cores, threads in ((1, 1), (8, 7)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: range(cores), raising=False)
        assert (inference_threads(), inference_threads(is_large=True)) == (threads, cores)


def test_a_delivery_says_how_long_its_inference_took(monkeypatch):
    monkeypatch.setattr(runners, "time", SimpleNamespace(perf_counter=count(100, 2).__next__))
    (delivery,) = respond(as_policy(Numbered()), Request(0, {}, "go", None))
    assert delivery.inference_s == 2

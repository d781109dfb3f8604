"""Every thread has an owner, and no stop or failure is lost."""

import gc
import json
import threading
import time

import numpy as np
import pytest
from fakes import UNLIMITED, Arm, Fixed, MockLeader, Numbered, latencies

from vlachunk import Controller, Executor, Safety, VlachunkError
from vlachunk.control.background import JobThread

READING = {"a.pos": 0.0}
IMPATIENT = Safety(policy_timeout_s=0.1)


def step_until_a_command(controller):
    while (command := controller.step(READING, "go")) is None:
        time.sleep(0.001)
    return command


def test_a_stop_on_the_way_home_halts_the_arm_and_ends_the_next_run():
    executor = Executor(Fixed([[60]] * 12), arm := Arm(), clock=latencies(0), safety=Safety(max_step=5))
    arm.on_send = lambda: len(arm.sent) == 60 and executor.stop()
    executor.run("go", 1)
    assert 20 < arm.pose["a.pos"] < 40
    assert (executor.run("go", 1).ticks, executor.run("go", 0.1).ticks) == (0, 3)


def test_closing_on_the_way_home_lets_the_arm_get_there():
    executor = Executor(Fixed([[60]] * 12), arm := Arm(), clock=latencies(0), safety=Safety(max_step=5))
    arm.on_send = lambda: len(arm.sent) == 60 and executor.close()
    executor.run("go", 1)
    assert arm.pose["a.pos"] == 0


def test_a_failed_job_is_kept_for_its_owner_and_the_next_is_done():
    jobs = JobThread()
    jobs.put(lambda: 1 / 0)
    assert jobs.wait(60) and isinstance(jobs.error, ZeroDivisionError)
    jobs.close()


def test_a_trace_takes_a_numpy_rate_and_a_line_that_cannot_be_written_ends_the_run(tmp_path, monkeypatch):
    executor = Executor(Numbered(), Arm(), np.int64(30), clock=latencies(0), safety=UNLIMITED, trace=tmp_path)
    executor.run("go", 1)
    assert json.loads(executor.trace_path.read_text().splitlines()[30])["tick"] == 29
    monkeypatch.setattr(json, "dumps", lambda line: 1 / 0)
    with pytest.raises(VlachunkError, match=r"trace.*division by zero"):
        executor.run("go", 1)


@pytest.mark.parametrize("front", [Executor, Controller])
def test_a_reset_that_hangs_is_a_fault_after_the_policys_timeout(front):
    released, policy = threading.Event(), Numbered()
    policy.reset = released.wait
    with pytest.raises(VlachunkError, match=r"reset has not returned after 0\.1 s"):
        if front is Executor:
            Executor(policy, Arm(), safety=IMPATIENT).run("go")
        else:
            step_until_a_command(Controller(policy, safety=IMPATIENT))
    released.set()


def test_no_second_thread_enters_a_stuck_policy_and_a_failed_reload_can_be_tried_again(monkeypatch):
    monkeypatch.setattr("vlachunk.control.runners._STUCK_CALL_TIMEOUT_S", 0.05)
    released, policy, inside = threading.Event(), Fixed([[0]] * 9), []
    predict = policy.predict
    policy.predict = lambda *query: inside.append(query) or (released.wait() and predict(*query))
    with Controller(policy, safety=IMPATIENT) as controller:
        with pytest.raises(VlachunkError, match="no usable action"):
            step_until_a_command(controller)
        for call in (controller.reset, lambda: controller.step(READING, "go")):
            with pytest.raises(VlachunkError, match="still not returned"):
                call()
        assert len(inside) == 1
        released.set()
        monkeypatch.undo()
        controller.reset()
        assert step_until_a_command(controller) == READING


def test_set_task_waits_for_a_command_that_is_being_sent():
    executor = Executor(Numbered(), arm := Arm(), clock=latencies(0), safety=UNLIMITED)
    orderer = threading.Thread(target=executor.set_task, args=["come"])
    was_waiting = []

    def on_send():
        if len(arm.sent) == 2:
            orderer.start()
            orderer.join(0.05)
            was_waiting.append(orderer.is_alive())

    arm.on_send = on_send
    executor.run("go", 0.1)
    assert was_waiting == [True]


def test_a_leader_leaves_no_thread_behind_even_if_the_controller_is_refused():
    leader = MockLeader(READING)
    with pytest.raises(VlachunkError, match="joints"):
        Controller(Numbered(), joints="a", leader=leader)
    assert not leader.is_connected
    before = set(threading.enumerate())
    with Controller(Numbered(), leader=leader, safety=UNLIMITED) as controller:
        controller.take_over()
        step_until_a_command(controller)
    for thread in set(threading.enumerate()) - before:
        thread.join(0.1 if "do_jobs" in thread.name else 60)
    assert len([thread for thread in set(threading.enumerate()) - before if thread.is_alive()]) == 0


def test_the_collector_stays_frozen_until_the_last_controller_closes():
    with Controller(Numbered(), clock=latencies(0)):
        Controller(Numbered(), clock=latencies(0)).close()
        assert gc.get_freeze_count()


WRONG = [object(), "text", 3.5j, [None], {1: 2}]


@pytest.mark.parametrize(
    "name", ["fps", "safety", "rename_map", "replan_ticks", "trace", "clock", "leader", "joints", "mode"]
)
def test_an_argument_of_the_wrong_type_is_our_own_error(name):
    for wrong in WRONG[:1] + WRONG[2:] if name == "trace" else WRONG:
        with pytest.raises(VlachunkError):
            Executor(Numbered(), Arm(), mode=wrong) if name == "mode" else Controller(
                Numbered(), **{name: wrong}
            )


@pytest.mark.parametrize("name", Safety.__dataclass_fields__)
def test_so_is_a_safety_setting(name):
    for wrong in WRONG:
        with pytest.raises(VlachunkError):
            Executor(Numbered(), Arm(), clock=latencies(0), safety=Safety(**{name: wrong})).run("go", 0.1)


def test_and_so_are_the_arguments_of_a_run_and_a_step():
    executor = Executor(Numbered(), arm := Arm(), clock=latencies(0))
    controller = Controller(Numbered(), clock=latencies(0))
    for wrong in [*WRONG[:1], *WRONG[2:]]:
        for call in (
            *(
                lambda name=name, wrong=wrong: executor.run("go", **{name: wrong})
                for name in ("seconds", "until", "on_tick")
            ),
            lambda wrong=wrong: executor.run(wrong),
            lambda wrong=wrong: executor.set_task(wrong),
            lambda wrong=wrong: executor.connected(wrong).__enter__(),
            lambda wrong=wrong: controller.step(wrong, "go"),
            lambda wrong=wrong: controller.step(READING, wrong),
            lambda wrong=wrong: controller.step(READING, "go", wrong),
            lambda wrong=wrong: controller.step({"a.pos": wrong}, "go"),
        ):
            with pytest.raises(VlachunkError):
                call()
    assert not arm.log

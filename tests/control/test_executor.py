import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from fakes import UNLIMITED, FakeRobot, Numbered, Streaming
from hypothesis import given
from hypothesis import strategies as st

import vlachunk
from vlachunk import Chunk, VlachunkError
from vlachunk.control.clocks import PassCost, VirtualClock
from vlachunk.control.messages import Request
from vlachunk.control.runners import InlineRunner, as_policy
from vlachunk.spec import PolicySpec
from vlachunk.types import Round

TICK_S = 1 / 30
Executor = partial(vlachunk.Executor, safety=UNLIMITED)


def run(policy, ticks, cost_s=None, robot=None):
    robot, seen = robot or FakeRobot(), []
    report = Executor(policy, robot, clock=VirtualClock(cost_s)).run(
        "go", ticks * TICK_S, on_tick=seen.append
    )
    return robot, report, seen


def latencies(*ticks):
    """The cost of each request in turn; the last repeats."""
    costs = itertools.chain(ticks, itertools.repeat(ticks[-1]))
    return lambda chunk: next(costs) * TICK_S


def test_without_latency_a_fresh_chunk_starts_every_four_ticks():
    robot, report, _ = run(Numbered(), 10)
    assert robot.sent == [0, 1, 2, 3, 100, 101, 102, 103, 200, 201]
    assert (report.ticks, report.starved_ticks, report.simulated) == (10, 0, True)
    assert robot.events == ["connect", "disconnect"]


def test_chunks_are_spliced_by_the_actions_executed_and_a_slow_warm_up_is_forgotten():
    policy = Numbered()
    robot, report, _ = run(policy, 60, latencies(21, 4))
    assert robot.sent[0] == 0
    assert next(action for action in robot.sent if action >= 100) == 104
    assert report.starved_ticks == report.startup_ticks == 21
    assert [len(committed) for committed in policy.committed[2:]] == [4] * (policy.calls - 2)


@pytest.mark.parametrize("steps", [8, 12, 50])
def test_a_short_latency_starves_no_tick_after_the_first_chunk(steps):
    _, report, _ = run(Numbered(steps), 200, latencies(3))
    assert (report.starved_ticks, report.startup_ticks, report.warnings) == (3, 3, [])


def test_a_long_latency_holds_counts_says_so_and_keeps_making_progress():
    _, report, ticks = run(Numbered(), 300, latencies(40))
    held = [(before, tick) for before, tick in itertools.pairwise(ticks[40:]) if tick.starved]
    assert len(held) == report.starved_ticks - 40 > 100
    assert all(tick.action == before.action for before, tick in held)
    assert "outlasts half a chunk" in report.warnings[0]
    assert len({tick.request_id for tick in ticks if not tick.starved}) == len(report.chunk_s)


def test_nothing_queued_or_in_flight_reaches_the_next_episode():
    policy, robot, ticks = Numbered(), FakeRobot(), []
    executor = Executor(policy, robot, clock=VirtualClock(latencies(3)))
    executor.run("go", 8 * TICK_S, on_tick=ticks.append)
    executor.run("go", 1, until=lambda: True)
    assert (ticks[-1].lead, policy.calls) == (8, 2)
    robot.sent.clear()
    executor.run("go", 9 * TICK_S, on_tick=ticks.append)
    assert (robot.sent[0], min(robot.sent), policy.calls) == (200, 200, 5)
    robot.sent.clear()
    executor.run("go", 6 * TICK_S)  # request 4 was still in flight
    assert robot.sent == [500, 501, 502]
    assert policy.resets == 4


def test_a_chunk_keeps_the_anchor_it_was_predicted_from():
    class Offsets(Numbered):
        def predict(self, observation, task):
            return Chunk(observation["agent_pos"] + np.float32([[1], [2], [3]]))

    robot = FakeRobot(lambda action: setattr(robot, "position", action["a.pos"]))
    robot.position = 10.0
    assert run(Offsets(), 3, robot=robot)[0].sent == [11, 12, 13]


@pytest.mark.parametrize("stalls_in", ["send_action", "on_tick"])
def test_a_stall_is_counted_and_no_burst_follows(stalls_in):
    clock, times = VirtualClock(), []

    def stall(place):
        if place == stalls_in and len(times) == 10:
            clock.sleep_until(clock.now() + 0.07)

    def on_send(action):
        stall("send_action")
        times.append(clock.now())

    executor = Executor(Numbered(), FakeRobot(on_send), fps=50, clock=clock)
    report = executor.run("go", 1, on_tick=lambda tick: stall("on_tick"))
    assert report.overruns == 1
    assert np.diff(times).min() == pytest.approx(0.02)


def test_a_slow_camera_is_read_ahead_of_the_deadline():
    clock, times = VirtualClock(), []

    class SlowCamera(FakeRobot):
        def get_observation(self):
            clock.sleep_until(clock.now() + 0.008)
            return super().get_observation()

    robot = SlowCamera(lambda action: times.append(clock.now()))
    report = Executor(Numbered(), robot, clock=clock).run("go", 10 * TICK_S)
    assert robot.sent == [0, 1, 2, 3, 100, 101, 102, 103, 200, 201]
    assert np.diff(times) == pytest.approx(TICK_S)
    assert max(report.lateness_s) == 0


def test_the_robot_starts_on_verified_rows_while_the_rest_are_decoded():
    robot, report, ticks = run(Streaming(), 60, lambda chunk: chunk.passes * TICK_S / 2)
    assert (robot.sent[0], ticks[1].starved, ticks[1].lead) == (0, False, 1)
    assert report.starved_ticks == 1
    assert max(report.observation_age_s) < 6 * TICK_S


def test_a_bad_delivery_cancels_its_requests_unsent_rows():
    class Spoilt(Streaming):
        def stream(self, observation, task):
            actions = self.predict(observation, task).actions
            yield Chunk(actions[:8], passes=0, complete=False)
            yield Chunk(actions * (np.nan if self.calls == 2 else 1), passes=2)

    robot, report, _ = run(Spoilt(), 9, lambda chunk: chunk.passes * TICK_S)
    assert robot.sent == [0, 1, 2, 3, 100, 101, 6, 7, 200]
    assert report.rejected_deliveries == 1
    assert "NaN" in report.warnings[0]


def test_a_hold_repeats_what_the_robot_executed():
    robot = FakeRobot(lambda action: {"a.pos": min(action["a.pos"], 1.5)})
    assert run(Numbered(4), 6, latencies(0, 99), robot)[0].sent == [0, 1, 2, 3, 1.5, 1.5]


@given(st.lists(st.integers(0, 15), min_size=1, max_size=8), st.integers(2, 20))
def test_each_row_runs_at_its_own_place_whatever_the_latencies(delays, steps):
    class Counting(Numbered):
        def predict(self, observation, task):
            return Chunk(np.arange(steps, dtype=np.float32)[:, None] + observation["agent_pos"])

    # The joint moves to one past each command, so rows spliced at the right place count upwards.
    robot = FakeRobot(lambda action: setattr(robot, "position", action["a.pos"] + 1))
    ticks = run(Counting(), 150, latencies(*delays), robot)[2]
    fresh = [tick.action[0] for tick in ticks if not tick.starved]
    assert fresh == list(range(len(fresh)))
    assert not all(tick.starved for tick in ticks[-35:])


def test_a_connected_robot_stays_connected():
    robot = FakeRobot()
    robot.connect()
    assert run(Numbered(), 2, robot=robot)[0].events == ["connect"]


def test_bad_input_is_refused_before_the_robot_moves():
    robot, policy = FakeRobot(), Numbered()
    executor = Executor(policy, robot, clock=VirtualClock())
    for task, seconds, cause in (
        ("  ", 1, "instruction is empty"),
        ("go", -1, "seconds"),
        ("go" * 999, 1, "limit"),
    ):
        with pytest.raises(VlachunkError, match=cause):
            executor.run(task, seconds)
    robot.position = np.nan
    with pytest.raises(VlachunkError, match=r"NaN or infinite for a\.pos"):
        executor.run("go", 1)
    for cameras, cause in (
        ({"wrist": (2, 2, 3)}, r"lacks the camera 'wrist'.*top"),
        ({"top": (4, 4, 3)}, "shape"),
    ):
        policy.cameras = cameras
        with pytest.raises(VlachunkError, match=cause):
            Executor(policy, robot, clock=VirtualClock()).run("go", 1)
    policy.joints = ("b",)
    with pytest.raises(VlachunkError, match=r"does not take b\. .* not drive a\."):
        Executor(policy, robot, clock=VirtualClock()).run("go", 1)
    with pytest.raises(VlachunkError, match="fps"):
        Executor(policy, robot, fps=0)
    assert (robot.sent, robot.is_connected) == ([], False)


def test_the_stated_cost_of_a_chunk():
    chunk = Chunk(np.zeros((1, 1)), passes=2, rounds=(Round(60, 59, 9), Round(40, 39, 39)), drafts=1)
    assert PassCost(10)(chunk) == pytest.approx(0.010 * (1 + 0.1 + 1.3 + 1.2))


def test_on_the_virtual_clock_a_new_request_waits_for_the_delivery_under_way():
    computed = []

    class Streaming(Numbered):
        def stream(self, observation, task):
            for rows in range(1, 4):
                computed.append((task, rows))
                yield Chunk(np.zeros((rows, 1)), passes=rows, complete=rows == 3)

    clock = VirtualClock(lambda chunk: chunk.passes)
    runner = InlineRunner(as_policy(Streaming()), clock)
    runner.send(Request(1, {}, "old", None))
    clock.sleep_until(1.25)
    assert runner.receive().id == 1
    runner.send(Request(2, {}, "new", None))
    clock.sleep_until(2.9)
    assert runner.receive() is None
    clock.sleep_until(3)
    assert runner.receive().id == 2 and ("old", 3) not in computed


def test_a_policys_history_is_as_many_ticks_apart_as_it_asks():
    robot, policy, seen = FakeRobot(), Numbered(), []
    policy.spec, predict = PolicySpec(history=3, history_stride=2), policy.predict
    policy.predict = lambda observation, task: seen.append(observation) or predict(observation, task)

    def count(tick):
        robot.position += 1

    Executor(policy, robot, clock=VirtualClock()).run("go", 13 / 30, on_tick=count)
    ticks = [[moment["agent_pos"].item() for moment in (*one.get("history", ()), one)] for one in seen]
    assert ticks == [[0], [0, 2, 4], [4, 6, 8], [8, 10, 12]]


def test_the_speed_that_is_reported_is_that_of_the_exact_chunks():
    class Drafting(Numbered):
        def predict(self, observation, task, committed=None):
            return replace(super().predict(observation, task), drafted=self.calls % 4 > 0)

    clock = VirtualClock(lambda chunk: 0.001 if chunk.drafted else 0.5)
    with Executor(Drafting(24), FakeRobot(), clock=clock) as executor:
        assert "24 steps takes 500 ms" in executor.describe_speed("go")

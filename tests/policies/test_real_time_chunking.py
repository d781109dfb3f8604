"""RTC under a controller, whose stamps may be old."""

import numpy as np
import pytest
from fakes import TICK_S, UNLIMITED, latencies
from tiny_flow import TASK, observe

from vlachunk import Controller, load_policy
from vlachunk.policies.lerobot.model import LeRobotSession


@pytest.mark.sweep
@pytest.mark.parametrize("age_s", [0, 0.03, 0.1, None], ids=["fresh", "30 ms", "100 ms", "jittering"])
@pytest.mark.parametrize("latency_ticks", [1, 3])
def test_every_request_continues_the_running_chunk_however_old_its_stamp(
    flows, age_s, latency_ticks, monkeypatch
):
    continued = []
    find_prefix = LeRobotSession._continuation

    def noting(session, request):
        prefix = find_prefix(session, request)
        if is_running:
            continued.append(bool(prefix))
        return prefix

    monkeypatch.setattr(LeRobotSession, "_continuation", noting)
    clock = latencies(latency_ticks)
    rng = np.random.default_rng(0)
    is_running = False
    joints = [f"joint_{index}.pos" for index in range(6)]
    policy = load_policy(flows["smolvla"], device="cpu")
    with Controller(policy, joints=joints, safety=UNLIMITED, clock=clock) as controller:
        for _ in range(100):
            stamp = clock.now() - (rng.uniform(0, 0.1) if age_s is None else age_s)
            is_running |= bool(controller.step(observe(), TASK, stamp))
            clock.sleep_until(clock.now() + TICK_S)
    assert len(continued) >= 20
    assert all(continued)

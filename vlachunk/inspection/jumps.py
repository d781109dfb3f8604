"""The worst jumps in a run's readings and commands, and what caused each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vlachunk.control.trace import Hold
from vlachunk.inspection.trace import HOLDS, LIMITS, RunTrace
from vlachunk.spec import is_gripper

READING = "reading"
COMMAND = "command"
_CANDIDATES = 40  # for each joint and episode
_NEIGHBOURS = 3  # steps, whose median is the motion to expect
_NOISE_MARGIN = 8  # times a reading's usual deviation
_MIN_SCORE = 1e-3
_MIN_READING_SCORE = 0.03
_FOLLOWING_S = 0.3  # in which a joint answers a command
_LONGEST_GLITCH_S = 1.0
_MAX_GAIN = 3  # a reading is not blamed for a command's jump that is this many times its own
_ONE_EVENT_S = 0.15
_DELTA_SPANS = 4  # a velocity may swing over its whole range in ordinary work


@dataclass(frozen=True)
class Jump:
    tick: int  # its place in the trace
    joint: str
    source: str  # READING or COMMAND
    size: float  # beyond the motion under way, in the joint's units
    score: float  # the size as a share of the joint's travel, by which joints are compared
    cause: str = ""
    last_tick: int | None = None  # of a wrong reading


def worst_jumps(trace: RunTrace, count: int) -> list[Jump]:
    scales = _scales(trace)
    found = []
    for episode in trace.episodes():
        readings = list(_reading_jumps(trace, episode, scales))
        found += _with_consequences(trace, readings, list(_command_jumps(trace, episode, scales)))
    worst: list[Jump] = []
    for jump in sorted(found, key=lambda candidate: (-candidate.score, candidate.source != READING)):
        if len(worst) < count and not any(_is_one_event(trace, jump, other) for other in worst):
            worst.append(jump if jump.cause else replace(jump, cause=_command_cause(trace, jump)))
    return worst


def _scales(trace: RunTrace) -> dict[str, float]:
    """Return each joint's usual travel. An arm's joints have the same units, and so share one scale."""
    spans = {}
    for names, values in ((trace.state_joints, trace["state"]), (trace.joints, trace["action"])):
        for name, column in zip(names, values.T, strict=True):
            if len(known := column[np.isfinite(column)]):
                spans[name] = float(np.ptp(np.percentile(known, (1, 99))))
    arm = [name for name in spans if name in trace.joints and not (trace.is_delta(name) or is_gripper(name))]
    usual = float(np.median([span for name in arm or spans if (span := spans[name])] or [1.0]))
    return {
        name: usual if name in arm else max(span, usual) * (_DELTA_SPANS if trace.is_delta(name) else 1)
        for name, span in spans.items()
    }


def _step_deviations(column: np.ndarray, episode: slice, looks_ahead: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the ticks at which a joint has a value, and how far each step was from its neighbours."""
    ticks = episode.start + np.flatnonzero(np.isfinite(column[episode]))
    if len(steps := np.diff(column[ticks])) == 0:
        return ticks[1:], steps
    if looks_ahead:
        around = sliding_window_view(np.pad(steps, _NEIGHBOURS), 2 * _NEIGHBOURS + 1)
    else:
        around = sliding_window_view(np.pad(steps, (_NEIGHBOURS, 0))[:-1], _NEIGHBOURS)
    return ticks[1:], steps - np.median(around, axis=1)


def _largest(deviations: np.ndarray, threshold: float) -> list[int]:
    """Return the indices of the largest deviations, in the order of time."""
    places = np.argsort(-np.abs(deviations), kind="stable")[:_CANDIDATES]
    return sorted(places[np.abs(deviations[places]) > threshold].tolist())


def _reading_jumps(trace: RunTrace, episode: slice, scales: dict[str, float]) -> Iterator[Jump]:
    """Yield the jumps in the readings that no command explains."""
    times_s = trace["run_s"]
    for joint, column in zip(trace.state_joints, trace["state"].T, strict=True):
        ticks, deviations = _step_deviations(column, episode, looks_ahead=True)
        if not len(ticks) or trace.is_delta(joint):
            continue
        noise = float(np.percentile(np.abs(deviations), 75))
        threshold = max(_NOISE_MARGIN * noise, _MIN_READING_SCORE * scales[joint])
        places = _largest(deviations, threshold)
        returns = set()
        for place in places:
            tick = int(ticks[place])
            size = float(deviations[place])
            if place in returns or _was_commanded(trace, episode, joint, tick, size):
                continue
            jump = Jump(tick, joint, READING, size, abs(size) / scales[joint], last_tick=tick)
            soon = (
                later for later in places if 0 < times_s[ticks[later]] - times_s[tick] <= _LONGEST_GLITCH_S
            )
            if (back := next((later for later in soon if -deviations[later] / size > 0.5), None)) is None:
                unexplained = "The reading jumped with no command behind it: a push, a slip or the sensor."
                yield replace(jump, cause=unexplained)
                continue
            returns.add(back)
            lasted_ms = 1000 * (times_s[ticks[back]] - times_s[tick])
            cause = f"A wrong reading: no command was behind it, and it was back {lasted_ms:.0f} ms later."
            yield replace(jump, cause=cause, last_tick=int(ticks[back]) - 1)


def _was_commanded(trace: RunTrace, episode: slice, joint: str, tick: int, size: float) -> bool:
    if joint not in trace.joints:
        return False
    since = max(episode.start, int(np.searchsorted(trace["run_s"], trace["run_s"][tick] - _FOLLOWING_S)) - 1)
    commands = trace["action"][since : tick + 1, trace.joints.index(joint)]
    if np.isnan(commands[0]) or since == episode.start:  # the first command steps from the measured pose
        commands = np.append(trace["state"][since, trace.state_joints.index(joint)], commands)
    return bool((np.diff(commands[np.isfinite(commands)]) / size > 0.5).any())


def _command_jumps(trace: RunTrace, episode: slice, scales: dict[str, float]) -> Iterator[Jump]:
    """Yield the jumps in the commands. A gripper's are left out, as it is meant to snap open and shut."""
    for joint, column in zip(trace.joints, trace["action"].T, strict=True):
        ticks, deviations = _step_deviations(column, episode, looks_ahead=False)
        if not len(ticks) or is_gripper(joint):
            continue
        if trace.is_delta(joint):
            deviations = column[ticks] - column[ticks - 1]
        for place in _largest(deviations, _MIN_SCORE * scales[joint]):
            size = float(deviations[place])
            yield Jump(int(ticks[place]), joint, COMMAND, size, abs(size) / scales[joint])


def _with_consequences(trace: RunTrace, readings: list[Jump], commands: list[Jump]) -> list[Jump]:
    """Blame a command's jump on the wrong reading that the policy saw, and rank that reading higher."""
    times_s = trace["run_s"]
    for index, command in enumerate(commands):
        # The tick of the observation behind this command, and behind the one that it jumped from.
        pair = slice(command.tick - 1, command.tick + 1)
        seen_s = times_s[pair] - trace["observation_age_s"][pair]
        seen = np.searchsorted(times_s, seen_s[np.isfinite(seen_s)] - 1e-6).tolist()
        for place, reading in enumerate(readings):
            is_wrong = [reading.tick <= tick <= (reading.last_tick or 0) for tick in seen]
            if any(is_wrong) and not all(is_wrong) and abs(command.size) <= _MAX_GAIN * abs(reading.size):
                at_s = trace["time_s"][reading.tick]
                cause = f"The policy acted on the jump in {reading.joint}'s reading at {at_s:.2f} s."
                commands[index] = replace(command, cause=cause + _describe_limit(trace, command))
                readings[place] = replace(reading, score=max(reading.score, command.score))
                break
    return readings + commands


def _is_one_event(trace: RunTrace, jump: Jump, other: Jump) -> bool:
    is_alike = jump.source == other.source and (jump.source == COMMAND or jump.joint == other.joint)
    return is_alike and abs(trace["run_s"][jump.tick] - trace["run_s"][other.tick]) < _ONE_EVENT_S


def _command_cause(trace: RunTrace, jump: Jump) -> str:
    tick = jump.tick
    holds = trace["hold"]
    times_s = trace["run_s"]
    before = HOLDS[int(holds[tick - 1])]
    now = HOLDS[int(holds[tick])]
    if now is Hold.HOMING:
        cause = "The robot left the policy's path, to go home."
    elif Hold.HANDING_OVER in (before, now) or trace["intervention"][tick] == 1:
        cause = "The operator had the leader, or was taking it."
    elif now:
        cause = f"The robot stopped short, for a hold ({now})."
    elif before:
        began = tick - int(np.argmax(np.append(holds[:tick][::-1], 0) == 0))
        held_ms = 1000 * (times_s[tick] - times_s[began])
        mostly = np.bincount(holds[began:tick].astype(int)).argmax()
        cause = f"The robot moved on after a hold of {held_ms:.0f} ms ({HOLDS[mostly]})."
    elif (
        trace["limited"][tick - 1, (joint := trace.joints.index(jump.joint))] > trace["limited"][tick, joint]
    ):
        cause = "The command caught up with the policy's, after a limit had held it back."
    elif trace.is_drafted[tick] != trace.is_drafted[tick - 1]:
        new, old = ("draft", "policy") if trace.is_drafted[tick] else ("policy", "draft")
        cause = f"The {new} took over from the {old}."
    elif trace["request"][tick] != trace["request"][tick - 1] and not _is_within_a_chunk(trace, jump):
        age_ms = 1000 * trace["observation_age_s"][tick]
        cause = f"A new chunk, from an observation {age_ms:.0f} ms old, disagreed with the one before."
    else:
        cause = f"The {'draft' if trace.is_drafted[tick] else 'policy'}'s own chunk has this jump."
    return cause + _describe_limit(trace, jump)


def _is_within_a_chunk(trace: RunTrace, jump: Jump) -> bool:
    """Return whether a jump between two chunks is also inside the new chunk or the old one."""
    joint = trace.joints.index(jump.joint)
    seam = trace.seams.get(jump.tick, {})
    agreements = ((seam.get("before"), jump.tick - 1), (seam.get("replaced"), jump.tick))
    return any(
        isinstance(row, list)
        and len(row) == len(trace.joints)
        and abs(row[joint] - trace["proposed"][tick, joint]) < abs(jump.size) / 2
        for row, tick in agreements
    )


def _describe_limit(trace: RunTrace, jump: Jump) -> str:
    place = jump.tick, trace.joints.index(jump.joint)
    proposed, sent, executed = (trace[key][place] for key in ("proposed", "sent", "action"))
    if limit := LIMITS[int(trace["limited"][place])]:
        return f" The {limit} limit cut {proposed:.4g} to {sent:.4g}."
    if abs(sent - executed) > abs(jump.size) / 10:
        return f" The robot's driver changed {sent:.4g} to {executed:.4g}."
    return ""

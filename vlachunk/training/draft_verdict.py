"""Whether an audited draft is worth using, in the terms of someone who has a robot."""

import time
from dataclasses import dataclass
from statistics import median

import numpy as np

from vlachunk.intervals import wilson_interval
from vlachunk.observations import numbered_joints
from vlachunk.policies.lerobot.model import LeRobotModel
from vlachunk.spec import DEFAULT_RATE_HZ, PolicySpec, joint_name
from vlachunk.speculation.acceptance import DEFAULT_REFRESH, Licence

_TIMINGS = 3
_USEFUL_SHARE = 0.5  # of the time, for which a draft must drive


@dataclass(frozen=True)
class DraftVerdict:
    """A draft's measurements on held-out frames, in the order in which they were recorded."""

    spec: PolicySpec
    errors: np.ndarray  # [frames, rows, joints]: how far the draft is from the policy, in the robot's units
    passed: np.ndarray  # bool [frames]: whether the audit accepts the draft
    segments: int  # the stretches that the frames come from
    inference_s: float  # of one of the policy's own chunks, on this machine
    audit_cost: float  # as a share of that

    @property
    def drive_share(self) -> float:
        """The share of chunks that the draft would drive, by the rules of the control loop."""
        licence = self._new_licence()
        driven = 0
        for has_passed in self.passed.tolist():
            turn = licence.next_turn()
            driven += turn.draft_drives
            if turn.is_audited:
                licence.record_verdict(has_passed)
        return driven / len(self.passed)

    @property
    def drive_interval(self) -> list[float]:
        """The 95% interval of `drive_share`. Neighbouring frames are alike, so each segment is one trial."""
        return wilson_interval(self.drive_share * self.segments, self.segments)

    @property
    def unchecked_s(self) -> float:
        """The longest time from the draft going wrong to the verdict of the next audit."""
        audit_s = self.inference_s * (1 + self.audit_cost)
        gap_s = min(self._new_licence().max_gap_s, (DEFAULT_REFRESH + 1) * self._replan_s)
        return max(gap_s, audit_s) + audit_s

    def describe(self) -> str:
        names = map(joint_name, self.spec.action_keys or numbered_joints(self.errors.shape[2]))
        played = self.errors[:, : self.spec.replan_ticks]
        typical, large = np.percentile(played, (50, 95), axis=(0, 1))
        low, high = self.drive_interval
        lines = [
            "The draft's error, in each joint's own units (the median, and the 95th percentile):",
            *map("  {}: {:.2g}, {:.2g}".format, names, typical, large),
            f"It would drive {self.drive_share:.0%} of the time (95% interval {low:.0%} to {high:.0%}).",
            f"On this machine, it can drive unchecked for up to about {self.unchecked_s:.1f} s.",
            self._describe_worth(),
        ]
        return "\n".join(lines)

    @property
    def _rate_hz(self) -> float:
        return self.spec.rate_hz or DEFAULT_RATE_HZ

    @property
    def _replan_s(self) -> float:
        return self.spec.replan_ticks / self._rate_hz

    def _new_licence(self) -> Licence:
        return Licence(DEFAULT_REFRESH, self.audit_cost, self._replan_s)

    def _describe_worth(self) -> str:
        lasts_s = self.errors.shape[1] / self._rate_hz
        speed = f"a chunk takes {1000 * self.inference_s:.0f} ms, and lasts {1000 * lasts_s:.0f} ms"
        low, high = self.drive_interval
        if high < _USEFUL_SHARE:
            return "Not worth using: it would seldom drive. More --steps or more episodes may change that."
        if 2 * self.inference_s <= lasts_s:
            return (
                f"Not needed on this machine: the policy keeps up by itself, as {speed}. The draft would "
                "only save compute, and react sooner."
            )
        if low < _USEFUL_SHARE:
            return f"It may help on this machine, where {speed}. These frames are too few to tell."
        return (
            f"Worth using on this machine, where the robot would otherwise hold: {speed}. "
            "Give --decoding relaxed, which is lossy."
        )


def time_chunk(model: LeRobotModel) -> float:
    """Return the median seconds that one of the policy's own chunks takes."""
    seconds = []
    for _ in range(_TIMINGS):
        started_s = time.perf_counter()
        for part in model.sampler.sample(model.dummy_batch()):
            part.actions.cpu()
        seconds.append(time.perf_counter() - started_s)
    return median(seconds)

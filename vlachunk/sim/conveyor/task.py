"""The sorting task: its goals, how an episode starts, what disturbs it, and how it ends.

All wordings are model-written.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from vlachunk.errors import InputError, require_choice
from vlachunk.sim.conveyor.world import BELT_X_M, OPEN, RATE_HZ, STEPS_PER_TICK, ConveyorWorld, joints_for
from vlachunk.sim.env import EnvOptions

COLORS = ("red", "green", "blue", "yellow")
BINS = ("left", "right")
MAX_TICKS = 8 * RATE_HZ
BELT_SPEED_M_S = (0.02, 0.05)

_NUDGED_SHARE = 0.3
_NUDGE_RANGE_M = 0.055
_NUDGE_FORCE_N = (0.15, 0.19)  # for one tick, which slides a cube 1 to 2 cm
_BIN_HALF_WIDTH_M = 0.046
_IN_BIN_BELOW_M = 0.03
_AT_REST_M_S = 0.01
_AT_REST_TICKS = 3
_RELEASED_M = 0.02


@dataclass(frozen=True)
class Goal:
    color: str
    bin: str

    def phrase(self, template: str) -> str:
        return template.format(color=self.color, bin=self.bin)


GOALS = tuple(Goal(color, side) for color, side in product(COLORS, BINS))

WORDINGS = {
    "scene": (
        "Put the {color} cube in the {bin} bin.",
        "Pick up the {color} cube and drop it in the {bin} bin.",
        "Move the {color} block to the bin on the {bin}.",
        "Sort the {color} cube into the {bin} bin.",
    ),
    # For evaluation only: each has a verb, a noun or a structure that training never sees.
    "unseen": (
        "Retrieve the {color} cube and stash it in the {bin} bin.",
        "Chuck the {color} die into the {bin} hamper.",
        "In the {bin} bin is where I'd like the {color} block.",
        "Could you kindly relocate the {color} toy to the {bin} compartment?",
        "Pluck the {color} part from the moving track and release it on the {bin}.",
        "Make sure that the {color} package lands in the {bin}-side carton.",
        "There's a {color} cube coming. Unload it at the {bin} bin.",
        "Load the {bin} bin with whichever block looks {color}.",
        "{color} widget -> {bin} slot",
        "Hey, scoop up that {color} parcel and pop it in the pail to the {bin}, will you?",
    ),
}

_SENTENCES = (
    "Put {cube} in {place}.",
    "place {cube} into {place}",
    "Please move {cube} to {place}.",
    "Pick up {cube} and drop it in {place}.",
    "grab {cube} from the belt and put it in {place}",
    "Take {cube} off the conveyor, then set it down in {place}.",
    "Can you bring {cube} to {place}?",
    "Sort {cube} into {place}",
    "{cube} goes in {place}.",
    "{cube} belongs in {place}",
    "I want {cube} in {place}, thanks.",
    "Into {place}, put {cube}.",
    "{place} needs {cube}",
    "Robot, transfer {cube} to {place} now!",
    "Find {cube}. Lift it and carry it to {place}.",
    "Your task is to catch {cube} and throw it into {place}.",
    "{cube} to {place}",
    "Let's have {cube} sent to {place}.",
)
_CUBES = (
    "the {color} cube",
    "the {color} block",
    "the {color} one",
    "{color}",
    "a {color} object",
    "the small {color} piece",
    "the cube that is {color}",
    "the {color}-coloured box",
)
_PLACES = (
    "the {bin} bin",
    "the bin on the {bin}",
    "the {bin} box",
    "the container to your {bin}",
    "the {bin} tray",
    "the {bin} side",
    "{bin} bucket",
    "the {bin}most bin",
)


def paraphrases(goal: Goal) -> list[str]:
    """Return the wordings of a goal that training draws from."""
    return [
        goal.phrase(sentence.format(cube=cube, place=place))
        for sentence, cube, place in product(_SENTENCES, _CUBES, _PLACES)
    ]


class SortingTask:
    """The state of an episode. `outcome` is None, then "success", "wrong_cube", "wrong_bin" or "timeout"."""

    def __init__(self) -> None:
        self.world = ConveyorWorld()
        self.reset(np.random.default_rng(0))

    def reset(self, rng: np.random.Generator, options: EnvOptions | None = None) -> None:
        """Start a random episode. The options change the instruction, and leave the scene as it is."""
        options = dict(options or {})
        colors = [COLORS[index] for index in rng.permutation(len(COLORS))[:3]]
        along = rng.uniform(-0.03, 0.01) + np.cumsum([0, *rng.uniform(0.055, 0.08, 2)])
        poses = np.stack([BELT_X_M + rng.uniform(-0.02, 0.02, 3), along, rng.uniform(-0.3, 0.3, 3)], axis=1)
        start = joints_for(*rng.uniform((0.13, -0.04, 0.09), (0.17, 0.04, 0.11)))
        belt_speed_m_s = rng.uniform(*BELT_SPEED_M_S)
        drawn = {"color": colors[rng.integers(3)], "bin": BINS[rng.integers(2)], "wording": "scene"}
        valid = {"color": colors, "bin": list(BINS), "wording": list(WORDINGS)}
        if options.pop("other_cube", False):
            drawn["color"] = colors[colors.index(drawn["color"]) - 1]
        for name, value in options.items():
            require_choice("reset option", name, valid)
            require_choice(f"{name} for this episode", value, valid[name])
        chosen = drawn | {name: str(value) for name, value in options.items()}
        templates = WORDINGS[chosen["wording"]]

        self.goal = Goal(chosen["color"], chosen["bin"])
        self.instruction = self.goal.phrase(templates[int(rng.random() * len(templates))])
        self.outcome: str | None = None
        self.nudged = False
        self.steps = 0
        self._resting_ticks = 0
        heading = rng.uniform(0, 2 * np.pi)
        force_n = rng.uniform(*_NUDGE_FORCE_N) * np.array([np.cos(heading), np.sin(heading)])
        self._nudge_force_n = force_n if rng.random() < _NUDGED_SHARE else None
        self.world.reset([*start, OPEN], dict(zip(colors, poses, strict=True)), belt_speed_m_s)

    def advance(self, steps: int = STEPS_PER_TICK) -> None:
        """Run physics steps, applying the task's rules at each tick boundary on the way."""
        while steps > 0:
            run = min(steps, STEPS_PER_TICK - self.steps % STEPS_PER_TICK)
            self.world.step(run)
            self.steps += run
            steps -= run
            if self.steps % STEPS_PER_TICK == 0:
                self._nudge()
                self.outcome = self.outcome or self._judge()

    def bin_holding(self, color: str) -> str | None:
        position = self.world.cube_position(color)
        if position[2] < _IN_BIN_BELOW_M:
            for side in BINS:
                if np.abs(position - self.world.bin_position(side))[:2].max() < _BIN_HALF_WIDTH_M:
                    return side
        return None

    def _distance_to_cube_m(self) -> float:
        return float(np.linalg.norm(self.world.grasp_point - self.world.cube_position(self.goal.color)))

    def _nudge(self) -> None:
        force_n = np.zeros(2)
        if self._nudge_force_n is not None and self._distance_to_cube_m() < _NUDGE_RANGE_M:
            force_n = self._nudge_force_n
            self._nudge_force_n = None
            self.nudged = True
        self.world.push_cube(self.goal.color, force_n)

    def _judge(self) -> str | None:
        color = self.goal.color
        side = self.bin_holding(color)
        if side not in (None, self.goal.bin):
            return "wrong_bin"
        if any(self.bin_holding(other) for other in self.world.colors if other != color):
            return "wrong_cube"
        is_still = side is not None and self.world.cube_speed_m_s(color) < _AT_REST_M_S
        resting = is_still and self._distance_to_cube_m() > _RELEASED_M
        self._resting_ticks = self._resting_ticks + 1 if resting else 0
        if self._resting_ticks >= _AT_REST_TICKS:
            return "success"
        return "timeout" if self.steps >= MAX_TICKS * STEPS_PER_TICK else None


def episode_rng(seed: int | None) -> np.random.Generator:
    """Return the generator that gymnasium makes for a seed, so that a seed means one episode everywhere."""
    if seed is not None and seed < 0:
        raise InputError(f"A seed must be 0 or more, not {seed}.")
    return np.random.default_rng(seed)

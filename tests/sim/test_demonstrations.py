from itertools import islice

import numpy as np
import pytest

from vlachunk.sim import DEFAULT_SCENE
from vlachunk.sim.env import Simulation
from vlachunk.sim.scenes import find_scene


@pytest.mark.sweep
@pytest.mark.parametrize("name", [DEFAULT_SCENE, "metaworld/pick-place-v3"])
def test_an_expert_makes_mistakes_now_and_then_and_only_when_disturbed(name, opengl):
    def share_of_mistakes(disturbed):
        mistakes = []
        for seed in range(3):
            simulation.reset(seed)
            frames = scene.demonstrate(simulation, 1, 4, np.random.default_rng(seed), disturbed)
            mistakes += [not np.allclose(frame.action, frame.plan[0]) for frame in islice(frames, 12)]
        return np.mean(mistakes)

    with (scene := find_scene(name)).make() as env:
        simulation = Simulation(env)
        assert share_of_mistakes(False) == 0 < share_of_mistakes(True) < 0.5

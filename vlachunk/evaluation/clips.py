"""A video of a finished episode, made by replaying its actions from its seed."""

import base64
import io
import math
from collections.abc import Iterator
from fractions import Fraction

import gymnasium as gym
import numpy as np
from PIL import Image

from vlachunk.errors import VlachunkError
from vlachunk.evaluation.episodes import seed_globals
from vlachunk.evaluation.trial import Record
from vlachunk.sim.simulation import Simulation

_FRAMES_A_SECOND, _MAX_FRAMES = 10, 150
_WIDTH, _MAX_HEIGHT = 320, 480


def film(env: gym.Env, episode: Record) -> str:
    """WebM at the episode's own speed, in base64."""
    import av

    actions = np.frombuffer(base64.b64decode(episode["actions"]), "<f4").reshape(
        -1, *env.action_space.shape or ()
    )
    frames = min(_MAX_FRAMES, episode["seconds"] * _FRAMES_A_SECOND)
    every = math.ceil(len(actions) / frames)
    rate = Fraction(len(actions) / episode["seconds"] / every).limit_denominator(1000)
    file = io.BytesIO()
    with av.open(file, "w", format="webm") as container:
        stream = container.add_stream(
            "libvpx-vp9", rate, {"crf": "34", "deadline": "realtime", "cpu-used": "8"}
        )
        assert isinstance(stream, av.VideoStream)
        for index, pixels in enumerate(_replay(env, episode, actions, every)):
            if index == 0:
                height = min(_MAX_HEIGHT, 2 * math.ceil(_WIDTH / 2 * pixels.shape[0] / pixels.shape[1]))
                stream.width, stream.height, stream.bit_rate = _WIDTH, height, 0
            image = Image.fromarray(pixels).resize((stream.width, stream.height))
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return base64.b64encode(file.getvalue()).decode()


def _replay(env: gym.Env, episode: Record, actions: np.ndarray, every: int) -> Iterator[np.ndarray]:
    simulation = Simulation(env, max_ticks=len(actions))
    seed_globals(episode["seed"])
    simulation.reset(episode["seed"])
    seed_globals(episode["seed"])  # as in the episode, when its first tick came
    for index, action in enumerate(actions):
        if index % every == 0:
            yield simulation.view()
        if simulation.step(action):
            break
    if (bool(simulation.success), index + 1) != (episode["success"], len(actions)):
        raise VlachunkError("the same seed and actions gave another outcome.")
    yield simulation.view()

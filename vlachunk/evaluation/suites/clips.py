"""A video of a finished episode, made by replaying its actions from its seed."""

import base64
import io
import math
from collections.abc import Iterator
from fractions import Fraction

import gymnasium as gym
import numpy as np
from PIL import Image

from vlachunk.adapters.gym_robot import step
from vlachunk.errors import VlachunkError
from vlachunk.evaluation.suites.rig import Record, seed_globals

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
    seed_globals(episode["seed"])
    observation, _ = env.reset(seed=episode["seed"])
    seed_globals(episode["seed"])  # as in the episode, when its first tick came
    success: bool | None = False
    for index, action in enumerate(actions):
        if index % every == 0:
            yield _picture(env, observation)
        observation, success, ended = step(env, action)
        if ended:
            break
    if (bool(success), index + 1) != (episode["success"], len(actions)):
        raise VlachunkError("the same seed and actions gave another outcome.")
    yield _picture(env, observation)


def _picture(env: gym.Env, observation: dict | None) -> np.ndarray:
    """The environment's own view, or else the first camera's."""
    if env.render_mode == "rgb_array":
        return np.asarray(env.render())
    pixels = (observation or env.observe())["pixels"]  # type: ignore[attr-defined]
    return np.asarray(next(iter(pixels.values())) if isinstance(pixels, dict) else pixels)

"""The one path from a caller's observation to a policy's inputs.

An observation is ours ("pixels" and "agent_pos"), a LeRobot dataset's frame, or a LeRobot robot's reading.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vlachunk.errors import InputError
from vlachunk.spec import PolicySpec, Shape, joint_name, numbered_joints
from vlachunk.types import ACTION, STATE, Observation, camera_name, finite_array


def read_inputs(
    observation: Observation, spec: PolicySpec, joints: Sequence[str] | None = None, copies: bool = True
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Checked copies of the images [H, W, 3] by camera, and of the state, float32 [joints].

    Images are uint8, or float32 from 0 to 1 where a dataset's frame had them so. `joints` are for messages.
    Without `copies`, an image may be the caller's own array.
    """
    joints = joints or spec.state_keys or numbered_joints(spec.state_size)
    keys = list(observation) if isinstance(observation, Mapping) else []
    is_frame, named = _is_frame(keys), set(map(joint_name, joints))
    if is_frame:
        pixels, state = _from_frame(observation, spec)
    elif not _is_ours(keys) and any(is_joint_key(key) or key in named for key in keys):
        pixels, state = observation, _measured_state(observation, spec)
    else:
        pixels, state = _from_ours(observation, keys)
    pixels = spec.renamed_cameras(pixels)
    if missing := [name for name in spec.cameras if name not in pixels]:
        raise InputError(
            f"The observation lacks the camera {', '.join(missing)}. "
            f"The policy needs {list(spec.cameras)}, and it has {list(pixels)}."
        )
    images = {
        name: _read_image(name, pixels[name], shape, spec.resizes, is_frame)
        for name, shape in spec.cameras.items()
    }
    if copies:
        images = {name: np.array(each, order="C") for name, each in images.items()}
    return images, finite_array(
        f"The state {STATE if is_frame else 'agent_pos'!r}", state, joints, rows=False
    )


def split_observation(observation: Observation) -> tuple[dict[str, Any], np.ndarray] | None:
    """The images [H, W, 3] by camera and the state, with no policy to check them by. None for a reading."""
    keys = list(observation) if isinstance(observation, dict | Mapping) else []
    if _is_frame(keys):
        arrays = {
            key: np.asarray(_on_host(observation[key])) for key in keys if key.startswith("observation.")
        }
        images = {camera_name(key): each for key, each in arrays.items() if each.ndim == 3}
        for name, image in images.items():
            shape = image.shape if image.shape[2] == 3 else (*image.shape[1:], image.shape[0])
            images[name] = (
                as_bytes(_read_image(name, image, shape, False, True).copy()) if shape[2] == 3 else image
            )
        return images, np.ravel(arrays.get(STATE, ()))
    if keys and not _is_ours(keys):
        return None
    pixels, state = _from_ours(observation, keys)
    return {name: _on_host(image) for name, image in pixels.items()}, np.ravel(_on_host(state))


def split_reading(reading: Observation) -> tuple[dict[str, Any], np.ndarray]:
    """The same of a LeRobot robot's reading, with the joints in its own order."""
    values = {key: _on_host(value) for key, value in reading.items()}
    state = [value for key, value in values.items() if is_joint_key(key)]
    return {key: value for key, value in values.items() if np.ndim(value) == 3}, np.array(state)


def as_bytes(image: np.ndarray) -> np.ndarray:
    """The camera's own bytes, from what `read_inputs` gave."""
    return image if image.dtype == np.uint8 else (image * 255).round().astype(np.uint8)


def _is_frame(keys: list[str]) -> bool:
    """A LeKiwi's reading has "observation.state" too, but beside a key for each joint."""
    has_columns = any(str(key).startswith("observation.") for key in keys)
    is_reading = any(
        is_joint_key(key) and not str(key).startswith((f"{ACTION}.", "observation.")) for key in keys
    )
    return has_columns and not is_reading and "pixels" not in keys


def _is_ours(keys: list[str]) -> bool:
    return "pixels" in keys or "agent_pos" in keys


def _from_ours(observation: Observation, keys: list[str]) -> tuple[Mapping[str, Any], Any]:
    for key in ("pixels", "agent_pos"):
        if key not in keys:
            raise InputError(
                f"The observation lacks {key!r}. It must be a dict of 'pixels' and 'agent_pos', "
                "a LeRobot dataset's frame, or a LeRobot robot's observation."
            )
    pixels = observation["pixels"]
    return pixels if isinstance(pixels, Mapping) else {}, observation["agent_pos"]


def _from_frame(frame: Observation, spec: PolicySpec) -> tuple[Mapping[str, Any], Any]:
    if spec.state_size and STATE not in frame:
        raise InputError(f"The frame lacks {STATE!r}; it has {list(frame)}.")
    pixels = {camera_name(key): value for key, value in frame.items() if key != STATE}
    return pixels, np.atleast_1d(_on_host(frame[STATE])) if spec.state_size else ()


def _measured_state(reading: Observation, spec: PolicySpec) -> list[Any]:
    """By name if the policy names its joints, or else in the robot's order, as LeRobot records them."""
    if not spec.state_size:
        return []
    keys = spec.state_keys or spec.action_keys or ()
    if len(keys) != spec.state_size:
        keys = list(filter(is_joint_key, reading))
    spelled = {joint_name(str(key)): key for key in reading}
    keys = [key if key in reading else spelled.get(joint_name(key), key) for key in keys]
    if missing := [key for key in keys if key not in reading]:
        raise InputError(f"The robot's observation lacks {', '.join(missing)}; it has {list(reading)}.")
    return [reading[key] for key in keys]


def is_joint_key(key: object) -> bool:
    """Whether LeRobot would record it as a joint."""
    return str(key).endswith((".pos", ".vel"))


def _on_host(value: Any) -> Any:
    torch = sys.modules.get("torch")  # the robot's side runs without it
    return value.numpy(force=True) if torch and isinstance(value, torch.Tensor) else value


def _read_image(name: str, value: Any, shape: Shape, any_size: bool, is_frame: bool) -> np.ndarray:
    try:
        image = np.asarray(_on_host(value))
    except (TypeError, ValueError) as error:
        raise InputError(f"The camera {name!r} did not give an array: {error}") from error
    if is_frame and image.ndim == 3 and image.shape[0] == shape[2] and image.shape != shape:
        image = image.transpose(1, 2, 0)
    if image.shape != shape and not (any_size and image.shape[2:] == shape[2:] and image.size):
        raise InputError(
            f"The camera {name!r} has shape {image.shape}, but the policy needs {shape} (height, width, RGB)."
        )
    if is_frame and image.dtype.kind == "f":
        if not 0 <= image.min() <= image.max() <= 1:
            raise InputError(
                f"The camera {name!r} must be uint8, or floats from 0 to 1, "
                f"but runs from {image.min():g} to {image.max():g}."
            )
        return np.asarray(image, np.float32)
    if image.dtype != np.uint8:
        raise InputError(
            f"The camera {name!r} has dtype {image.dtype}, but the policy needs uint8, 0 to 255."
        )
    return image

"""The one path from a caller's observation to a policy's inputs.

An observation is ours ("pixels" and "agent_pos"), a LeRobot dataset's frame, or a LeRobot robot's reading.
"""

import math
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from vlachunk.errors import InputError
from vlachunk.spec import PolicySpec, Shape, joint_name
from vlachunk.types import (
    ACTION,
    ENVIRONMENT,
    ENVIRONMENT_COLUMN,
    STATE,
    Observation,
    Reading,
    SceneObservation,
    camera_name,
)

_MAX_BUFFERS = 32
MAX_INSTRUCTION_CHARS = 1000
MAX_VALUE = 1e15  # of a joint; its square must fit in float32, even once it is scaled
_FEW_VALUES = 1000  # which Python checks sooner than NumPy does in a tick, whose caches are cold


def read_inputs(
    observation: Observation, spec: PolicySpec, joints: Sequence[str] | None = None, copies: bool = True
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Validate an observation, and return its images [H, W, 3] by camera and its state, float32 [joints].

    Images are uint8, or float32 from 0 to 1 where a dataset's frame had them so. `joints` are for messages.
    Without `copies`, an image may be the caller's own array.
    """
    joints = joints or spec.state_keys or numbered_joints(spec.state_size)
    keys = list(observation) if isinstance(observation, Mapping) else []
    is_frame = _is_frame(keys)
    pixels: Mapping[str, object]
    state: object
    if is_frame:
        pixels, state = _from_frame(observation, spec)
    elif not _is_ours(keys) and any(is_joint_key(key) or key in map(joint_name, joints) for key in keys):
        pixels = observation
        state = _measured_state(observation, spec)
    else:
        pixels, state = _from_ours(observation, keys)
    pixels = renamed_cameras(pixels, spec)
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
        images = {name: np.array(image, order="C") for name, image in images.items()}
    what = f"The state {STATE if is_frame else 'agent_pos'!r}"
    return images, finite_array(what, state, joints, rows=False)


def find_environment(observation: Observation) -> dict[str, np.ndarray]:
    """Return a copy of the observation's `ENVIRONMENT` under that key, or an empty dict."""
    values = observation.get(ENVIRONMENT, observation.get(ENVIRONMENT_COLUMN))
    return {} if values is None else {ENVIRONMENT: np.array(_on_host(values))}


def scene_observation(
    pixels: dict[str, np.ndarray], state: np.ndarray, source: Observation
) -> SceneObservation:
    """Build an observation from images and a state, with a copy of any `ENVIRONMENT` that `source` has."""
    observation = SceneObservation(pixels=pixels, agent_pos=state)
    if environment := find_environment(source):
        observation[ENVIRONMENT] = environment[ENVIRONMENT]
    return observation


def earlier_observations(observation: Observation) -> list[Observation]:
    """Return the observation's "history", the oldest first."""
    return list(cast(Iterable[Observation], observation.get("history", ())))


def read_environment(observation: Observation, spec: PolicySpec) -> np.ndarray:
    """Return the simulator's state that the policy reads, as float32 [environment_size]."""
    if not spec.environment_size:
        return np.empty(0, np.float32)
    values = find_environment(observation).get(ENVIRONMENT)
    require_environment(None if values is None else values.shape, spec)
    names = [f"value {index}" for index in range(spec.environment_size)]
    return finite_array(f"The {ENVIRONMENT}", values, names, rows=False)


def require_environment(shape: Shape | None, spec: PolicySpec) -> None:
    if spec.environment_size and shape != (spec.environment_size,):
        raise InputError(
            f"The policy needs {spec.environment_size} values of {ENVIRONMENT!r} from a simulator, but got "
            f"{shape or 'none'}. In PushT, give --env.obs_type=environment_state_agent_pos."
        )


def observation_history(observation: Observation, spec: PolicySpec) -> list[Observation]:
    """Return the observations that the policy reads, oldest first. As in LeRobot, the first pads them."""
    has_history = spec.history > 1 and isinstance(observation, Mapping)
    moments = [*(earlier_observations(observation) if has_history else ()), observation]
    return ([moments[0]] * spec.history + moments)[-spec.history :]


class History[Moment: Observation]:
    """Keeps each tick's observation, for as long as the policy may read it."""

    def __init__(self, spec: PolicySpec) -> None:
        self._stride = spec.history_stride
        self._recent: deque[Moment] = deque(maxlen=1 + (spec.history - 1) * spec.history_stride)

    def add(self, observation: Moment) -> None:
        self._recent.append(observation)

    def latest(self) -> Moment:
        *earlier, observation = reversed(list(self._recent)[:: -self._stride])
        return cast(Moment, {**observation, "history": earlier}) if earlier else observation

    def clear(self) -> None:
        self._recent.clear()


def split_observation(observation: Observation) -> tuple[dict[str, np.ndarray], np.ndarray] | None:
    """Return the images [H, W, 3] by camera and the state, unchecked. Return None for a robot's reading."""
    keys = list(observation) if isinstance(observation, dict | Mapping) else []
    if _is_frame(keys):
        inputs = [key for key in keys if key.startswith("observation.")]
        arrays = {key: np.asarray(_on_host(observation[key])) for key in inputs}
        images = {camera_name(key): array for key, array in arrays.items() if array.ndim == 3}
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


def split_reading(reading: Observation) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the images and the state of a LeRobot robot's reading, with the joints in the robot's order."""
    values = {key: _on_host(value) for key, value in reading.items()}
    state = [value for key, value in values.items() if is_joint_key(key)]
    return {key: value for key, value in values.items() if np.ndim(value) == 3}, np.array(state)


def as_bytes(image: np.ndarray) -> np.ndarray:
    """Convert an image from `read_inputs` to uint8."""
    return image if image.dtype == np.uint8 else (image * 255).round().astype(np.uint8)


def _is_frame(keys: list[str]) -> bool:
    """Return whether these are a dataset frame's keys. A LeKiwi's reading has "observation.state" too."""
    has_columns = any(str(key).startswith("observation.") for key in keys)
    of_frames = f"{ACTION}.", "observation."
    is_reading = any(is_joint_key(key) and not str(key).startswith(of_frames) for key in keys)
    return has_columns and not is_reading and "pixels" not in keys


def _is_ours(keys: list[str]) -> bool:
    return "pixels" in keys or "agent_pos" in keys


def _from_ours(observation: Observation, keys: list[str]) -> tuple[Mapping[str, object], object]:
    for key in ("agent_pos",) if ENVIRONMENT in keys else ("pixels", "agent_pos"):
        if key not in keys:
            raise InputError(
                f"The observation lacks {key!r}. It must be a dict of 'pixels' and 'agent_pos', "
                "a LeRobot dataset's frame, or a LeRobot robot's observation."
            )
    pixels = observation.get("pixels")
    if not isinstance(pixels, Mapping):  # one image, which LeRobot calls "observation.image"
        pixels = {} if pixels is None else {"image": pixels}
    return pixels, observation["agent_pos"]


def _from_frame(frame: Observation, spec: PolicySpec) -> tuple[Mapping[str, object], object]:
    if spec.state_size and STATE not in frame:
        raise InputError(f"The frame lacks {STATE!r}; it has {list(frame)}.")
    pixels = {camera_name(key): value for key, value in frame.items() if key != STATE}
    return pixels, np.atleast_1d(_on_host(frame[STATE])) if spec.state_size else ()


def _measured_state(reading: Observation, spec: PolicySpec) -> list[object]:
    """Return the joints by name if the policy names them, or else in the robot's order, as LeRobot does."""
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
    """Return whether LeRobot would record it as a joint."""
    return str(key).endswith((".pos", ".vel"))


def _on_host(value: object) -> Any:
    torch = sys.modules.get("torch")  # the robot's side runs without it
    return value.numpy(force=True) if torch and isinstance(value, torch.Tensor) else value


def _read_image(name: str, value: object, shape: Shape, any_size: bool, is_frame: bool) -> np.ndarray:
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


@dataclass(frozen=True, eq=False, slots=True)
class RobotObservation:
    """One reading of a robot, checked. Its frames may still be the driver's own memory."""

    state: np.ndarray  # float32 [state], read-only, in the policy's order
    positions: dict[int, float]  # of the measured joints, by their index among the policy's actions
    frames: dict[str, np.ndarray]  # by the robot's keys
    source: Reading  # for the `environment_state`, which is read only if the policy is asked
    time_s: float


class ObservationReader:
    """Reads a robot for one policy."""

    def __init__(
        self, state_keys: Sequence[str], position_keys: Mapping[int, str], cameras: Mapping[str, str]
    ) -> None:
        """`position_keys` follow the action's order. `cameras` maps the policy's names to the robot's."""
        self._keys = list(dict.fromkeys([*state_keys, *position_keys.values()]))
        self._state_size = len(state_keys)
        self._columns = {index: self._keys.index(key) for index, key in position_keys.items()}
        self._cameras = cameras
        # Memory is used again once its copy is gone. Fresh pages would cost a tick 1 ms for each frame.
        self._buffers: list[tuple[bytearray, Callable[[], object]]] = []

    def read(self, reading: Reading, time_s: float) -> RobotObservation:
        """Read an observation that has a number for each joint's key."""
        self._require_keys(reading, self._keys)
        values = [reading[key] for key in self._keys]
        if all(type(value) is float and abs(value) <= MAX_VALUE for value in values):
            return self._observation(np.array(values, np.float32), reading, time_s)  # a third of the cost
        return self.read_vector(values, reading, time_s)

    def read_vector(self, state: object, arrays: Reading, time_s: float) -> RobotObservation:
        """Read a state [joints] that is in the policy's order, and the cameras' arrays beside it."""
        return self._observation(
            finite_array("The robot's state", state, self._keys, rows=False), arrays, time_s
        )

    def for_policy(self, observation: RobotObservation) -> SceneObservation:
        """Return a copy as `predict` takes it, as a driver may refill its frames meanwhile."""
        pixels = {name: self._copy(observation.frames[key]) for name, key in self._cameras.items()}
        return scene_observation(pixels, observation.state.copy(), observation.source)

    def _observation(self, values: np.ndarray, reading: Reading, time_s: float) -> RobotObservation:
        self._require_keys(reading, self._cameras.values())
        frames = {key: _frame(reading, key) for key in self._cameras.values()}
        numbers = values.tolist()  # rounded as commands are
        positions = {index: numbers[column] for index, column in self._columns.items()}
        return RobotObservation(read_only(values[: self._state_size]), positions, frames, reading, time_s)

    def _require_keys(self, reading: Reading, keys: Iterable[str]) -> None:
        if missing := [key for key in keys if reading.get(key) is None]:
            raise InputError(f"The robot's observation lacks {', '.join(missing)}; it has {list(reading)}.")

    def _copy(self, frame: np.ndarray) -> np.ndarray:
        buffers = enumerate(self._buffers)
        free = (at for at, (memory, user) in buffers if len(memory) == frame.nbytes and user() is None)
        memory = bytearray(frame.nbytes) if (at := next(free, None)) is None else self._buffers.pop(at)[0]
        flat = np.frombuffer(memory, frame.dtype)  # every view of the copy keeps this one alive
        self._buffers.append((memory, weakref.ref(flat)))
        del self._buffers[:-_MAX_BUFFERS]
        (copy := flat.reshape(frame.shape))[...] = frame
        return copy


def _frame(reading: Reading, key: str) -> np.ndarray:
    frame = np.asarray(reading[key])
    if frame.dtype.kind not in "uif" or frame.ndim < 2:
        raise InputError(f"The camera {key!r} gave {type(reading[key]).__name__}, not an image.")
    return frame


def require_task(task: object, spec: PolicySpec) -> None:
    """Check an instruction. It may be empty if the policy reads none."""
    if spec.reads_task or not isinstance(task, str) or task.strip():
        require_instruction(task)


def renamed_cameras[Value](cameras: Mapping[str, Value], spec: PolicySpec) -> dict[str, Value]:
    """Rename cameras from the dataset's names to the policy's. A second call changes nothing."""
    moved = {target: cameras[source] for source, target in spec.renames.items() if source in cameras}
    return moved | {name: shape for name, shape in cameras.items() if name not in spec.renames}


def require_instruction(task: object) -> None:
    if not isinstance(task, str) or not task.strip():
        raise InputError(
            f"The instruction is empty or not text: {task!r}. Give a sentence such as 'Pick up the cup.'"
        )
    if len(task) > MAX_INSTRUCTION_CHARS:
        raise InputError(f"The instruction has {len(task)} characters; the limit is {MAX_INSTRUCTION_CHARS}.")
    try:
        task.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The instruction is not valid Unicode at character {error.start}.") from error


def finite_array(what: str, value: object, joints: Sequence[str], rows: bool) -> np.ndarray:
    """Return a finite float32 copy of shape [joints], or [n, joints] with `rows`, or raise an InputError."""
    try:
        if type(value) is np.ndarray and value.dtype == np.float32:
            array = value.copy()
        else:
            with np.errstate(over="ignore"):
                array = np.array(value, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be numbers: {error}") from error
    if array.ndim != 1 + rows or array.shape[-1] != len(joints):
        wanted = f"(steps, {len(joints)})" if rows else f"({len(joints)},)"
        raise InputError(f"{what} has shape {array.shape}, but needs {wanted}: {', '.join(joints)}.")
    if array.size <= _FEW_VALUES and math.hypot(*array.ravel().tolist()) <= MAX_VALUE:
        return array
    if not (is_usable := np.abs(array) <= MAX_VALUE).all():
        bad = ", ".join(joints[index] for index in np.unique(np.nonzero(~is_usable)[-1]))
        if np.isfinite(array).all():
            raise InputError(f"{what} is too large for {bad}; the limit is {MAX_VALUE:g}.")
        raise InputError(f"{what} is NaN or infinite for {bad}; every value must be finite.")
    return array


def read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def numbered_joints(count: int | None) -> list[str]:
    """Return placeholder names, for messages about joints that have none."""
    return [f"joint {index}" for index in range(count or 0)]

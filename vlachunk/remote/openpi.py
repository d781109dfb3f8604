"""Conversion between the observation keys of openpi's robots and ours."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from vlachunk.control.binding import require_rename_map
from vlachunk.errors import InputError, describe_unknown
from vlachunk.files import Fields
from vlachunk.observations import find_environment, require_task
from vlachunk.spec import PolicySpec
from vlachunk.types import IMAGE_PREFIX, STATE, Observation

_PREFIXES = re.compile(r"(observation[/.])?(images[/.]|pixels/)?")
_STATE = "state"
_PROMPT = "prompt"
_SYNONYMS = {"agent_pos": _STATE, "task": _PROMPT}
_DROID_STATE = ("joint_position", "gripper_position")
_SECOND_VIEWS = ("cam_low", "exterior_image_2_left")  # openpi's own policies leave these out too
_WRIST_WORDS = {"wrist", "hand", "gripper", "image2"}  # the last is LeRobot's name for LIBERO's

type Images = Mapping[str, np.ndarray]


class KeyLayout(NamedTuple):
    cameras: tuple[str, ...]
    arrange: Callable[[Images, np.ndarray, str], Fields]


def _libero(images: Images, state: np.ndarray, task: str) -> Fields:
    parts = {**images, _STATE: state}
    return {f"observation/{name}": part for name, part in parts.items()} | {_PROMPT: task}


def _droid(images: Images, state: np.ndarray, task: str) -> Fields:
    parts = {**images, **dict(zip(_DROID_STATE, (state[:-1], state[-1:]), strict=True))}
    return {f"observation/{name}": part for name, part in parts.items()} | {_PROMPT: task}


def _aloha(images: Images, state: np.ndarray, task: str) -> Fields:
    turned = {name: np.moveaxis(image, 2, 0) for name, image in images.items()}
    return {"images": turned, _STATE: state, _PROMPT: task}


def as_frame(images: Mapping[str, object], state: np.ndarray) -> Fields:
    return {f"{IMAGE_PREFIX}{name}": image for name, image in images.items()} | {STATE: state}


LAYOUTS = {
    "libero": KeyLayout(("image", "wrist_image"), _libero),
    "droid": KeyLayout(("exterior_image_1_left", "wrist_image_left"), _droid),
    "aloha": KeyLayout(("cam_high", "cam_left_wrist", "cam_right_wrist"), _aloha),
    "lerobot": KeyLayout((), lambda images, state, task: as_frame(images, state) | {"task": task}),
}


def to_openpi(layout: KeyLayout, images: Images, state: np.ndarray, task: str) -> Fields:
    """Build an observation in one of openpi's layouts. A camera with no clear place keeps its own name."""
    places = {own: place for place, own in match_cameras(layout.cameras, images).items()}
    return layout.arrange({places.get(name, name): image for name, image in images.items()}, state, task)


def match_cameras(wanted: Collection[str], offered: Collection[str]) -> dict[str, str]:
    """Map each wanted camera to the offered one of that name, or else to the only one mounted alike."""
    found = {name: name for name in wanted if name in offered}
    for mount in (_mount, lambda name: _mount(name)[0]):  # first with the side, and then without
        needs = [name for name in wanted if name not in found]
        spare = [name for name in offered if name not in (*found.values(), *_SECOND_VIEWS)]
        for name in needs:
            rivals, fitting = ([n for n in names if mount(n) == mount(name)] for names in (needs, spare))
            if len(rivals) == len(fitting) == 1 and not _are_opposite(name, fitting[0]):
                found[name] = fitting[0]
    return found


def _mount(camera: str) -> tuple[bool, str | None]:
    """Return whether a camera is on a wrist, and its side. DROID's names end in the lens, not a side."""
    words = re.findall("[a-z0-9]+", re.sub(r"(image(_\d)?)_left$", r"\1", camera.lower()))
    on_wrist = any(word in _WRIST_WORDS or word.startswith(("wrist", "hand")) for word in words)
    return on_wrist, next((word for word in words if word in ("left", "right")), None)


def _are_opposite(first: str, second: str) -> bool:
    return {_mount(first)[1], _mount(second)[1]} == {"left", "right"}


class OpenpiReader:
    """Turns an openpi client's observation into a query for one policy."""

    def __init__(self, spec: PolicySpec, rename_map: Mapping[str, str], task: str | None) -> None:
        """Take a `rename_map` from the client's keys to the policy's, and a `task` for a missing prompt."""
        self._spec = spec
        self._task = task
        if task is not None:
            require_task(task, spec)
        self._renames = {_bare(source): _bare(target) for source, target in spec.renames.items()}
        require_rename_map(rename_map)
        known = [*spec.cameras, _STATE, _PROMPT]
        self._given = {_bare(source): _bare(target) for source, target in rename_map.items()}
        for source, target in self._given.items():
            self._given[source] = target if target in known else self._renames.get(target, target)
            if self._given[source] not in known:
                raise InputError(describe_unknown("target in the rename map", target, known))

    def read(self, message: Fields) -> tuple[tuple[Observation, str], dict[str, str]]:
        """Return the query, and the client's name for each camera that was matched by where it is mounted."""
        parts = self._renamed(message)
        offered = [name for name, part in parts.items() if isinstance(part, np.ndarray) and part.ndim == 3]
        cameras = match_cameras(self._spec.cameras, offered)
        if missing := [name for name in self._spec.cameras if name not in cameras]:
            raise InputError(
                f"The observation has no image for the camera {', '.join(missing)}. The policy needs "
                f"{list(self._spec.cameras)}, and its images are {offered}. "
                "To match names, start the server with --rename-map."
            )
        frame = as_frame({name: parts[own] for name, own in cameras.items()}, self._state(parts))
        frame |= find_environment(parts)
        return (frame, self._prompt(parts)), {name: own for name, own in cameras.items() if name != own}

    def _renamed(self, message: Fields) -> Fields:
        parts: Fields = {}
        for key, value in _flattened(message).items():
            if (name := _bare(key)) in parts and name in (*self._spec.cameras, _STATE):
                raise InputError(f"The observation has {name!r} twice, the second time as {key!r}.")
            parts[name] = value
        moved = {target: parts.pop(source) for source, target in self._given.items() if source in parts}
        parts |= moved
        own = {new: parts[old] for old, new in self._renames.items() if old in parts and new not in parts}
        return {name: part for name, part in parts.items() if self._renames.get(name) not in own} | own

    def _state(self, parts: Fields) -> np.ndarray:
        names = [_STATE] if _STATE in parts else [name for name in _DROID_STATE if name in parts]
        if not names and self._spec.state_size:
            raise InputError(
                f"The observation has no state. Its keys are {list(parts)}, and one must be 'state', "
                "'observation/state', 'observation.state' or DROID's 'observation/joint_position'."
            )
        try:
            return np.concatenate([[], *(np.ravel(np.asarray(parts[name], np.float64)) for name in names)])
        except (TypeError, ValueError) as error:
            raise InputError(f"The state must be numbers: {error}") from None

    def _prompt(self, parts: Fields) -> str:
        prompt = parts.get(_PROMPT, self._task)
        if prompt is None and self._spec.reads_task:
            raise InputError("The observation has no 'prompt'. Send one, or start the server with --task.")
        require_task(prompt := "" if prompt is None else prompt, self._spec)
        return str(prompt)


def _flattened(message: Fields, prefix: str = "") -> Fields:
    flat: Fields = {}
    for key, value in message.items():
        flat |= _flattened(value, f"{prefix}{key}/") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _bare(key: str) -> str:
    name = _PREFIXES.sub("", key, count=1)
    return _SYNONYMS.get(name, name)

"""Flags that several commands share."""

import math
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlachunk.errors import InputError, require_choice
from vlachunk.sim import DEFAULT_POLICY, DEFAULT_SCENE, LEROBOT_SCENES
from vlachunk.sim.scenes import find_scene

if TYPE_CHECKING:
    from vlachunk.evaluation.suite import Suite
    from vlachunk.policies.loading import OpenedPolicy
    from vlachunk.sim.env import Scene
    from vlachunk.training.dataset import DatasetSource

DEFAULT_TEXT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SCENE_HELP = "a gymnasium id, module:id or metaworld/TASK"
SOURCE_HELP = "a bundled name, a folder or a Hub id"
FOLDER_HELP = f"the policy: {SOURCE_HELP} (default: {DEFAULT_POLICY})"
HELP = {  # by a setting's name
    "policy": f"the policy: ws://HOST:PORT, {SOURCE_HELP} (default: {DEFAULT_POLICY})",
    "decoding": "how to decode: exact (default), plain, relaxed (lossy) or draft (lossy)",
    "replan_ticks": "ticks between two requests (default: 4, or n_action_steps for ACT and Diffusion)",
    "tolerance": "for relaxed decoding, a number of bins (default: 6) or of audit thresholds (default: 1)",
    "refresh": "drafted chunks between two audits; with 0, every chunk is audited first (default: 4)",
    "flow_steps": "the number of Euler steps of a flow policy, in place of its own (lossy)",
    "blend_ticks": "for ACT and Diffusion, the number of ticks over which a new chunk fades in (lossy)",
    "depth": "drafted tokens in a round, or Diffusion's steps in a pass: a number, or dynamic (default)",
    "dtype": "float32, float64, bfloat16 or int8 (lossy); by default, at least as precise as LeRobot",
    "device": "cpu, cuda, cuda:N or mps (default: the best that is available)",
    "trust_remote_code": "allow the checkpoint's own Python code to run",
    "env": f"the scene: {SCENE_HELP} (default: {DEFAULT_SCENE})",
    "task": "the instruction (default: the one that the environment gives)",
    "rename_map": "a map from the robot's or the scene's names to the policy's names",
    "seed": "the seed of the first episode (default: 0)",
    "recipe": "the recipe: a YAML file or a bundled name (default: conveyor)",
    "steps": "the number of optimiser steps in each stage (default: from the recipe)",
}
MODEL_FLAGS = ("device", "dtype", "trust_remote_code")
_DECODING_FLAGS = ("policy", "decoding", "tolerance", "refresh", "flow_steps", "blend_ticks", "depth")
POLICY_FLAGS = (*_DECODING_FLAGS, *MODEL_FLAGS)
SCENE_FLAGS = ("env", "task", "rename_map", "seed")
RECIPE_SCENES_HELP = f"scenes or groups of them, each {SCENE_HELP} (default: from the recipe)"
LEROBOT_SPELLINGS = {
    "policy": ["--policy.path"],
    "device": ["--policy.device"],
    "rename_map": ["--rename_map"],
    "env_options": ["--env_options"],
    "episodes": ["--eval.n_episodes"],
}
_LEROBOT_GROUPS = {
    "policy": ("--policy.NAME=VALUE", "a setting of a LeRobot policy, as in --policy.n_action_steps=10"),
    "env": ("--env.NAME=VALUE", "one of LeRobot's scenes and its settings, as in --env.type=pusht"),
}
_CANDIDATE_SETTINGS = (*POLICY_FLAGS[:-1], "replan_ticks")  # all but --trust-remote-code
STORED_SETTINGS = (*_DECODING_FLAGS, "dtype", "overrides")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def given(kind: type, options: Namespace) -> dict[str, Any]:
    """Return the flags that are named after this dataclass's fields and have a value."""
    values = {field.name: getattr(options, field.name, None) for field in fields(kind)}
    return {name: value for name, value in values.items() if value is not None}


def whole_number(lowest: int, highest: int = 1_000_000) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not lowest <= int(text) <= highest:
            raise ArgumentTypeError(f"needs a whole number from {lowest} to {highest}, not {text!r}")
        return int(text)

    return parse


def user_path(text: str) -> Path:
    """Parse a path and expand its ~, which no shell does in --out=~/run."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for an unknown ~name)


def names(text: str) -> object:
    """Parse JSON or YAML as files are read, with every value as text."""
    from vlachunk.settings import parse_yaml

    try:
        parsed = parse_yaml(text)
    except InputError as error:
        raise ArgumentTypeError(f"needs JSON or YAML, not {text[:200]!r}: {error}") from error
    if parsed is None:
        raise ArgumentTypeError("needs a value")
    return parsed


def values(text: str) -> Any:
    """Parse JSON or YAML, with numbers and booleans converted."""
    from vlachunk.settings import typed

    return typed(names(text))


def _tolerance(text: str) -> int | float:
    """Parse a tolerance. A whole number stays an int, as a count of bins must be."""
    with suppress(ValueError):
        if 0 <= (number := float(text)) < math.inf:
            return int(number) if number.is_integer() else number
    raise ArgumentTypeError(f"needs a number, 0 or more, not {text[:50]!r}")


def _episodes(text: str) -> list[range]:
    """Parse a number, a range with both ends included, or a list as LeRobot takes it."""
    parts = [re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part) for part in re.findall(r"[^][,\s]+", text)]
    chosen = [range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0) for match in parts]
    if not chosen or not all(chosen):
        raise ArgumentTypeError(f"needs numbers such as 3, 0-9 or [1,4], not {text!r}")
    return chosen


_PARSING: dict[str, dict[str, Any]] = {
    "policy": {"default": DEFAULT_POLICY},
    "decoding": {"default": "exact"},
    "tolerance": {"type": _tolerance},
    "refresh": {"type": whole_number(0)},
    "flow_steps": {"type": whole_number(1)},
    "blend_ticks": {"type": whole_number(1)},
    "replan_ticks": {"type": whole_number(1)},
    "depth": {"type": lambda text: int(text) if text.isdecimal() else text, "default": "dynamic"},
    "trust_remote_code": {"action": "store_true"},
    "env": {"default": DEFAULT_SCENE},
    "rename_map": {"type": names, "metavar": "MAP"},
    "seed": {"type": whole_number(0, 2**32), "default": 0},
    "recipe": {"default": "conveyor"},
    "steps": {"type": whole_number(1, 10**9)},
}


def add_flags(parser: ArgumentParser, *settings: str, **meanings: str) -> None:
    """Add a flag for each setting. `meanings` adds flags too, and gives their help."""
    for name in dict.fromkeys([*settings, *meanings]):
        spellings = flag(name), *LEROBOT_SPELLINGS.get(name, ())
        parser.add_argument(*spellings, help=meanings.get(name) or HELP[name], **_PARSING.get(name, {}))
    if "decoding" in settings:
        accept_lerobot_flags(parser, "policy")


def accept_lerobot_flags(parser: ArgumentParser, *groups: str) -> None:
    """Accept any --policy.NAME or --env.NAME, which `take_lerobot_flags` then reads."""
    parser.set_defaults(lerobot_groups=groups)
    for group in groups:
        parser.add_argument_group(*_LEROBOT_GROUPS[group])


def take_lerobot_flags(options: Namespace, unknown: Sequence[str]) -> list[str]:
    """Set `overrides`, `env` and `env_options` from LeRobot's flags. Return the other arguments."""
    found: dict[str, dict[str, object]] = {group: {} for group in getattr(options, "lerobot_groups", ())}
    others = []
    arguments = iter(unknown)
    for argument in arguments:
        match = re.fullmatch(r"--(\w+)\.([\w.]+)(?:=(.*))?", argument, re.DOTALL)
        if not match or match[1] not in found:
            others.append(argument)
            continue
        group, name, text = match.groups()
        if text is None and (text := next(arguments, "--")).startswith("--"):
            raise InputError(f"{argument} needs a value, as in {argument}=VALUE.")
        found[group][name] = _lerobot_value(text)
    if "policy" in found:
        options.overrides = found["policy"] or None
    if "env" in found:
        _choose_lerobot_scene(options, found["env"])
    return others


def _lerobot_value(text: str) -> object:
    """Parse a value as YAML, as LeRobot does. Text that is not YAML stays as it is."""
    with suppress(ArgumentTypeError):
        return values(text)
    return None if text in ("null", "~") else text


def _choose_lerobot_scene(options: Namespace, settings: dict[str, object]) -> None:
    if "type" in settings and options.env:
        raise InputError("Give --env or --env.type, and not both.")
    options.is_lerobot_scene = "type" in settings
    if options.is_lerobot_scene:
        options.env = [f"{LEROBOT_SCENES}{settings.pop('type')}"]
    options.env_options = (getattr(options, "env_options", None) or {}) | settings or None


def read_candidate(text: str, options: Namespace) -> Namespace:
    """Return a copy of the options with another policy, or with settings such as {decoding: relaxed}."""
    chosen = Namespace(**vars(options))
    try:
        settings = values(text) if text.lstrip().startswith("{") else {"policy": text}
        for key, value in settings.items():
            if key.startswith("policy.") and key != "policy.path":
                chosen.overrides = (chosen.overrides or {}) | {key.removeprefix("policy."): value}
                continue
            name = key.removesuffix(".path").replace("-", "_")
            require_choice("setting in --compare", name, _CANDIDATE_SETTINGS)
            setattr(chosen, name, _PARSING.get(name, {}).get("type", str)(str(value)))
    except ArgumentTypeError as error:
        raise InputError(f"--compare {text[:200]!r} {error}") from error
    return chosen


def add_dataset(parser: ArgumentParser, meaning: str, required: bool = False) -> None:
    add = parser.add_argument
    add("--dataset", required=required, help=meaning)
    add("--episodes", nargs="+", type=_episodes, metavar="N", help="the episodes to use, as in 0-9 12")
    add_flags(parser, rename_map="a map from the dataset's columns to LeRobot's keys")


def add_out(parser: ArgumentParser, default: str | None = None) -> None:
    meaning = (
        f"the output folder (default: {default})"
        if default
        else "the output folder, which must be new or empty"
    )
    add = parser.add_argument
    add("--out", type=user_path, default=default, required=not default, metavar="DIR", help=meaning)


def chosen_dataset(options: Namespace) -> "DatasetSource | None":
    if not options.dataset:
        if options.rename_map or options.episodes:
            raise InputError("--rename-map and --episodes describe a dataset, so they need --dataset.")
        return None
    from vlachunk.training.dataset import DatasetSource

    episodes = options.episodes and [span for some in options.episodes for span in some]
    return DatasetSource(options.dataset, options.rename_map or {}, episodes)


def chosen_scene(options: Namespace) -> "Scene":
    scene = find_scene(options.env)
    if len(tasks := scene.tasks()) > 1:
        raise InputError(f"{options.env} is a group, and this takes one scene, such as {tasks[0]}.")
    scene.prepare_process()
    return scene


def scene_suite(options: Namespace, **settings: object) -> "Suite":
    """Return the suite that `SCENE_FLAGS` describe."""
    from vlachunk.evaluation.suite import load_suite

    scene = {"env": options.env, "task": options.task, "rename_map": options.rename_map or {}}
    return load_suite(None, scene | settings)


def prepare_scenes(names: Iterable[str]) -> None:
    for name in names:
        find_scene(name).prepare_process()


def chosen_policy(options: Namespace) -> "OpenedPolicy":
    """Open the policy that `POLICY_FLAGS` describe, without reading its weights."""
    from vlachunk.policies.loading import open_policy
    from vlachunk.policies.options import Options

    policy = open_policy(options.policy, **given(Options, options))
    options.dtype = policy.arguments["dtype"]  # for the settings that a command stores
    return policy

"""Flags that several commands share."""

import math
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlachunk.errors import InputError
from vlachunk.sim.scenes import DEFAULT_POLICY, DEFAULT_SCENE, find_scene

if TYPE_CHECKING:
    from vlachunk.evaluation.suite import Suite
    from vlachunk.policies.loading import OpenedPolicy
    from vlachunk.sim.env import Scene
    from vlachunk.training.dataset import DatasetSource

DEFAULT_TEXT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SCENE_HELP = "a gymnasium id, module:id or metaworld/TASK"
HELP = {  # by a setting's name
    "replan_ticks": "the usual gap between requests (default: 4, or n_action_steps for ACT and Diffusion)",
    "tolerance": "for relaxed decoding (lossy): bins (default: 6), or times a flow policy's threshold (1)",
    "refresh": "for a relaxed flow policy, drafted chunks between audits; 0 audits each first (default: 4)",
    "flow_steps": "a flow policy's Euler steps, in place of its own number (lossy)",
    "depth": "tokens to draft a round: a number, or dynamic (default)",
    "dtype": "float32, float64 or bfloat16 (default: float32; for a flow policy, as fine as its checkpoint)",
    "device": "cpu, cuda, cuda:N or mps (default: the best present)",
    "trust_remote_code": "run the repository's own Python",
}
STORED_SETTINGS = ("policy", "decoding", "tolerance", "refresh", "flow_steps", "depth", "dtype")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def given(kind: type, options: Namespace) -> dict[str, Any]:
    """The flags that are named after this dataclass's fields, and have a value."""
    values = {each.name: getattr(options, each.name, None) for each in fields(kind)}
    return {name: value for name, value in values.items() if value is not None}


def whole_number(least: int, most: int = 1_000_000) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise ArgumentTypeError(f"needs a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return parse


def user_path(text: str) -> Path:
    """No shell expands the ~ in --out=~/run."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for an unknown ~name)


def names(text: str) -> Any:
    """JSON or YAML, read as files are, with every value as text."""
    from vlachunk.settings import parse_yaml

    try:
        parsed = parse_yaml(text)
    except InputError as error:
        raise ArgumentTypeError(f"needs JSON or YAML, unlike {text[:200]!r}: {error}") from error
    if parsed is None:
        raise ArgumentTypeError("needs a value")
    return parsed


def values(text: str) -> Any:
    """The same, where what looks like a number or a truth value is one."""
    from vlachunk.settings import typed

    return typed(names(text))


def add_out(parser: ArgumentParser, default: str | None = None) -> None:
    meaning = f"folder to write to (default: {default})" if default else "new or empty folder to write to"
    parser.add_argument(
        "--out", type=user_path, default=default, required=default is None, metavar="DIR", help=meaning
    )


def add_seed(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--seed", type=whole_number(0, 2**32), default=0, help="the first episode's seed (default: 0)"
    )


def add_recipe(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--recipe", default="conveyor", help="a YAML file or a bundled name (default: conveyor)"
    )


def add_dataset(parser: ArgumentParser, meaning: str, required: bool = False) -> None:
    parser.add_argument("--dataset", required=required, help=meaning)
    add_rename_map(parser.add_argument, "{the dataset's column: LeRobot's key}")
    parser.add_argument(
        "--episodes",
        nargs="+",
        type=_episodes,
        metavar="N",
        help="of the dataset, as in 0-9 12 (default: all)",
    )


def chosen_dataset(options: Namespace) -> "DatasetSource | None":
    if not options.dataset:
        if options.rename_map or options.episodes:
            raise InputError("--rename-map and --episodes describe a dataset, so they need --dataset.")
        return None
    from vlachunk.training.dataset import DatasetSource

    episodes = options.episodes and [each for some in options.episodes for each in some]
    return DatasetSource(options.dataset, options.rename_map or {}, episodes)


def _episodes(text: str) -> list[range]:
    """A number, a range with both ends included, or a list as LeRobot takes it."""
    parts = [re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", each) for each in re.findall(r"[^][,\s]+", text)]
    chosen = [range(int(each[1]), int(each[2] or each[1]) + 1) if each else range(0) for each in parts]
    if not chosen or not all(chosen):
        raise ArgumentTypeError(f"needs numbers such as 3, 0-9 or [1,4], not {text!r}")
    return chosen


def add_steps(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--steps", type=whole_number(1, 10**9), help="of optimisation, in each stage (default: the recipe's)"
    )


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", "--policy.device", help=HELP["device"])


def add_scene(parser: ArgumentParser) -> None:
    parser.add_argument("--env", default=DEFAULT_SCENE, help=f"{SCENE_HELP} (default: {DEFAULT_SCENE})")
    parser.add_argument("--task", help="the instruction (default: the environment's)")
    add_rename_map(parser.add_argument, "{its name: the policy's}")


def add_recipe_scenes(parser: ArgumentParser) -> None:
    parser.add_argument("--env", nargs="+", help=f"{SCENE_HELP}, or a group (default: the recipe's)")


def chosen_scene(options: Namespace) -> "Scene":
    scene = find_scene(options.env)
    if len(tasks := scene.tasks()) > 1:
        raise InputError(f"{options.env} is a group, and this takes one scene, such as {tasks[0]}.")
    scene.prepare_process()
    return scene


def scene_suite(options: Namespace, **settings: object) -> "Suite":
    """From the flags of `add_scene`."""
    from vlachunk.evaluation.suite import load_suite

    scene = {"env": options.env, "task": options.task, "rename_map": options.rename_map or {}}
    return load_suite(None, scene | settings)


def prepare_scenes(names: Iterable[str]) -> None:
    for name in names:
        find_scene(name).prepare_process()


def _tolerance(text: str) -> int | float:
    """A whole number stays one, as bins must be."""
    with suppress(ValueError):
        if 0 <= (number := float(text)) < math.inf:
            return int(number) if number.is_integer() else number
    raise ArgumentTypeError(f"needs a number, 0 or more, unlike {text[:50]!r}")


def add_policy(parser: ArgumentParser, needs_files: bool = False) -> None:
    sources = "a bundled name, folder or Hub id" + ("" if needs_files else ", or ws://HOST:PORT")
    parser.add_argument(
        "--policy",
        "--policy.path",
        default=DEFAULT_POLICY,
        help=f"{sources} (default: {DEFAULT_POLICY})",
    )
    parser.add_argument("--tolerance", type=_tolerance, help=HELP["tolerance"])
    add_precision(parser)
    add_trust(parser)


def add_trust(parser: ArgumentParser) -> None:
    parser.add_argument("--trust-remote-code", action="store_true", help=HELP["trust_remote_code"])


def add_precision(parser: ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--dtype", help=HELP["dtype"])


def add_decoding(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--decoding", default="exact", help="exact (default), plain, relaxed (lossy), draft (lossy)"
    )
    parser.add_argument("--refresh", type=whole_number(0), help=HELP["refresh"])
    parser.add_argument("--flow-steps", type=whole_number(1), help=HELP["flow_steps"])
    add_depth(parser)


def chosen_policy(options: Namespace) -> "OpenedPolicy":
    """From the flags of `add_policy` and `add_decoding`. Its weights are not read yet."""
    from vlachunk.policies.loading import open_policy
    from vlachunk.policies.options import Options

    policy = open_policy(options.policy, **given(Options, options))
    options.dtype = policy.arguments["dtype"]  # for the settings that a command stores
    return policy


def add_rename_map(add: Callable[..., object], meaning: str) -> None:
    add("--rename-map", "--rename_map", type=names, metavar="MAP", help=meaning)


def add_depth(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--depth",
        type=lambda text: int(text) if text.isdecimal() else text,
        default="dynamic",
        help=HELP["depth"],
    )

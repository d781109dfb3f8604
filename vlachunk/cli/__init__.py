"""The `vlachunk` command. Each command imports what it needs only when it runs, to keep --help quick."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from vlachunk.cli.arguments import take_lerobot_flags
from vlachunk.errors import InstallError, VlachunkError

_COMMANDS = (
    *("demo", "rollout", "robot", "ros", "serve", "inspect", "recover", "eval", "generate", "bench"),
    *("collect", "train", "distill", "export", "migrate", "doctor"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    prefix = " ".join(["vlachunk", *arguments[:1]])
    try:
        _run(arguments)
    except (VlachunkError, OSError, ModuleNotFoundError) as error:
        said = error if isinstance(error, VlachunkError | OSError) else InstallError.of(error.name)
        print(f"{prefix}: error: {' '.join(str(said).splitlines())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"{prefix}: interrupted", file=sys.stderr)
        return 130
    return 0


def _run(arguments: Sequence[str]) -> None:
    description = "Run robot policies faster, with the same actions."
    parser = argparse.ArgumentParser(prog="vlachunk", description=description)
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name in _COMMANDS:
        module = import_module(f"{__name__}.{name}")
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=module.run)
        if name in arguments[:1]:  # another's flags may need packages that this one does not
            module.add_arguments(command)
    options, unknown = parser.parse_known_args(arguments)
    options.robot_flags = unknown = take_lerobot_flags(options, unknown)  # LeRobot's to parse
    if unknown and options.command != "robot":
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    sys.path.append(str(Path.cwd()))  # for module:name; last, so that it shadows nothing
    options.run(options)

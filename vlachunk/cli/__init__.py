"""The `vlachunk` command. Each command imports what it needs only when it runs, to keep --help quick."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from vlachunk.errors import VlachunkError

_COMMANDS = "demo rollout robot serve inspect recover eval generate bench collect train distill doctor"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vlachunk", description="Run robot policies faster, with the same actions."
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name in _COMMANDS.split():
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options, unknown = parser.parse_known_args(arguments)
    options.robot_flags = unknown  # LeRobot's to parse
    if unknown and options.command != "robot":
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    sys.path.append(str(Path.cwd()))  # for module:name; last, so that it shadows nothing
    try:
        options.run(options)
    except (VlachunkError, OSError) as error:
        print(f"vlachunk {options.command}: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"vlachunk {options.command}: interrupted", file=sys.stderr)
        return 130
    return 0

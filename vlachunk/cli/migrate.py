"""Make a checkpoint from LeRobot 0.3 or earlier load in today's LeRobot, and here."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vlachunk.cli.arguments import user_path
from vlachunk.progress import stage


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("policy", help="the checkpoint, a folder or a Hub id; it is not changed")
    parser.add_argument("--out", type=user_path, metavar="DIR", help="the copy (default: ./NAME_migrated)")


def run(options: Namespace) -> None:
    from vlachunk.files import require_empty_folder
    from vlachunk.policies.folders import find_policy

    folder = find_policy(options.policy)
    out = options.out or Path(f"{Path(options.policy).resolve().name}_migrated")
    require_empty_folder(out)
    with stage("Migrating the checkpoint"):
        from vlachunk.policies.lerobot.migration import migrate

        migrate(folder, out)
    print(f"Wrote {out}. Give that as --policy.")

"""Train a VLA on a dataset from `collect`. Repeat the command to resume."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vlachunk.cli.arguments import add_device, add_out, add_recipe


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument(
        "--dataset", type=Path, required=True, metavar="DIR", help="a LeRobotDataset's folder"
    )
    add_device(parser)
    add_out(parser)


def run(options: Namespace) -> None:
    from vlachunk.training.recipe import load_recipe

    recipe = load_recipe(options.recipe)

    from vlachunk.models.devices import resolve_device
    from vlachunk.training.train import train

    train(recipe, options.dataset, options.out, resolve_device(options.device))
    print(f"Wrote the policy to {options.out}. `vlachunk distill` adds a draft.")

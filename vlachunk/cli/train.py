"""Train a VLA on a LeRobotDataset. Repeat the command to resume."""

from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import add_dataset, add_flags, add_out, chosen_dataset
from vlachunk.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add_dataset(parser, "the dataset: a folder or a Hub id", required=True)
    add_flags(parser, "recipe", "steps", "device")
    meaning = "the actions that are velocities or changes, if the dataset does not show it"
    parser.add_argument("--differences", nargs="*", metavar="JOINT", help=meaning)
    add_out(parser)


def run(options: Namespace) -> None:
    from vlachunk.training.recipe import SmolVlaRecipe, TokenRecipe, load_recipe

    recipe = load_recipe(options.recipe).with_steps(options.steps)
    if (source := chosen_dataset(options)) is None:
        raise InputError("--dataset is empty. Give a folder or a Hub id.")

    from vlachunk.models.devices import resolve_device

    if isinstance(recipe, TokenRecipe):
        from vlachunk.training.train import train

        train(recipe, source, options.out, resolve_device(options.device), options.differences)
    elif options.differences is not None:
        raise InputError("A SmolVLA stores no kinds of joints. Give --differences when you run it.")
    elif isinstance(recipe, SmolVlaRecipe):
        from vlachunk.training.smolvla import train_smolvla

        train_smolvla(recipe, source, options.out, resolve_device(options.device))

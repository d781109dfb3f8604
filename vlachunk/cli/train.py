"""Train a VLA on a LeRobotDataset. Repeat the command to resume."""

from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import add_device, add_out, add_recipe, add_steps


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--dataset", required=True, help="its folder or Hub id")
    add_steps(parser)
    add_device(parser)
    add_out(parser)


def run(options: Namespace) -> None:
    from vlachunk.training.recipe import load_recipe

    recipe = load_recipe(options.recipe).with_steps(options.steps)

    from vlachunk.models.devices import resolve_device
    from vlachunk.training.train import train

    train(recipe, options.dataset, options.out, resolve_device(options.device))

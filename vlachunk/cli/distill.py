"""Train a draft on a policy's answers, and write the two together. Repeat the command to resume."""

from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import add_device, add_out, add_recipe, add_steps


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--policy", required=True, help="the target: a bundled name, folder or Hub id")
    parser.add_argument(
        "--dataset", help="a folder or Hub id whose frames it answers (default: the target's own rollouts)"
    )
    add_steps(parser)
    add_device(parser)
    add_out(parser)


def run(options: Namespace) -> None:
    from vlachunk.training.recipe import load_recipe

    recipe = load_recipe(options.recipe).with_steps(options.steps)

    from vlachunk.loading import find_policy
    from vlachunk.models.devices import resolve_device
    from vlachunk.policy.checkpoint import load_checkpoint
    from vlachunk.training.distill import distill

    distill(
        load_checkpoint(find_policy(options.policy)),
        recipe,
        options.out,
        resolve_device(options.device),
        options.dataset,
    )

"""Train a draft on a policy's answers, and write the two together. Repeat the command to resume."""

from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import add_device, add_out, add_recipe, add_steps, add_trust
from vlachunk.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--policy", required=True, help="the target: a bundled name, folder or Hub id")
    parser.add_argument(
        "--dataset", help="a folder or Hub id whose frames it answers (default: the target's own rollouts)"
    )
    add_steps(parser)
    add_device(parser)
    add_trust(parser)
    add_out(parser)


def run(options: Namespace) -> None:
    from vlachunk.training.recipe import load_recipe

    recipe = load_recipe(options.recipe).with_steps(options.steps)

    from vlachunk.loading import find_policy, is_token_policy
    from vlachunk.models.devices import resolve_device

    folder = find_policy(options.policy, None, options.trust_remote_code)
    device = resolve_device(options.device)
    if not is_token_policy(folder):
        from vlachunk.policy.checkpoint import load_checkpoint
        from vlachunk.training.distill import distill

        distill(load_checkpoint(folder), recipe, options.out, device, options.dataset)
    elif options.dataset:
        from vlachunk.training.token_distill import distill_tokens

        distill_tokens(
            folder, recipe.distill, options.out, device, options.dataset, options.trust_remote_code
        )
    else:
        raise InputError(
            "A draft for one of LeRobot's policies learns on a dataset's frames. Give --dataset."
        )

"""Train a draft on a policy's answers, and write the two together. Repeat the command to resume."""

from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import (
    add_dataset,
    add_device,
    add_out,
    add_recipe,
    add_recipe_scenes,
    add_steps,
    add_trust,
    chosen_dataset,
    prepare_scenes,
    whole_number,
)


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--policy", required=True, help="the target: a bundled name, folder or Hub id")
    add_dataset(parser, "a folder or Hub id whose frames it answers (default: the target's own rollouts)")
    add_recipe_scenes(parser)
    add_steps(parser)
    parser.add_argument(
        "--frames",
        type=whole_number(8, 10**7),
        help="the most that one of LeRobot's policies answers (default: 20000)",
    )
    add_device(parser)
    add_trust(parser)
    add_out(parser)


def run(options: Namespace) -> None:
    from vlachunk.training.recipe import load_recipe

    recipe = load_recipe(options.recipe).with_steps(options.steps).with_collection(env=options.env)
    prepare_scenes(() if options.dataset and not options.env else recipe.collect.env)

    from vlachunk.models.devices import resolve_device
    from vlachunk.policies.loading import LoadedPolicy
    from vlachunk.policies.options import Options
    from vlachunk.training.distill import DistillJob, distill

    device = resolve_device(options.device)
    target = LoadedPolicy(options.policy, Options(trust_remote_code=options.trust_remote_code))
    distill(
        DistillJob(
            target, recipe, options.out, device, chosen_dataset(options), options.frames, bool(options.env)
        )
    )

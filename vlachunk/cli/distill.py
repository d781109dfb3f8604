"""Train a draft on a policy's answers, and write the two together. Repeat the command to resume."""

from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import (
    RECIPE_SCENES_HELP,
    accept_lerobot_flags,
    add_dataset,
    add_flags,
    add_out,
    chosen_dataset,
    prepare_scenes,
    whole_number,
)
from vlachunk.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--policy", required=True, help="the target: a bundled name, folder or Hub id")
    add_dataset(parser, "a folder or Hub id whose frames it answers (default: the target's own rollouts)")
    add("--env", nargs="+", help=RECIPE_SCENES_HELP)
    add("--frames", type=whole_number(8, 10**7), help="the most for a LeRobot policy (default: 20000)")
    add_flags(parser, "recipe", "steps", "device", "trust_remote_code")
    add_out(parser)
    accept_lerobot_flags(parser, "policy", "env")


def run(options: Namespace) -> None:
    from vlachunk.training.recipe import load_recipe

    recipe = load_recipe(options.recipe).with_steps(options.steps).with_collection(env=options.env)
    prepare_scenes(() if options.dataset and not options.env else recipe.collect.env)

    from vlachunk.models.devices import resolve_device
    from vlachunk.policies.loading import LoadedPolicy
    from vlachunk.policies.options import Options
    from vlachunk.training.distill import DistillJob, distill

    device = resolve_device(options.device)
    target = LoadedPolicy(
        options.policy, Options(trust_remote_code=options.trust_remote_code, overrides=options.overrides)
    )
    if options.env_options and not target.family.audits:
        raise InputError(
            "Only an audited draft, as for a flow policy, Diffusion or ACT, takes --env.* flags."
        )
    source = chosen_dataset(options)
    distill(
        DistillJob(
            target,
            recipe,
            options.out,
            device,
            source,
            options.frames,
            bool(options.env),
            options.env_options,
        )
    )

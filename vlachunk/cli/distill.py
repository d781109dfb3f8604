"""Train a draft on a policy's answers, and write the two together. Repeat the command to resume."""

from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import (
    RECIPE_SCENES_HELP,
    SOURCE_HELP,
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
    add("--policy", required=True, help=f"the policy to train a draft for: {SOURCE_HELP}")
    add_dataset(parser, "train on this dataset, a folder or a Hub id (default: on the policy's own rollouts)")
    add("--env", nargs="+", help=RECIPE_SCENES_HELP)
    add("--frames", type=whole_number(8, 10**7), help="the most frames to use (default: 20000)")
    add_flags(parser, "recipe", "steps", "device", "trust_remote_code")
    add_out(parser)
    accept_lerobot_flags(parser, "policy", "env")


def run(options: Namespace) -> None:
    from vlachunk.training.recipe import load_recipe

    recipe = load_recipe(options.recipe).with_steps(options.steps).with_collection(env=options.env)
    prepare_scenes(() if options.dataset and not options.env else recipe.collect.env)

    from vlachunk.models.devices import resolve_device
    from vlachunk.policies.loading import FAMILIES, LoadedPolicy
    from vlachunk.policies.options import Options
    from vlachunk.training.distill_flow import distill_flow
    from vlachunk.training.distill_job import DistillJob
    from vlachunk.training.distill_tokens import distill_lerobot_tokens, distill_native

    device = resolve_device(options.device)
    loading = Options(trust_remote_code=options.trust_remote_code, overrides=options.overrides)
    target = LoadedPolicy(options.policy, loading)
    if options.env_options and not target.family.audits:
        raise InputError("Only a flow policy, Diffusion or ACT takes --env.* flags, for its audited draft.")
    methods = {"native": distill_native, "tokens": distill_lerobot_tokens, "audited": distill_flow}
    if target.family.name not in methods:
        drafted = ", ".join(kind for kind, family in FAMILIES.items() if family.name in methods)
        raise InputError(f"A LeRobot {target.kind} policy cannot verify a draft. These can: {drafted}.")
    source = chosen_dataset(options)
    scenes = bool(options.env), options.env_options
    methods[target.family.name](
        DistillJob(target, recipe, options.out, device, source, options.frames, *scenes)
    )

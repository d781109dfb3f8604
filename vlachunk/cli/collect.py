"""Record a scene's expert as a LeRobotDataset. Repeat the command to resume."""

import os
from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import RECIPE_SCENES_HELP, add_flags, add_out, prepare_scenes, whole_number
from vlachunk.hub import hide_dataset_bars


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, "recipe")
    add = parser.add_argument
    add("--episodes", type=whole_number(1), help="the number of episodes (default: from the recipe)")
    add("--seed", type=whole_number(0, 2**31 - 1), help="the random seed (default: from the recipe)")
    add("--env", nargs="+", help=RECIPE_SCENES_HELP)
    workers = min(os.cpu_count() or 1, 8)
    add("--workers", type=whole_number(1, 256), default=workers, help="the number of processes")
    add_out(parser)


def run(options: Namespace) -> None:
    from vlachunk.training.recipe import load_recipe

    recipe = load_recipe(options.recipe)
    recipe = recipe.with_collection(episodes=options.episodes, env=options.env, seed=options.seed)
    prepare_scenes(recipe.collect.env)

    hide_dataset_bars()
    from vlachunk.training.collect import collect

    collect(recipe, options.out, options.workers)
    print(f"Wrote {recipe.collect.episodes} episodes to {options.out}")

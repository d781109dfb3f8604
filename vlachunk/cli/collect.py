"""Record a scene's expert as a LeRobotDataset. Repeat the command to resume."""

import os
from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import add_out, add_recipe, add_recipe_scenes, prepare_scenes, whole_number
from vlachunk.hub import hide_dataset_bars


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--episodes", type=whole_number(1), help="(default: the recipe's)")
    parser.add_argument("--seed", type=whole_number(0, 2**31 - 1), help="(default: the recipe's)")
    add_recipe_scenes(parser)
    workers = min(os.cpu_count() or 1, 8)
    parser.add_argument(
        "--workers", type=whole_number(1, 256), default=workers, help=f"processes (default: {workers})"
    )
    add_out(parser)


def run(options: Namespace) -> None:
    from vlachunk.training.recipe import load_recipe

    recipe = load_recipe(options.recipe).with_collection(
        episodes=options.episodes, env=options.env, seed=options.seed
    )
    prepare_scenes(recipe.collect.env)

    hide_dataset_bars()
    from vlachunk.training.collect import collect

    collect(recipe, options.out, options.workers)
    print(f"Wrote {recipe.collect.episodes} episodes to {options.out}")

"""Record a scene's expert as a LeRobotDataset. Repeat the command to resume."""

import os
import warnings
from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import add_out, add_recipe, add_recipe_scenes, prepare_scenes, whole_number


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

    # `datasets` draws a bar for every file, and LeRobot switches them back on unless they are off this way.
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    warnings.filterwarnings("ignore", "Cannot enable progress bars")
    from vlachunk.training.collect import collect

    collect(recipe, options.out, options.workers)
    print(f"Wrote {recipe.collect.episodes} episodes to {options.out}")

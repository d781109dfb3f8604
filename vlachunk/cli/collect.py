"""Record the scripted expert as a LeRobotDataset. Repeat the command to resume."""

import os
import warnings
from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import add_out, add_recipe, whole_number


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--episodes", type=whole_number(1), help="(default: the recipe's)")
    parser.add_argument("--seed", type=whole_number(0, 2**31 - 1), help="(default: the recipe's)")
    parser.add_argument(
        "--env",
        nargs="+",
        help="scenes, such as metaworld/mt10 or metaworld/reach-v3 (default: the recipe's)",
    )
    workers = min(os.cpu_count() or 1, 8)
    parser.add_argument(
        "--workers", type=whole_number(1, 256), default=workers, help=f"processes (default: {workers})"
    )
    add_out(parser)


def run(options: Namespace) -> None:
    from vlachunk.training.recipe import load_recipe

    recipe = load_recipe(options.recipe)
    flags = {
        name: value for name in ("episodes", "env", "seed") if (value := getattr(options, name)) is not None
    }
    recipe = recipe.model_copy(update={"collect": recipe.collect.model_copy(update=flags)})

    # `datasets` draws a bar for every file, and LeRobot switches them back on unless they are off this way.
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    warnings.filterwarnings("ignore", "Cannot enable progress bars")
    from vlachunk.training.collect import collect

    collect(recipe, options.out, options.workers)
    print(f"Wrote {recipe.collect.episodes} episodes to {options.out}")

"""Finish a recording that a power cut or a kill left unfinished."""

from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import user_path
from vlachunk.progress import stage


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", help="the run's --dataset.root or --dataset.repo_id")
    meaning = "write the episodes to this new folder, and do not add them to the dataset"
    parser.add_argument("--out", type=user_path, metavar="DIR", help=meaning)


def run(options: Namespace) -> None:
    from vlachunk.robots.spool import silence_libraries, work_folder

    silence_libraries()
    with stage("Loading LeRobot"):
        from lerobot.utils.constants import HF_LEROBOT_HOME

        from vlachunk.files import require_empty_folder
        from vlachunk.robots.recording import locked, write_dataset

    name = options.dataset.rstrip("/").removesuffix(".recording")
    places = [user_path(name).resolve(), HF_LEROBOT_HOME / name]
    folder = next((place for place in places if work_folder(place).is_dir()), places[0])
    if options.out:
        require_empty_folder(options.out)
    with locked(work := work_folder(folder), waits=False) as settings, stage("Finishing the dataset"):
        frames = write_dataset(work, options.out or folder, settings, lambda: False)
    print(f"{options.out or folder} now holds {frames} frames.")

"""Names in a LeRobotDataset: LeRobot's own, then the optional labels that `collect` adds."""

from collections.abc import Collection

from vlachunk import types

IMAGE_PREFIX, STATE, ACTION = types.IMAGE_PREFIX, types.STATE, types.ACTION

LABEL_PREFIX = "label."  # then "plan", or one of the scene's own labels
PLAN = "label.plan"  # the expert's whole chunk from this frame, flat and time-major, whatever was executed
PARAPHRASES_FILE = "meta/paraphrases.json"
MOVES_FILE = "meta/moves.json"  # the actions that the scene states to be velocities or changes
PLAN_FILE = "meta/plan.json"  # the plan's rate, which is above the dataset's if frames were skipped


def side_labels(features: Collection[str]) -> list[str]:
    """The scene's labels, in a dataset that `collect` wrote."""
    labels = [name for name in features if name.startswith(LABEL_PREFIX) and name != PLAN]
    return labels if PLAN in features else []

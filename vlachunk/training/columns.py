"""Names in a LeRobotDataset: LeRobot's own, then the optional labels that `collect` adds."""

import numpy as np

from vlachunk import types

IMAGE_PREFIX, STATE, ACTION = types.IMAGE_PREFIX, types.STATE, types.ACTION

PLAN = "label.plan"  # the expert's whole chunk from this frame, flat and time-major, whatever was executed
CUBE_OFFSET = "label.cube_offset"  # metres from the grasp point to the named cube
OFFSETS = "label.offsets"  # metres from Meta-World's hand to its object, then to its goal
SIDE_LABELS = (CUBE_OFFSET, OFFSETS)
PARAPHRASES_FILE = "meta/paraphrases.json"
PLAN_FILE = "meta/plan.json"  # the plan's rate, which is above the dataset's if frames were skipped


def of_observation(observation: types.Observation) -> dict[str, np.ndarray]:
    images = {IMAGE_PREFIX + name: image for name, image in observation["pixels"].items()}
    return images | {STATE: observation["agent_pos"]}

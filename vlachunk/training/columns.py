"""Names in a LeRobotDataset: LeRobot's own, then the optional labels that `collect` adds."""

from vlachunk import types

IMAGE_PREFIX, STATE, ACTION = types.IMAGE_PREFIX, types.STATE, types.ACTION

PLAN = "label.plan"  # the expert's whole chunk from this frame, flat and time-major, whatever was executed
CUBE_OFFSET = "label.cube_offset"  # metres from the grasp point to the named cube
PARAPHRASES_FILE = "meta/paraphrases.json"

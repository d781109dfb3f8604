"""Simulated scenes. `scenes` has the table of them."""

DEFAULT_SCENE = "vlachunk/ConveyorSort-v0"
DEFAULT_POLICY = "conveyor"  # the bundled one that was trained on it
EXAMPLE_SCENES = (DEFAULT_SCENE, "metaworld/mt10", "metaworld/mt50")
SCENE_NAMES = "a gymnasium id, module:id, metaworld/TASK, metaworld/mt10 or lerobot/TYPE"
LEROBOT_SCENES = "lerobot/"
LEROBOT_FIRST_SEED = 1000  # of lerobot-eval's episodes

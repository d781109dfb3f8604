"""Registration with LeRobot. Its commands load this with --discover_packages_path=vlachunk.lerobot_plugin."""

from vlachunk.adapters import conveyor_robot, simulated_so101  # noqa: F401
from vlachunk.lerobot_plugin import configuration_vlachunk, conveyor_env  # noqa: F401

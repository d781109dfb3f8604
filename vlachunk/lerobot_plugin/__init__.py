"""Registration with LeRobot. Its commands load this with --discover_packages_path=vlachunk.lerobot_plugin."""

from vlachunk.lerobot_plugin import configuration_vlachunk  # noqa: F401
from vlachunk.sim.scenes import register_with_lerobot

register_with_lerobot()

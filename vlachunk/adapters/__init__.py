"""The simulator seen as a LeRobot robot."""

"""LeRobot's folders, processors and policies."""

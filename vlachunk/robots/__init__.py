"""LeRobot's robots, environments as robots, the recorder and the status line."""

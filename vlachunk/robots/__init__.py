"""LeRobot's robots, the operator's session, the recorder and the status line."""

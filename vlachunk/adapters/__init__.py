"""LeRobot's policies and robots seen as ours, and the simulator seen as its robot."""

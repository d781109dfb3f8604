"""A policy that `vlachunk export` wrote. It runs on ONNX Runtime, with no torch or LeRobot."""

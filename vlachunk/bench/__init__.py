"""One timer, and a file for each benchmark."""

FULL_SIZE_POLICIES = ("act", "diffusion", "smolvla", "pi05")  # that can be timed with random weights

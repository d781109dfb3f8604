"""The token policy that `vlachunk train` makes, with its draft and its checkpoints."""

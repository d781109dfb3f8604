"""The VLA, its action tokens, its draft policy and their checkpoints."""

"""Collecting demonstrations, training a VLA, and distilling its draft."""

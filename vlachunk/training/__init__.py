"""Collect demonstrations, train a VLA, distil its draft."""

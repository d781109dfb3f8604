"""Simulated scenes, behind the table in `scenes`."""

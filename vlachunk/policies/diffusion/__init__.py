"""Diffusion Policy: its network, and exact speculation over its steps."""

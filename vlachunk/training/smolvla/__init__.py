"""Training a small SmolVLA from random weights."""

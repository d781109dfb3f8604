"""Simulated scenes: the conveyor, Meta-World, their cameras and their scripted experts."""

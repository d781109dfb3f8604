"""Inference in another process: the worker, and the messages to and from it."""

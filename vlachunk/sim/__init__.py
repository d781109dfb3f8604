"""Simulated scenes. `scenes` has the table of them."""

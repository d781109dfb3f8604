"""Decoders that the speculative core drives."""

"""Policies from elsewhere that write their actions as tokens, on the speculative core."""

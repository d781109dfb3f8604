"""The draft-verify loop. It knows tokens, and nothing of robots or text."""

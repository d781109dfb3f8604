"""The text benchmark."""

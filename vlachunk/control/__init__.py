"""The real-time executor and its clocks."""

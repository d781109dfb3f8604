"""`vlachunk eval`: success in which latency counts."""

"""Inference somewhere else: a worker process, or a server that many robots share, and its client."""

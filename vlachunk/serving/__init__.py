"""The server, on which many robots share one policy."""

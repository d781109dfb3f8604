"""`vlachunk bench serve`: how many robots one server carries, and what the wire costs."""

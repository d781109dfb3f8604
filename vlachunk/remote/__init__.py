"""A policy in another process, or on a server. It needs no ML framework."""

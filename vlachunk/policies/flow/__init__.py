"""The engine for flow policies. It needs only torch."""

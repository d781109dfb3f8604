"""`vlachunk inspect`: from a run's trace to its worst jumps, their causes, and a page of plots."""

"""The episode runner, and what `eval` builds on it: suites, workers, results and the report."""

"""Episodes, statistics, videos and benchmarks."""

"""modelyard measured beside its peers, on Linux. Start it with `benchmarks/run`."""

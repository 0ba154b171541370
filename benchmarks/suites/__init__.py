"""A module per suite, each with a list of `ENGINES` and a function `run(bench) -> list[Table]`."""

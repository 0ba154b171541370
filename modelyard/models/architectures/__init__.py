"""A file for each architecture: its settings, and its forward pass on `graphs.Builder`."""

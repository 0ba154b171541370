"""Layers on modelyard's own CPU operators, whose sources are in `modelyard/kernels`."""

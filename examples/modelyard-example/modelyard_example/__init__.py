"""An example plugin for modelyard. Its entry points name the modules that register classes."""

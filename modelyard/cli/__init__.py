"""The `modelyard` command. Each command imports what is slow inside its function, so that the others start fast."""

from modelyard.cli.app import main

__all__ = ["main"]

"""The `modelyard` command. Each command imports what is slow inside its function, so that the others start fast."""

import sys

from modelyard.errors import was_interrupted

__all__ = ["main"]


def main() -> None:
    try:
        from modelyard.cli.app import run_command  # here, since Ctrl-C may come while it is imported

        run_command()
    except BaseException as error:
        if not was_interrupted(error):
            raise
        sys.exit(130)

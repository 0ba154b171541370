import sys

from modelyard.models.backends.ranks.worker import main

main(*map(int, sys.argv[1:]))

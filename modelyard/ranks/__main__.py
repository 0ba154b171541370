import sys

from modelyard.ranks.worker import main

main(*map(int, sys.argv[1:]))

"""The process in which trials run. Its arguments are a GPU's number, a file for the outcomes, and families' names."""

import json
import sys
from pathlib import Path

from modelyard.gpu_check.trials import until_an_error

with Path(sys.argv[2]).open("a", buffering=1) as file:
    for outcome in until_an_error(int(sys.argv[1]), sys.argv[3:]):
        print(json.dumps(outcome), file=file)

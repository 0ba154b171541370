"""The child process: load one engine, then answer and time the calls that arrive on stdin.

Its own start is measured, so it imports next to nothing.
"""

import os
import pickle
import pkgutil
import sys
import time
from pathlib import Path


def peak_megabytes() -> float:
    # Not getrusage: its maximum survives exec, so it would include the parent's.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def main() -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must stay out of the replies

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    adapter, options = pickle.load(requests)
    engine = pkgutil.resolve_name(f"benchmarks.engines.{adapter}")(**options)
    reply(None)
    while requests.peek(1):
        method, arguments = pickle.load(requests)
        start = time.perf_counter()
        value = getattr(engine, method)(*arguments)
        reply((value, time.perf_counter() - start, peak_megabytes()))


if __name__ == "__main__":
    main()

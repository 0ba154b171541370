"""The processor, and the rate at which it can read memory."""

import ctypes
import os
import platform
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.harness import Reply

PROBED_BYTES = 2**30  # far beyond any cache
_STREAMS, _PREFETCH_BYTES = (1, 3, 8, 16), (256, 1024, 4096)


def processor() -> str:
    name, family, model = (_field(key) for key in ("model name", "cpu family", "model"))
    return f"{name} (family {family}, model {model})" if name else platform.machine()


def has_avx2() -> bool:
    return "avx2" in _field("flags").split()


def has_avx512_vnni() -> bool:
    return "avx512_vnni" in _field("flags").split()


def _field(key: str) -> str:
    match = re.search(rf"^{key}\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else ""


class MemoryProbe:
    """Reads a buffer with every thread, in a loop of C that does nothing else."""

    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_name("read_memory.c"), Path(folder, "read_memory.so")
            flags = ["-O3", "-march=native", "-shared", "-fPIC"]
            subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
            self._read = ctypes.CDLL(str(library)).read_memory
        self._read.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 3]
        self._parts = np.array_split(np.ones(PROBED_BYTES, np.uint8), threads)

    def turn(self, *_work: object) -> Reply:
        """The time of the quickest way to read it all, since processors differ in what their prefetchers like."""
        with ThreadPoolExecutor(len(self._parts)) as pool:
            return Reply(None, min(self._seconds(pool, *way) for way in product(_STREAMS, _PREFETCH_BYTES)))

    def _seconds(self, pool: ThreadPoolExecutor, streams: int, ahead: int) -> float:
        start = time.perf_counter()
        list(pool.map(lambda part: self._read(part.ctypes.data, part.size, streams, ahead), self._parts))
        return time.perf_counter() - start

"""Compiles the kernels: one library for each instruction set of a platform.

The compiler is the clang inside PyPI's `ziglang`, so a machine needs none of its own, and any machine can build for
any platform. setup.py runs this file before modelyard is installed, so it imports nothing of the package.
"""

import platform
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).with_name("c")
LIBRARIES = Path(__file__).with_name("lib")

CPUS = {
    "avx512": "x86_64_v4+avx512vnni+prfchw-prefer_256_bit",
    "avx2": "x86_64_v3+prfchw",
    "neon": "generic+dotprod",
}
_FLAGS = ("-std=gnu23", "-O3", "-g0", "-fno-math-errno", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wno-psabi")


class Platform(NamedTuple):
    triple: str
    wheel_tag: str
    suffix: str
    instruction_sets: tuple[str, ...]


# By the system's name and the machine's, as Python gives them.
PLATFORMS = {
    "linux-x86_64": Platform("x86_64-linux-gnu.2.28", "manylinux_2_28_x86_64", ".so", ("avx512", "avx2")),
    "linux-aarch64": Platform("aarch64-linux-gnu.2.28", "manylinux_2_28_aarch64", ".so", ("neon",)),
    "darwin-arm64": Platform("aarch64-macos.14.0", "macosx_14_0_arm64", ".dylib", ("neon",)),
    "win32-AMD64": Platform("x86_64-windows-gnu", "win_amd64", ".dll", ("avx512", "avx2")),
}
HERE = f"{sys.platform}-{platform.machine()}"


def compile_kernels(triple: str, instruction_set: str, output: Path, arguments: Sequence[str | Path]) -> None:
    """`arguments` come last, so they can add sources and overrule flags."""
    target = ["-target", triple, f"-mcpu={CPUS[instruction_set]}", f'-DPROCESSOR_HEADER="{instruction_set}.h"']
    sources = sorted(SOURCES.glob("*.c"))
    subprocess.run(
        [sys.executable, "-m", "ziglang", "cc", *target, *_FLAGS, *sources, "-o", output, *arguments], check=True
    )


def build_libraries(target: Platform, folder: Path, arguments: Sequence[str] = ()) -> None:
    def build(name: str) -> None:
        staged = folder / f"new-{name}{target.suffix}"  # a running process may have the old one mapped
        compile_kernels(target.triple, name, staged, ["-shared", "-fPIC", "-s", *arguments])
        staged.replace(folder / f"{name}{target.suffix}")

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(build, target.instruction_sets))
    for leftover in folder.glob("*.lib"):  # Windows' import libraries
        leftover.unlink()


if __name__ == "__main__" and HERE in PLATFORMS:
    build_libraries(PLATFORMS[HERE], LIBRARIES, sys.argv[1:])

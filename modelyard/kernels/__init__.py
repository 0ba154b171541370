"""modelyard's own CPU operators: the C sources, and which of their libraries this machine can run."""

import ctypes
import functools
import os
from pathlib import Path
from typing import NamedTuple

from modelyard.errors import ConfigError
from modelyard.kernels.build import HERE, LIBRARIES, PLATFORMS

VARIABLE = "MODELYARD_KERNELS"

# What each library needs of the processor, under NumPy's names.
_FEATURES = {
    "avx512": ("AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ", "AVX512VNNI"),
    "avx2": ("AVX2", "FMA3", "F16C"),
    "neon": ("ASIMDDP",),
}


class Support(NamedTuple):
    name: str  # of the instruction set, or "portable"
    library: Path | None
    reason: str


def support() -> Support:
    """The best library that runs here, or the one that MODELYARD_KERNELS names."""
    return _support(os.environ.get(VARIABLE, ""))


@functools.cache
def _support(forced: str) -> Support:
    from numpy._core._multiarray_umath import __cpu_features__ as features

    if HERE not in PLATFORMS:
        return Support("portable", None, f"modelyard has no kernels for {HERE}")
    built = PLATFORMS[HERE].instruction_sets
    missing = {name: [feature for feature in _FEATURES[name] if not features.get(feature)] for name in built}
    usable = [name for name in built if not missing[name]]
    if forced and forced not in usable:
        raise ConfigError(f"{VARIABLE} is {forced!r}, but this processor runs {' or '.join(usable) or 'no kernels'}.")
    if not usable:
        return Support("portable", None, f"this processor lacks {', '.join(missing[built[-1]])}")
    name = forced or usable[0]
    library = LIBRARIES / f"{name}{PLATFORMS[HERE].suffix}"
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        return Support("portable", None, f"the kernels do not load ({error}). Install modelyard again, with pip")
    return Support(name, library, f"{VARIABLE} asks for it" if forced else "the best that this processor has")

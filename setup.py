"""Adds the kernels to the build. setup.cfg has the rest.

MODELYARD_PLATFORM names another of `kernels.build.PLATFORMS` to build a wheel for.
"""

import os
import runpy
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

kernels = runpy.run_path("modelyard/kernels/build.py")
name = os.environ.get("MODELYARD_PLATFORM")
platform = kernels["PLATFORMS"][name] if name else kernels["PLATFORMS"].get(kernels["HERE"])


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        built = Path(self.build_lib, "modelyard", "kernels", "lib")
        shutil.rmtree(built, ignore_errors=True)  # an earlier build may have been for another platform
        if name:
            kernels["build_libraries"](platform, built)
        elif platform:  # in the sources too, since Python run from a clone imports those
            kernels["build_libraries"](platform, kernels["LIBRARIES"])
            shutil.copytree(kernels["LIBRARIES"], built)


class PlatformWheel(bdist_wheel):
    """The libraries do not use Python, so one wheel serves every version of it."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", platform.wheel_tag if platform else "any"


setup(cmdclass={"build_py": BuildWithKernels, "bdist_wheel": PlatformWheel})

"""Checks a GPU before models run on it: tiny graphs with each family of operators must agree with the CPU."""

from modelyard.gpu_check.verdicts import UnfitGpuError, require, run_again, setting

__all__ = ["UnfitGpuError", "require", "run_again", "setting"]

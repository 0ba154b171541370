"""Compares a pipeline's graphs with transformers."""

from modelyard.verification.checks import verify
from modelyard.verification.report import Check, Report, Tolerance, VerificationError

__all__ = ["Check", "Report", "Tolerance", "VerificationError", "verify"]

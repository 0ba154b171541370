"""Compares a pipeline with transformers."""

from modelyard.pipelines.checks import Check, Tolerance
from modelyard.verification.report import Report, VerificationError
from modelyard.verification.verifier import verify

__all__ = ["Check", "Report", "Tolerance", "VerificationError", "verify"]

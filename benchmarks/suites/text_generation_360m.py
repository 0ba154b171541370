"""SmolLM2-360M."""

from benchmarks import generators as g
from benchmarks import smollm
from benchmarks.harness import Bench
from benchmarks.report import Report

ROUNDS = 5
ENGINES = smollm.lineup()


def run(bench: Bench) -> Report:
    return smollm.run(bench, g.MEDIUM, ENGINES)

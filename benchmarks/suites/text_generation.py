"""SmolLM2-135M, also on the portable graphs and, where the processor has better, with AVX2 forced."""

from benchmarks import generators as g
from benchmarks import smollm
from benchmarks.harness import Bench
from benchmarks.report import Report

ROUNDS = 5
ENGINES = smollm.lineup(*g.FORCED_AVX2, *g.PORTABLE)


def run(bench: Bench) -> Report:
    return smollm.run(bench, g.SMALL, ENGINES)

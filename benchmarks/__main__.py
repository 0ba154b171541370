"""The command line: run one suite and print its report."""

import argparse
import importlib
import os
import pkgutil
import tempfile
from pathlib import Path

from benchmarks import chart, data, report, suites
from benchmarks.harness import Bench

SUITES = {
    module.name.replace("_", "-"): importlib.import_module(f"{suites.__name__}.{module.name}")
    for module in pkgutil.iter_modules(suites.__path__)
}
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description="Measure modelyard beside its peers.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds; the median is reported (default: 3)")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: every CPU")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument(
        "--only",
        type=lambda names: tuple(names.split(",")),
        default=(),
        metavar="ENGINE,...",
        help="run only the engines whose names start with one of these",
    )
    scope.add_argument("--write", action="store_true", help="also put the report in docs/benchmarks.md")
    arguments = parser.parse_args()

    if arguments.rounds < 1 or arguments.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    names = sorted({engine.name for engine in SUITES[arguments.suite].ENGINES})
    for prefix in arguments.only:
        if not any(name.startswith(prefix) for name in names):
            parser.error(f"no engine starts with {prefix!r}; this suite has {', '.join(names)}")
    if arguments.write and not (PAGE.exists() and report.block(arguments.suite).search(PAGE.read_text("utf-8"))):
        parser.error(f"{PAGE} needs the lines <!-- {arguments.suite} --> and <!-- /{arguments.suite} -->")
    if not all(path.exists() for path in data.FILES):
        names = ", ".join(str(path.relative_to(data.ROOT)) for path in data.FILES)
        parser.error(f"set MODELYARD_TEST_DATA to a folder with {names}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    bench = Bench(arguments.rounds, arguments.threads, arguments.only)
    with tempfile.TemporaryDirectory() as graphs:
        os.environ["MODELYARD_CACHE"] = graphs  # so that the graphs timed are the ones this checkout builds
        tables = SUITES[arguments.suite].run(bench)

    text = "\n\n".join([*(table.markdown() for table in tables if table.rows), report.conditions(bench)])
    print(text)
    if arguments.write:
        page = report.block(arguments.suite).sub(lambda _: f"{text}\n", PAGE.read_text("utf-8"))
        PAGE.write_text(page, "utf-8")
        PAGE.with_suffix(".svg").write_text(chart.chart(page), "utf-8")


if __name__ == "__main__":
    main()

"""The command line: run one suite and print its report."""

import argparse
import importlib
import os
import pkgutil
import platform
import tempfile

from benchmarks import data, machine, pages, suites
from benchmarks.harness import ENVIRONMENT, Bench

os.environ.update(ENVIRONMENT)  # before a suite imports a library that reads it

SUITES = {
    module.name.replace("_", "-"): importlib.import_module(f"{suites.__name__}.{module.name}")
    for module in pkgutil.iter_modules(suites.__path__)
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description="Measure modelyard beside its peers.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--rounds", type=int, help="timed rounds (default: the suite's own, five or more)")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: every CPU")
    parser.add_argument(
        "--only",
        type=lambda names: tuple(names.split(",")),
        default=(),
        metavar="ENGINE,...",
        help="run only the engines whose names start with one of these",
    )
    parser.add_argument("--speed-only", action="store_true", help="leave out the measures of quality and memory")
    parser.add_argument("--write", action="store_true", help="put the report in docs/benchmarks.md and the README")
    arguments = parser.parse_args()

    suite = SUITES[arguments.suite]
    if arguments.rounds is None:
        arguments.rounds = suite.ROUNDS
    if arguments.rounds < 1 or arguments.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    names = sorted({engine.name for engine in suite.ENGINES})
    for prefix in arguments.only:
        if not any(name.startswith(prefix) for name in names):
            parser.error(f"no engine starts with {prefix!r}; this suite has {', '.join(names)}")
    if arguments.write and (arguments.only or arguments.speed_only):
        parser.error("--write needs a whole run, without --only and --speed-only")
    if arguments.write and not pages.has_block(pages.PAGE, arguments.suite):
        parser.error(f"{pages.PAGE} needs the lines <!-- {arguments.suite} --> and <!-- /{arguments.suite} -->")
    if not all(path.exists() for path in data.FILES):
        names = ", ".join(str(path.relative_to(data.ROOT)) for path in data.FILES)
        parser.error(f"set MODELYARD_TEST_DATA to a folder with {names}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    import onnxruntime

    import modelyard.kernels

    bench = Bench(arguments.rounds, arguments.threads, arguments.only, arguments.speed_only)
    with tempfile.TemporaryDirectory() as graphs:
        os.environ["MODELYARD_CACHE"] = graphs  # so that the graphs timed are the ones this checkout builds
        report = SUITES[arguments.suite].run(bench)

    hardware = f"{machine.processor()}, {bench.threads} threads, {modelyard.kernels.support().name} kernels"
    versions = bench.versions | {"modelyard": modelyard.__version__, "onnxruntime": onnxruntime.__version__}
    libraries = ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))
    conditions = f"{hardware}, {bench.rounds} rounds. Python {platform.python_version()}, {libraries}."
    text = "\n\n".join([*(table.markdown() for table in report.tables if table.rows), conditions])
    print(text)
    if arguments.write:
        pages.write_block(pages.PAGE, arguments.suite, text)
        if report.headlines:
            pages.write_headlines(arguments.suite, hardware, report.headlines)


if __name__ == "__main__":
    main()

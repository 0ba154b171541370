"""Fixtures and helpers for tests that register classes, or that need a process of their own."""

import contextlib
import subprocess
import sys
import textwrap

import pytest

from modelyard.registry import MODELS, PIPELINES, PREPROCESSORS


@pytest.fixture(autouse=True)
def restored_registries():
    """Import it into a test module, and each test there leaves the registries as it found them."""
    tables = [registry.modules for registry in (PIPELINES, MODELS, PREPROCESSORS)]
    copies = [{group: dict(names) for group, names in table.items()} for table in tables]
    yield
    for table, copy in zip(tables, copies, strict=True):
        table.clear()
        table.update(copy)


@contextlib.contextmanager
def started_python(code, *arguments, **keywords):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return out.strip()


def run_python(code, *arguments, **keywords):
    """What the code prints in a new interpreter. It must succeed."""
    with started_python(code, *arguments, **keywords) as process:
        return output_of(process)

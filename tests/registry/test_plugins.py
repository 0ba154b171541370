"""Plugins are found once in a process, so each test installs some and starts a new one."""

import os
import textwrap

import pytest

from tests.isolation import run_python

SHOUT = """
from modelyard import Pipeline
from modelyard.registry import PIPELINES

@PIPELINES.register_module("shout", module_name="shout")
class Shout(Pipeline):
    def forward(self, inputs):
        return inputs.upper()
"""
LOOKS_UP = "from modelyard.registry import MODELS\nassert MODELS.get('llama', 'text-generation')\n"


@pytest.fixture
def run_with(tmp_path):
    def run(code, **modules):
        for name, source in modules.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        info = tmp_path / "acme-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("[modelyard.plugins]\n" + "".join(f"{m} = {m}\n" for m in modules))
        return run_python(code, env={**os.environ, "PYTHONPATH": str(tmp_path)})

    return run


def test_a_plugin_is_imported_at_the_first_lookup(run_with):
    code = """
        import sys
        from modelyard import build_pipeline
        print("shout" in sys.modules, build_pipeline("shout")("hi"))
    """
    assert run_with(code, shout=SHOUT) == "False HI"


def test_broken_plugins_warn_once_and_break_nothing_else(run_with):
    code = """
        import warnings
        from modelyard import build_pipeline
        from modelyard.registry import MODELS
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(build_pipeline("shout")("hi"), MODELS.get("gpt2", "text-generation").__name__)
        print(*(warning.message for warning in caught), sep="\\n")
    """
    broken = {
        "missing": "import not_installed",
        "garbled": "def",
        "quits": "raise SystemExit(3)",
        "usurper": "from modelyard.registry import MODELS\nMODELS.register_module('text-generation', 'gpt2', dict)",
    }
    result, *warnings = run_with(code, **broken, shout=SHOUT).splitlines()
    assert result == "HI GPT2"
    assert [warning.partition(" failed")[0] for warning in warnings] == [f"The plugin {n!r} of acme" for n in broken]
    assert "modelyard.models.architectures.gpt2.GPT2 has it" in warnings[-1]


def test_a_plugin_may_be_imported_before_any_lookup(run_with):
    code = """
        import warnings
        warnings.simplefilter("error")
        import shout, modelyard
        print(type(modelyard.build_pipeline("shout")) is shout.Shout)
    """
    assert run_with(code, shout=LOOKS_UP + SHOUT) == "True"


def test_a_plugin_may_extend_one_that_looks_something_up(run_with):
    code = "from modelyard.registry.plugins import load_plugins; print([p.error for p in load_plugins()])"
    assert run_with(code, shout=LOOKS_UP + SHOUT, yell="from shout import Shout") == "[None, None]"


def test_first_lookups_from_many_threads_all_see_everything(run_with):
    code = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        from modelyard.registry import MODELS, PIPELINES, PREPROCESSORS
        sys.setswitchinterval(1e-5)
        wanted = 3 * [
            (PIPELINES, "shout", "shout"),
            (MODELS, "qwen3", "text-generation"),
            (PREPROCESSORS, "text-generation", "nlp"),
        ]
        together = threading.Barrier(len(wanted))
        def look(registry, name, group):
            together.wait()
            return registry.get(name, group)
        with ThreadPoolExecutor(len(wanted)) as pool:
            print(all(pool.map(look, *zip(*wanted))))
    """
    assert run_with(code, shout=LOOKS_UP + SHOUT) == "True"


def test_a_lookup_waits_for_a_plugin_that_another_thread_is_importing(run_with):
    code = """
        import builtins, threading
        from modelyard.registry import PIPELINES, plugins
        builtins.importing, builtins.looking = threading.Event(), threading.Event()
        load = plugins._load
        plugins._load = lambda plugin: (looking.set(), load(plugin))[1]
        threading.Thread(target=__import__, args=["shout"]).start()
        importing.wait()
        print(PIPELINES.get("shout", "shout").__name__)
    """
    assert run_with(code, shout="importing.set()\nlooking.wait()\n" + LOOKS_UP + SHOUT) == "Shout"

"""The base install has no torch, and whatever needs an extra says so in one line."""

import configparser
import json
import os
import shutil
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.checkpoints import save_causal
from tests.generation.helpers import edit_json
from tests.isolation import run_python

ROOT = Path(__file__).parents[1]
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")

# Each use, and the extra that it must ask for. `cuda` brings libraries and no module, and is tested with the devices.
USES = {
    "build_pipeline('text-generation', 'opt')": "torch",
    "build_pipeline('feature-extraction', 'opt')": "torch",
    "build_pipeline('text-generation', llama, backend='torch')": "torch",
    "modelyard.verify(build_pipeline('text-generation', llama))": "torch",
    "build_pipeline('text-generation', 'gpt2', world_size=2)": "torch",
    "from modelyard.models import TorchModel": "torch",
    "import modelyard.integrations.transformers as bridge; bridge.register()": "torch",
    "import modelyard.integrations.modelscope as bridge; bridge.register()": "modelscope",
    "import modelyard.server": "server",
    "from modelyard.integrations.ray.cluster import import_ray; import_ray()": "ray",
}
# As sitecustomize, it holds in the ranks' processes too.
HIDE_MODULES = """
import sys

class Absent:
    def find_spec(self, name, path=None, target=None):
        if name in %r:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Absent())
"""
WITHOUT_EXTRAS = """
    import json, pathlib, sys

    llama, uses = sys.argv[1], json.loads(sys.argv[2])
    import modelyard
    from modelyard import build_pipeline
    from modelyard.errors import MissingExtraError

    root = pathlib.Path(modelyard.__file__).parent
    names = [path.relative_to(root.parent).with_suffix("").parts for path in root.rglob("*.py")]
    names = [name for name in names if name[-1] == "__init__" or name[-2] in ("modelyard", "integrations")]
    imports = [f"import {'.'.join(name).removesuffix('.__init__')}" for name in names if name[-1] != "__main__"]
    said = {}
    for code in [*uses, *imports]:
        try:
            exec(code)
        except MissingExtraError as error:
            said[code] = str(error)
    print(json.dumps(said))
"""


def base_install():
    """The names of the distributions that `pip install .` brings."""
    found, waiting = set(), [(line, "") for line in SETUP["options"]["install_requires"].strip().splitlines()]
    while waiting:
        line, extra = waiting.pop()
        needed = Requirement(line)
        if needed.marker is None or needed.marker.evaluate({"extra": extra}):
            for key in {(canonicalize_name(needed.name), each) for each in ("", *needed.extras)} - found:
                found.add(key)
                waiting += [(further, key[1]) for further in metadata.requires(needed.name) or ()]
    return {name for name, _ in found}


def test_the_base_install_has_no_torch():
    assert "numpy" in (base := base_install())
    assert base.isdisjoint({"torch", "transformers", "sentence-transformers", "modelscope", "ray", "fastapi"})


@pytest.mark.parametrize("platform", ["linux-x86_64", "linux-aarch64", "darwin-arm64", "win32-AMD64", "win32-ARM64"])
def test_no_extra_brings_a_second_wheel_of_onnx_runtime(platform):
    where = dict(zip(("sys_platform", "platform_machine"), platform.split("-"), strict=True))
    listed = "\n".join([SETUP["options"]["install_requires"], *SETUP["options.extras_require"].values()])
    needs = [Requirement(line) for line in listed.splitlines() if line]
    names = {need.name for need in needs if need.marker is None or need.marker.evaluate(where)}
    assert len(names & {"onnxruntime", "onnxruntime-gpu"}) == 1


@pytest.fixture(scope="module")
def said(tiny_llama, tmp_path_factory):
    """What each use, and the import of each public module, says in a process that can import only the base install."""
    folder = tmp_path_factory.mktemp("extras")
    edit_json(shutil.copytree(tiny_llama, folder / "opt") / "config.json", model_type="opt")
    save_causal(folder / "gpt2", "gpt2")
    base, owners = {*base_install(), "modelyard"}, metadata.packages_distributions()
    absent = [module for module, names in owners.items() if base.isdisjoint(map(canonicalize_name, names))]
    (folder / "sitecustomize.py").write_text(HIDE_MODULES % absent)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    return json.loads(run_python(WITHOUT_EXTRAS, tiny_llama, json.dumps(list(USES)), cwd=folder, env=environment))


@pytest.mark.parametrize("use", USES)
def test_a_use_names_its_extra(said, use):
    assert f'pip install ".[{USES[use]}]"' in said[use]


def test_every_such_message_is_one_line_with_an_extra_that_exists(said):
    for message in said.values():
        assert "\n" not in message
        assert any(f'".[{extra}]"' in message for extra in SETUP["options.extras_require"])

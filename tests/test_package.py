import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import modelyard
from modelyard.kernels.build import HERE, PLATFORMS
from tests.isolation import run_python

ROOT = Path(__file__).parents[1]
LOADED = "\nimport sys; print(*{name.partition('.')[0] for name in sys.modules})"
GENERATE = "import sys, modelyard; modelyard.build_pipeline(model=sys.argv[1])([{'role': 'user', 'content': 'Hi'}])"


def test_importing_loads_no_heavy_library():
    heavy = {"onnxruntime", "onnx", "av", "huggingface_hub", "modelscope_hub", "numpy", "pydantic", "tokenizers"}
    assert heavy.isdisjoint(run_python("import modelyard" + LOADED).split())


def test_generating_from_a_folder_loads_no_torch_and_no_hub_library(tiny_llama, tmp_path):
    loaded = run_python(GENERATE + LOADED, tiny_llama, env={**os.environ, "MODELYARD_CACHE": str(tmp_path)}).split()
    assert "onnxruntime" in loaded
    assert {"torch", "transformers", "huggingface_hub", "modelscope_hub"}.isdisjoint(loaded)


def test_every_public_name_resolves():
    assert [name for name in modelyard.__all__ if not hasattr(modelyard, name)] == []
    assert not hasattr(modelyard, "absent")


def test_a_wheel_builds_with_no_compiler_and_runs_outside_the_checkout(tiny_llama, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "modelyard", source / "modelyard", ignore=shutil.ignore_patterns("__pycache__", "lib"))
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {path.relative_to(source).as_posix() for path in (source / "modelyard").rglob("*") if path.is_file()}
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"],
        cwd=source,
        check=True,
        env={**os.environ, "PATH": ""},
    )
    platform = PLATFORMS[HERE]
    files |= {f"modelyard/kernels/lib/{name}{platform.suffix}" for name in platform.instruction_sets}

    with zipfile.ZipFile(next(source.glob(f"dist/*-py3-none-{platform.wheel_tag}.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files | {"modelyard/py.typed"}
        wheel.extractall(site)
    code = GENERATE + "; print(modelyard.kernels.support().library)"
    found = run_python(code, tiny_llama, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert Path(found).is_relative_to(site)

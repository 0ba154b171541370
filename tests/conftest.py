import os
from pathlib import Path

import pytest

from tests.checkpoints import save_causal

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_runtest_setup(item):
    from modelyard.runtime.devices import gpu_problem

    if item.get_closest_marker("gpu") and (problem := gpu_problem()):
        pytest.skip(problem)


@pytest.fixture(scope="session", autouse=True)
def _own_graph_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODELYARD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _same_examples_in_any_order():
    """Hypothesis also draws the constants of the modules that are loaded, which depend on the tests that ran before."""
    from hypothesis.internal.conjecture import providers

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(providers, "_get_local_constants", providers.Constants)
        yield


@pytest.fixture(scope="session", params=["native", "portable"])
def kernels(request):
    """Each kind of graph."""
    from modelyard.kernels import support

    if request.param == "native" and not support().library:
        pytest.skip(support().reason)
    return request.param


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder that tests share, and must not change."""
    folder = tmp_path_factory.mktemp("tiny-llama")
    save_causal(folder)
    return folder


@pytest.fixture(scope="session")
def test_data():
    if not (folder := os.environ.get("MODELYARD_TEST_DATA")):
        pytest.skip("MODELYARD_TEST_DATA does not name the folder of public test data")
    return Path(folder)

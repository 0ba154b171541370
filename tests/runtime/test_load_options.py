import pytest

from modelyard import build_pipeline
from modelyard.errors import ConfigError


def test_threads_providers_and_session_options_reach_the_session(tiny_llama):
    pipe = build_pipeline(
        model=tiny_llama,
        threads=3,
        providers=[("CPUExecutionProvider", {})],
        session_options={"graph_optimization_level": "ORT_ENABLE_BASIC", "session.intra_op.allow_spinning": False},
    )
    for made in (pipe, build_pipeline(config=pipe.config)):
        session = made.model.sessions["decoder"]._session
        options = session.get_session_options()
        assert (made.device, session.get_providers()) == ("cpu", ["CPUExecutionProvider"])
        assert (options.intra_op_num_threads, options.graph_optimization_level.name) == (3, "ORT_ENABLE_BASIC")
        assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"threads": 0}, "'threads' is 0"),
        ({"providers": []}, "'providers'"),
        ({"providers": ["cpuexecutionprovider"]}, "Did you mean 'CPUExecutionProvider'"),
        ({"providers": ["CUDAExecutionProvider"], "device": "cpu"}, "CUDAExecutionProvider"),
        ({"session_options": {"enable_profilng": True}}, "Did you mean 'enable_profiling'"),
        ({"session_options": {"execution_mode": "fast"}}, "ORT_SEQUENTIAL"),
        ({"session_options": {"sesion.disable_prepacking": 1}}, "unknown key"),
    ],
)
def test_wrong_ones_are_refused(tiny_llama, keywords, message):
    with pytest.raises(ConfigError, match=message):
        build_pipeline(model=tiny_llama, **keywords)

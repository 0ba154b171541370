from tests.hub.conftest import hub, huggingface, loopback_only, modelscope  # noqa: F401

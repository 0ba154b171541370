"""Pipelines over HTTP, in OpenAI's protocol."""

from modelyard.errors import require

for _module in ("fastapi", "httptools", "prometheus_client", "python_multipart", "uvicorn"):
    require(_module, extra="server", purpose="Serving")

from modelyard.server.app import create_app  # noqa: E402
from modelyard.server.bounds import Limits  # noqa: E402

__all__ = ["Limits", "create_app"]

"""`modelyard serve`."""


def serve() -> None:
    """Serve pipelines over HTTP."""
    raise NotImplementedError

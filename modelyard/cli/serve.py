"""`modelyard serve`."""

import ctypes
import logging
import platform
from contextlib import ExitStack
from typing import Annotated

import typer

from modelyard.cli.arguments import ModelName, Settings, open_pipeline
from modelyard.cli.console import note

_M_ARENA_MAX = -8  # from malloc.h


def serve(
    targets: Annotated[
        list[str], typer.Argument(metavar="TASK_OR_CONFIG...", help="Tasks, config files, or saved models' folders.")
    ],
    model: ModelName = None,
    settings: Settings = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65_535, metavar="N", help="With 0, any free port.")] = 8000,
    allow_no_key: Annotated[
        bool, typer.Option("--allow-no-key", help="Answer other machines though MODELYARD_API_KEY is not set.")
    ] = False,
    limits: Annotated[
        list[str] | None, typer.Option("--limit", metavar="NAME=NUMBER", help="Change a limit, such as queue=32.")
    ] = None,
) -> None:
    """Serve pipelines over HTTP, in OpenAI's protocol."""
    if model is not None and len(targets) > 1:
        raise typer.BadParameter("it names one model. For several, give each a config file.", param_hint="--model")

    from modelyard.config import check
    from modelyard.server import Limits, create_app
    from modelyard.server.listening import Server, listen, url_of

    chosen = check(Limits, dict(limit.partition("=")[::2] for limit in limits or []), origin="--limit")
    _share_heaps()
    with ExitStack() as stack:
        listener = stack.enter_context(listen(host, port, allow_no_key=allow_no_key))  # before the slow part
        pipes = [stack.enter_context(open_pipeline(target, model, settings)) for target in targets]
        app = create_app(pipes, limits=chosen, allow_no_key=allow_no_key)
        server = Server(app)
        server.exit_on_sigterm()
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("uvicorn.access").setLevel(logging.INFO)
        for name, served in app.state.service.served.items():
            note(f"Model {name} ({served.pipe.task}, on {served.pipe.device})")
        note(f"Serving at {url_of(listener)}/v1, with its reference at {url_of(listener)}/docs")
        server.run([listener])


def _share_heaps() -> None:
    """glibc gives each thread a heap of its own, and every request's thread would leave a step's arrays in one."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)

"""`modelyard serve`."""

import gc
import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from typing import Annotated

import typer

from modelyard.cli.arguments import ModelName, Settings, open_pipeline
from modelyard.cli.console import Status
from modelyard.errors import ModelyardError

_log = logging.getLogger("modelyard.server")


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


class LogFormat(StrEnum):
    text = "text"
    json = "json"


def serve(
    targets: Annotated[
        list[str], typer.Argument(metavar="TASK_OR_CONFIG...", help="Tasks, config files, or saved models' folders.")
    ],
    model: ModelName = None,
    settings: Settings = None,
    names: Annotated[
        list[str] | None, typer.Option("--name", metavar="NAME", help="The id to serve it under: one for each target.")
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65_535, metavar="N", help="With 0, any free port.")] = 8000,
    allow_no_key: Annotated[
        bool, typer.Option("--allow-no-key", help="Answer other machines though MODELYARD_API_KEY is not set.")
    ] = False,
    limits: Annotated[
        list[str] | None, typer.Option("--limit", metavar="NAME=NUMBER", help="Change a limit, such as queue=32.")
    ] = None,
    log_level: Annotated[LogLevel, typer.Option(help="The least that is logged.")] = LogLevel.info,
    log_format: Annotated[LogFormat, typer.Option(help="With json, each line is an object.")] = LogFormat.text,
) -> None:
    """Serve pipelines over HTTP, in OpenAI's protocol."""
    if model is not None and len(targets) > 1:
        raise typer.BadParameter("it names one model. For several, give each a config file.", param_hint="--model")
    if names and not (len(names) == len(set(names)) == len(targets) and all(map(str.strip, names))):
        raise typer.BadParameter("give each target a name of its own, in their order.", param_hint="--name")

    from modelyard.config import check
    from modelyard.server import Limits, create_app, logs, process
    from modelyard.server.listening import Server, listen, url_of

    chosen = check(Limits, dict(limit.partition("=")[::2] for limit in limits or []), origin="--limit")
    with listen(host, port, allow_no_key=allow_no_key) as listener, _logging_errors(), ExitStack() as closing:
        url = url_of(listener)
        logs.configure(log_level, as_json=log_format == LogFormat.json)
        process.prepare()
        with Server(listener, chosen) as server:
            _log.info("Loading, with probes at %s/live and /ready", url)
            pipes = [closing.enter_context(open_pipeline(target, model, settings)) for target in targets]
            app = create_app(
                dict(zip(names, pipes, strict=True)) if names else pipes, limits=chosen, allow_no_key=allow_no_key
            )
            signals = process.stop_on_signals(server, chosen.client_seconds)
            gc.freeze()  # or each full collection would walk all that is loaded, while every request waits
            server.open(app)
            for name, served in app.state.service.served.items():
                _log.info("Model %s (%s, on %s)", name, served.pipe.task, served.pipe.device)
            _log.info("Serving at %s/v1, with its reference at %s/docs", url, url)
            server.join()
    if signals != [signal.SIGTERM]:  # Ctrl-C, or else the server's thread has failed and said why
        raise typer.Exit(128 + signals[0] if signals else Status.ERROR)


@contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except ModelyardError as error:
        _log.error("%s", error)
        raise typer.Exit(Status.ERROR) from error

"""`modelyard run`."""

import json
import sys
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from modelyard.cli.arguments import ModelName, Settings, Target, open_pipeline, pipeline_keywords
from modelyard.cli.console import Status
from modelyard.cli.formats import CueSeconds, Format, Lines, LineWidth, cue_limits
from modelyard.cli.sources import Source, find_sources, format_named_by
from modelyard.files import read_settings
from modelyard.registry.tasks import task_named
from modelyard.tasks import OutputKeys

if TYPE_CHECKING:
    from modelyard.pipelines import Pipeline


class RunCommand(TyperCommand):
    """Typer has no option whose value may be left out, so a bare --ray is given one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        pairs = zip_longest(args[:end], args[1:end], fillvalue="-")
        options = ["--ray=local" if word == "--ray" and after.startswith("-") else word for word, after in pairs]
        return super().parse_args(ctx, options + args[end:])


def run(
    target: Target,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="INPUT", help="Texts, or audio or image files and folders. With none, stdin is read."),
    ] = None,
    model: ModelName = None,
    settings: Settings = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each input as a user's message.")] = False,
    system: Annotated[
        str | None, typer.Option("--system", metavar="TEXT", help="A system message. It implies --chat.")
    ] = None,
    schema: Annotated[
        Path | None, typer.Option("--schema", metavar="FILE", help="A JSON Schema that every answer obeys.")
    ] = None,
    form: Annotated[Format | None, typer.Option("--format", "-f", help="How to write each result.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Short for --format json: a line for each result.")] = False,
    live: Annotated[bool, typer.Option("--live", help="Print the text of audio from stdin as it arrives.")] = False,
    max_line_width: LineWidth = None,
    max_lines: Lines = None,
    max_cue_seconds: CueSeconds = None,
    source: Annotated[
        Path | None, typer.Option("--input", "-i", metavar="FILE", help="A text, JSONL, CSV or TSV file of inputs.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="With --input, the JSONL file to write or resume. For audio or images, a folder or one file.",
        ),
    ] = None,
    column: Annotated[
        str | None, typer.Option("--column", metavar="NAME", help="The column or field of --input to use.")
    ] = None,
    header: Annotated[
        int | None, typer.Option("--header", metavar="LINE", min=0, help="The line of a table's header; 0 for none.")
    ] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Run the failed rows of --input again.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace results that exist.")] = False,
    ray: Annotated[
        str | None,
        typer.Option("--ray", metavar="[ADDRESS]", help="Share --input out over a Ray cluster, or over a local Ray."),
    ] = None,
    actors: Annotated[
        int | None, typer.Option("--actors", metavar="N", min=1, help="Ray actors. Unset, as many as fit.")
    ] = None,
    num_cpus: Annotated[int | None, typer.Option("--num-cpus", metavar="N", min=1, help="For each actor.")] = None,
    num_gpus: Annotated[float | None, typer.Option("--num-gpus", metavar="N", min=0, help="For each actor.")] = None,
) -> None:
    """Run a pipeline on arguments, stdin or a whole file."""
    resources = {"actors": actors, "num_cpus": num_cpus, "num_gpus": num_gpus}
    _refuse(as_json and form not in (None, Format.JSON), f"choose --json or --format {form}, not both.")
    _refuse(ray is None and set(resources.values()) != {None}, "--actors, --num-cpus and --num-gpus need --ray.")
    form, chat = Format.JSON if as_json else form, chat or system is not None
    written = form or Format.of_suffix(output)
    limits = cue_limits(written, max_line_width=max_line_width, max_lines=max_lines, max_cue_seconds=max_cue_seconds)
    given = {"system": system, "schema": schema and read_settings(schema)}
    settings = [*(settings or ()), *(f"{key}={json.dumps(value)}" for key, value in given.items() if value is not None)]

    if live:
        _refuse(
            bool(source or output or column or ray or overwrite or chat),
            "--live reads one stream, and writes to stdout.",
        )
        from modelyard.cli.live import run_live

        raise typer.Exit(run_live(lambda: open_pipeline(target, model, settings), inputs or [], form or Format.TEXT))

    if source is None:
        _refuse(column is not None or ray is not None, "--column and --ray need --input FILE.")
        _refuse(header is not None or retry_failed, "--header and --retry-failed need --input FILE.")
        _refuse(overwrite and output is None, "--overwrite needs --output.")
        with open_pipeline(target, model, settings) as pipe:
            if suffixes := task_named(pipe.task).input.suffixes:
                _refuse(chat, f"{pipe.task} reads files, so it takes no --chat.")
                sources = find_sources(inputs or [], suffixes)
                raise typer.Exit(_run_on_files(pipe, sources, form, output, overwrite, limits))
            _refuse(output is not None, f"for {pipe.task}, --output needs --input FILE.")
            _refuse(form is not None and form.is_subtitles, f"{pipe.task} has no timed segments to write as {form}.")
            raise typer.Exit(_run_on_texts(pipe, inputs, chat=chat, as_json=form is Format.JSON))

    if output is None:
        raise typer.BadParameter("--input needs --output FILE.jsonl.")
    _refuse(bool(inputs), "give inputs as arguments or with --input, not both.")
    _refuse(form not in (None, Format.JSON), f"--input writes JSONL, not {form}.")
    _refuse(overwrite, "--input resumes its output, and never replaces it. Delete that file to start again.")
    from modelyard.cli.batch import input_fields, run_file
    from modelyard.cli.columns import Wanted
    from modelyard.cli.runners import in_this_process, on_ray

    keywords = pipeline_keywords(target, model, settings)
    start = in_this_process(keywords) if ray is None else on_ray(keywords, ray, resources)
    wanted = Wanted(column, input_fields(keywords))
    raise typer.Exit(run_file(start, source, output, wanted, header=header, chat=chat, retry_failed=retry_failed))


def _run_on_texts(pipe: "Pipeline", inputs: list[str] | None, *, chat: bool, as_json: bool) -> Status:
    from modelyard.cli.answers import answer_all, converse
    from modelyard.cli.rows import argument_rows, stdin_rows, with_parts

    fields = task_named(pipe.task).fields
    rows = (with_parts(row, fields) for row in (argument_rows(inputs) if inputs else stdin_rows()))
    if not inputs and sys.stdin.isatty():
        converse(pipe, rows, chat=chat, as_json=as_json)
        return Status.OK
    return answer_all(pipe, rows, chat=chat, as_json=as_json)


def _run_on_files(
    pipe: "Pipeline",
    sources: list[Source],
    form: Format | None,
    output: Path | None,
    overwrite: bool,
    limits: dict[str, Any],
) -> Status:
    from modelyard.cli.recordings import print_results, write_results

    keys = task_named(pipe.task).result_keys
    form = form or format_named_by(output) or (Format.TEXT if OutputKeys.TEXT in keys else Format.JSON)
    needed = OutputKeys.SEGMENTS if form.is_subtitles else OutputKeys.TEXT
    _refuse(form is not Format.JSON and needed not in keys, f"{pipe.task} has no {needed} to write as {form}.")
    if output is None:
        return print_results(pipe, sources, form, limits)
    return write_results(pipe, sources, form, limits, output, overwrite=overwrite)


def _refuse(wrong: bool, message: str) -> None:
    if wrong:
        raise typer.BadParameter(message)

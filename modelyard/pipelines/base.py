"""The base of every pipeline."""

import contextlib
import dataclasses
import functools
import itertools
import os
import pkgutil
from collections.abc import AsyncGenerator, Callable, Collection, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from modelyard.config import Options, preprocessor_steps
from modelyard.config.loading import model_name
from modelyard.errors import ConfigError, InputError, PipelineError
from modelyard.hub import LocalFolder, Repository
from modelyard.models import Model
from modelyard.pipelines import batching, calls, collation, saving
from modelyard.pipelines.batching import Job
from modelyard.pipelines.calls import Call, Keywords
from modelyard.pipelines.checks import Check
from modelyard.pipelines.items import Failure, Reader, attempt, is_one_input, unwrap
from modelyard.pipelines.reference import Reference
from modelyard.pipelines.waits import Wait, waiting
from modelyard.preprocessors.base import build_preprocessor, steps_of
from modelyard.registry import MODELS, PIPELINES, known_keys
from modelyard.registry.tasks import task_named
from modelyard.runtime.devices import choose_device, parse_device

if TYPE_CHECKING:
    from modelyard.pipelines.crew import Crew


class Origin(NamedTuple):
    """What a pipeline was made from. A constructor's signature is ModelScope's, and has no place for these."""

    task: str | None
    config: dict[str, Any]
    repository: Repository | None
    owns_model: bool
    preprocessor: Any = None
    arguments: Collection[str] = ()  # the keywords that are for its constructor alone
    defaults: dict[str, Any] = {}


class Pipeline:
    """Takes inputs through `preprocess`, `forward` and `postprocess`. Make one with `build_pipeline`.

    A subclass writes the hooks that it needs, for one item. Lists, lazy iterables, batches, streams and the asyncio
    forms then come from this class.
    """

    Options: ClassVar[type] = Options
    """A call's options, as a subclass of `Options` or a dataclass. A hook receives those that it names."""

    batch_size: ClassVar[int | None] = None
    """The default of the option. With None, `forward` sees one item at a time, as `preprocess` returned it."""

    requests_at_once: ClassVar[int | None] = None
    """For a model that batches by itself: the default of `batch_size`, which then counts the requests under way."""

    padding: ClassVar[Mapping[str, Any]] = {}
    """The value to pad each of these keys with. Without it, only items of equal shape share a batch."""

    model_task: ClassVar[str | None] = None
    """The task whose models this pipeline runs, where that is not its own."""

    default_preprocessor: ClassVar[type | None] = None
    """The class that ends this pipeline's preprocessing. It is added after the configured steps if they lack it."""

    model_protocol: ClassVar[type[Model] | None] = None
    """What its model must be, such as `TextEncoder`."""

    forced_model_class: ClassVar[type[Model] | None] = None
    """The class that loads its model, where the folder's files do not choose one."""

    checks_lists_first: ClassVar[bool] = False
    """Whether a whole list is preprocessed before any of it runs. That suits inputs that are small and quick."""

    word_times: ClassVar[Mapping[str, Any]] = {}
    """The options that give its segments their `words`. The CLI and the server make subtitles with them."""

    _made_from: Origin
    _closed = False
    _inner: tuple["Pipeline", ...] = ()
    _default_call: Call | None = None

    @known_keys
    def __init__(self, model: Any = None, preprocessor: Any = None, device: str | None = None, **options: Any) -> None:
        steps, origin = preprocessor_steps(preprocessor), vars(self).get("_made_from")
        task, kind = (origin.task, None) if origin else _registered_as(type(self))
        if loads := isinstance(model, str | os.PathLike) and self.runs_registered_models(task):
            model = (self.forced_model_class or Model).from_pretrained(
                model, task=self.model_task or task, device=device
            )
        if origin is None:
            config = saving.describe(
                task, kind, model.config if isinstance(model, Model) else model, steps, device, options
            )
            origin = Origin(task, config, _repository_of(model), owns_model=loads)
        self._take_parts(origin, model, device, options)
        registered = type(model) in MODELS.modules.get(task or "", {}).values()  # whoever did that vouches for it
        if (protocol := self.model_protocol) and not (isinstance(model, protocol) or registered):
            found = "" if model is None else f", not {type(model).__name__}"
            raise ConfigError(f"{self.task} needs {protocol.described_as}{found}.")
        self.preprocessor = self._completed(steps)
        self.take_model()

    @functools.cached_property
    def preprocessor(self) -> Any:
        return self._completed(
            steps_of(self._made_from.preprocessor)
        )  # for a constructor that does not call this class's

    # Hooks

    def take_model(self) -> None:
        """Finish the constructor's work, now that `model` and `preprocessor` are there."""

    def preprocess(self, inputs: Any, *args: Any, **options: Any) -> Any:
        """One input, to what `forward` takes. Arrays carry a leading axis of 1."""
        return inputs if self.preprocessor is None else self.preprocessor(inputs, **options)

    def forward(self, inputs: Any, *args: Any, **options: Any) -> Any:
        """Run the model on one preprocessed item, or on a collated batch."""
        return self.model(inputs, **options) if callable(self.model) else inputs

    def postprocess(self, outputs: Any, *args: Any, **options: Any) -> Any:
        """One item's outputs, to its result."""
        return outputs

    def stream(self, inputs: Any, *args: Any, **options: Any) -> Iterable[Any]:
        """Yield outputs for one preprocessed item as they come. Each is postprocessed."""
        yield self._run_one(inputs, options)

    def collate(self, items: Sequence[Any]) -> Any:
        """Join preprocessed items into a batch. If you override it, items of any shape may share one."""
        return collation.collate(items, self.padding)

    def reference_checks(self, reference: Reference) -> Iterable[Check]:
        """For `verify`: call this pipeline as a user would, and compare its results with another library's."""
        return ()

    def _sanitize_parameters(self, **options: Any) -> tuple[Keywords, Keywords, Keywords]:
        """ModelScope's alternative to `Options`: return the keywords of preprocess, forward and postprocess."""
        raise NotImplementedError

    def inner_pipeline(self, task: str, **options: Any) -> "Pipeline":
        """Another task's pipeline on this one's model, for the hooks to call. It is saved and exported with this one.

        Set `model_task` to that task, and call this in the constructor. `options` become the defaults of its calls.
        """
        if not isinstance(self.model, Model):
            raise ConfigError(f"{self.task} needs a model: name one that serves {task}.")
        self._inner += (_from_builder("build_pipeline")(task, self.model, **options),)
        return self._inner[-1]

    # Calls

    def __call__(self, inputs: Any, **options: Any) -> Any:
        """One input gives its result, a list gives a list in order, and any other iterable gives a lazy iterator.

        `batch_size` is how many items run at once. `on_error="return"` puts an item's error in its place and goes on.
        """
        call = self._plan(options)
        if not is_one_input(inputs):
            results = waiting(self._results(inputs, call))
            return list(results) if isinstance(inputs, list) else results
        result = attempt(self._result, attempt(self._output, inputs, call=call), call=call)
        return _handled(result, None, call)

    def stream_generate(self, inputs: Any, **options: Any) -> Generator[Any]:
        """Yield one input's result as it grows. The last chunk has every key of the plain result."""
        return waiting(self._start_stream(inputs, options))

    async def acall(self, inputs: Any, **options: Any) -> Any:
        """A call that leaves the event loop free, and stops when cancelled. Any iterable gives a list."""
        [result] = [each async for each in self._crew.run(self._call_moves(inputs, options))]
        return result

    def astream_generate(self, inputs: Any, **options: Any) -> AsyncGenerator[Any]:
        """`stream_generate`, for `async for`."""
        return self._crew.run(self._stream_moves(inputs, options))

    # Keeping and closing

    @property
    def config(self) -> dict[str, Any]:
        """What `build_pipeline(config=...)` rebuilds this pipeline from, with the hub's commit pinned."""
        return dict(saving.plain(self._made_from.config))

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the source weights, the tokenizer and `configuration.json`: a folder that opens on any device."""
        self._check_open()
        saving.save(folder, self._made_from.config, self.model, self._made_from.repository, self._all_steps())

    def export(self, folder: str | os.PathLike[str], **options: Any) -> None:
        """Write ONNX graphs for this device and precision, in a folder that opens without building anything."""
        self._check_open()
        saving.export(folder, self._made_from.config, self.model, self._all_steps(), options)

    def close(self) -> None:
        """Free the model, unless it was handed in as an object and so may be shared."""
        self._closed = True
        if self._made_from.owns_model and isinstance(self.model, Model):
            self.model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        parts = [self, self.model, *steps_of(self.preprocessor)]
        return _from_builder("rebuild"), (self.config, sorted({type(part).__module__ for part in parts}))

    def __repr__(self) -> str:
        source = model_name(self._made_from.config.get("model", {}))
        return f"{type(self).__name__}(task={self.task!r}, model={source!r}, device={self.device!r})"

    # The machinery

    @classmethod
    def runs_registered_models(cls, task: str | None) -> bool:
        """If not, the pipeline is handed the model's folder and does what it likes with it."""
        return cls.forced_model_class is not None or (cls.model_task or task) in MODELS.modules

    def _take_parts(self, origin: Origin, model: Any, device: str | None, options: Mapping[str, Any]) -> None:
        """`options` are those that a subclass's constructor passed on. The user's hold, even if it dropped them."""
        self._made_from, self.task, self.model, self.device = origin, origin.task, model, _device_of(model, device)
        free_form = self._overrides("_sanitize_parameters")
        self._defaults = {k: v for k, v in options.items() if free_form or k not in origin.arguments} | origin.defaults
        if isinstance(model, Model):
            model.prepare()

    def _completed(self, steps: Sequence[Any]) -> Any:
        repository, default = _repository_of(self.model) or self._made_from.repository, self.default_preprocessor
        built = steps_of(build_preprocessor(steps, self.task, repository))
        lacking = default and not (built and isinstance(built[-1], default))
        return build_preprocessor([*built, {"type": default}] if lacking else built, self.task, repository)

    @classmethod
    def _overrides(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Pipeline, hook)

    def _model_defaults(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Options that the checkpoint sets, below all of the user's."""
        return {}

    def _check_options(self, options: Any) -> None:
        """Refuse what this model cannot do: once for the call, and not for each item."""

    def _subtitle_options(self) -> dict[str, Any]:
        """What the user set when building it holds."""
        return {key: value for key, value in self.word_times.items() if key not in self._defaults}

    def _all_steps(self) -> list[Any]:
        return [*steps_of(self.preprocessor), *(step for inner in self._inner for step in inner._all_steps())]

    def _check_open(self) -> None:
        if self._closed:
            raise PipelineError("This pipeline is closed.")

    def _plan(self, given: Mapping[str, Any]) -> Call:
        self._check_open()
        if not given and self._default_call:
            return self._default_call
        levels = self._model_defaults({**self._defaults, **given}), self._defaults, given
        origin = self.task or type(self).__name__
        handling, options = calls.take_handling(calls.overlay(self.Options, *levels), origin)
        if self._overrides("_sanitize_parameters"):
            before, during, after = self._sanitize_parameters(**options)
            return Call(handling, before, during, after, during)

        record = calls.check_options(self.Options, options, origin=origin)
        self._check_options(record)
        streams = self._overrides("stream")
        before, during, after, streaming = (
            calls.keywords_for(getattr(type(self), hook), record) if self._overrides(hook) else {}
            for hook in ("preprocess", "forward", "postprocess", "stream" if streams else "forward")
        )
        if handling.batch_size and calls.names(type(self).stream, "batch_size"):
            streaming["batch_size"] = handling.batch_size
        call = Call(handling, before, during, after, streaming)
        if not given:
            self._default_call = call
        return call

    @functools.cached_property
    def _crew(self) -> "Crew":
        from modelyard.pipelines.crew import Crew  # it imports asyncio, which is slow

        return Crew()

    def _call_moves(self, inputs: Any, options: Mapping[str, Any]) -> Generator[Any]:
        """A call, as its `Wait`s and then its result. Any iterable gives a list."""
        if not self.requests_at_once or self._overrides("__call__"):
            result = self(inputs, **options)
            yield list(result) if isinstance(result, Generator) else result
            return
        lone, results = is_one_input(inputs), []
        with contextlib.closing(self._results([inputs] if lone else inputs, self._plan(options), lone=lone)) as moves:
            for move in moves:
                if isinstance(move, Wait):
                    yield move
                else:
                    results.append(move)
        yield results[0] if lone else results

    def _stream_moves(self, inputs: Any, options: Mapping[str, Any]) -> Generator[Any]:
        """`stream_generate`, with `Wait`s among its chunks."""
        overridden = self._overrides("stream_generate")
        yield from self.stream_generate(inputs, **options) if overridden else self._start_stream(inputs, options)

    def _start_stream(self, inputs: Any, options: Mapping[str, Any]) -> Generator[Any]:
        call = self._plan(options)
        if not is_one_input(inputs):
            raise InputError("stream_generate takes one input. Call the pipeline itself with many.")
        item = self.preprocess(inputs, **call.preprocess)
        if not self._overrides("stream"):
            return self._chunks((unwrap(output) for output in self._outputs([item], call)), call)
        defer = {"defer": True} if self.requests_at_once and calls.names(type(self).stream, "defer") else {}
        return self._chunks(self._on_device(self.stream, item, call.stream | defer), call)

    def _results(self, inputs: Any, call: Call, *, lone: bool = False) -> Generator[Any]:
        """With `Wait`s among them. With `lone`, the list stands for its one input, whose error has no index."""
        self._check_open()
        raising, reader = call.handling.on_error == "raise", Reader(inputs)
        items: Iterable[Any] = (attempt(self.preprocess, item, **call.preprocess) for item in reader)
        if self.checks_lists_first and raising and isinstance(inputs, list) and not lone:
            items = [unwrap(item, index) for index, item in enumerate(items)]
        places = itertools.repeat(None) if lone else itertools.count()
        with contextlib.closing(self._outputs(items, call)) as outputs:
            for output in outputs:
                if isinstance(output, Wait):
                    yield output
                else:
                    yield _handled(attempt(self._result, output, call=call), next(places), call)
        reader.check()

    def _output(self, inputs: Any, call: Call) -> Any:
        """A lone input needs the loop only if it makes a job. For a small graph, the loop costs more than the run."""
        item = self.preprocess(inputs, **call.preprocess)
        if self.requests_at_once or call.handling.batch_size:
            [output] = waiting(self._outputs([item], call))
            return output
        return self._run_one(item, call.forward)

    def _outputs(self, items: Iterable[Any], call: Call) -> Generator[Any]:
        """Yield what `forward` gives for each item, or its `Failure`, in order. `Wait`s come among them."""
        size, options = call.handling.batch_size or self.batch_size or self.requests_at_once, call.forward
        if self.requests_at_once and calls.names(type(self).forward, "defer"):
            started: Iterable[Any] = (attempt(self.forward, item, **options, defer=True) for item in items)
        elif size and not self.requests_at_once:
            any_shape = self._overrides("collate")
            started = batching.in_batches(
                items,
                size,
                group=lambda item: None if any_shape else collation.layout(item, self.padding),
                run=lambda batch: self._forward_batch(batch, options),
            )
        else:
            started = (attempt(self._run_one, item, options=options) for item in items)
        with contextlib.closing(batching.moves(started, lambda: size or 1)) as moves:
            for output in moves:
                self._check_open()
                if batching.is_done(output):
                    yield attempt(Job.result, output) if isinstance(output, Job) else output

    def _run_one(self, item: Any, options: Keywords) -> Any:
        collates = self.batch_size or self._overrides("collate")
        return self._forward_batch([item], options)[0] if collates else self._on_device(self.forward, item, options)

    def _forward_batch(self, items: list[Any], options: Keywords) -> list[Any]:
        return collation.split(self._on_device(self.forward, self.collate(items), options), len(items))

    def _on_device(self, hook: Callable[..., Any], inputs: Any, options: Keywords) -> Any:
        model = self.model
        return model.run_hook(hook, inputs, **options) if isinstance(model, Model) else hook(inputs, **options)

    def _chunks(self, stream: Iterable[Any], call: Call) -> Generator[Any]:
        chunk, has_hook = None, self._overrides("postprocess")  # which may be slow
        with contextlib.closing(stream) if isinstance(stream, Generator) else contextlib.nullcontext():
            for outputs in stream:
                self._check_open()
                if isinstance(outputs, Wait):
                    yield dataclasses.replace(outputs, brief=False) if has_hook else outputs
                else:
                    yield (chunk := self.postprocess(outputs, **call.postprocess))
        self._check_keys(chunk)

    def _result(self, outputs: Any, call: Call) -> Any:
        result = self.postprocess(outputs, **call.postprocess)
        self._check_keys(result)
        return result

    @functools.cached_property
    def _result_keys(self) -> Sequence[str]:
        return task_named(self.task).result_keys

    def _check_keys(self, result: Any) -> None:
        present = result if isinstance(result, Mapping) else ()
        if missing := [key for key in self._result_keys if key not in present]:
            raise PipelineError(
                f"A {self.task} result must have {', '.join(missing)}; {type(self).__name__}'s has not."
            )


def _handled(result: Any, index: int | None, call: Call) -> Any:
    if isinstance(result, Failure) and call.handling.on_error != "raise":
        return result.at(index)
    return unwrap(result, index)


def _from_builder(name: str) -> Any:
    return pkgutil.resolve_name(f"modelyard.pipelines.builder:{name}")  # that module imports this one


def _registered_as(cls: type) -> tuple[str | None, str | type]:
    """The task of the class or of its nearest registered base, and what a config calls the class."""
    for base in cls.__mro__:
        if entry := PIPELINES.entry_of(base):
            return entry.group, entry.name if base is cls else cls
    return None, cls


def _repository_of(model: Any) -> Repository | None:
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        return LocalFolder(model)
    return getattr(model, "repository", None)


def _device_of(model: Any, asked: str | None) -> str:
    if not isinstance(model, Model):
        return str(choose_device(asked, auto_gpu=False))
    if parse_device(asked) not in (None, parse_device(model.device)):
        raise PipelineError(f"The model is already on {model.device}, so the pipeline cannot be on {asked}.")
    return model.device

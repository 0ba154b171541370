"""The base of every pipeline."""

import contextlib
import os
import pkgutil
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

from modelyard.config import Options, preprocessor_steps
from modelyard.errors import ConfigError, InputError, PipelineError
from modelyard.hub import LocalFolder, Repository
from modelyard.models import Model
from modelyard.pipelines import calls, collation, saving
from modelyard.pipelines.asynchronous import in_thread
from modelyard.pipelines.calls import Call, Keywords
from modelyard.pipelines.items import Failure, Reader, attempt, is_one_input, unwrap
from modelyard.preprocessors.base import build_preprocessor, steps_of
from modelyard.registry import MODELS, PIPELINES
from modelyard.runtime.devices import choose_device, parse_device
from modelyard.tasks import spec_of


class Pipeline:
    """Takes inputs through `preprocess`, `forward` and `postprocess`. Make one with `build_pipeline`.

    A subclass writes the hooks that it needs, for one item. Lists, lazy iterables, batches, streams and the asyncio
    forms then come from this class.
    """

    Options: ClassVar[type] = Options
    """A call's options, as a subclass of `Options` or a dataclass. A hook receives those that it names."""

    batch_size: ClassVar[int | None] = None
    """The default of the option. With None, `forward` sees one item at a time, as `preprocess` returned it."""

    padding: ClassVar[Mapping[str, Any]] = {}
    """The value to pad each of these keys with. Without it, only items of equal shape share a batch."""

    model_task: ClassVar[str | None] = None
    """The task whose models this pipeline runs, where that is not its own."""

    default_preprocessor: ClassVar[type | None] = None
    """The class that ends this pipeline's preprocessing. It is added after the configured steps if they lack it."""

    _checks_lists_first: ClassVar[bool] = False  # for inputs that are small and quick to preprocess

    def __init__(self, model: Any = None, preprocessor: Any = None, device: str | None = None, **options: Any) -> None:
        self.task, kind = _registered_as(type(self))
        self._owns_model = isinstance(model, str | os.PathLike) and self.runs_registered_models(self.task)
        if self._owns_model:
            model = Model.from_pretrained(model, task=self.model_task or self.task, device=device)
        self.model = model
        self.device = _device_of(model, device)
        if isinstance(model, Model):
            model.prepare()
        self._repository: Repository | None = getattr(model, "repository", None)
        if isinstance(model, str | os.PathLike) and os.path.isdir(model):  # noqa: PTH112
            self._repository = LocalFolder(model)

        steps = preprocessor_steps(preprocessor)
        self.preprocessor = build_preprocessor(steps, self.task, self._repository)
        built, default = steps_of(self.preprocessor), self.default_preprocessor
        if default and not (built and isinstance(built[-1], default)):
            self.preprocessor = build_preprocessor([*built, {"type": default}], self.task, self._repository)

        self._closed = False
        self._inner: list[Pipeline] = []
        self._defaults = options
        self._default_call: Call | None = None
        section = model.config if isinstance(model, Model) else model
        self._config = saving.describe(self.task, kind, section, steps, device, options)

    # Hooks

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
        yield self._forward_one(inputs, options)

    def collate(self, items: Sequence[Any]) -> Any:
        """Join preprocessed items into a batch. If you override it, items of any shape may share one."""
        return collation.collate(items, self.padding)

    def _sanitize_parameters(self, **options: Any) -> tuple[Keywords, Keywords, Keywords]:
        """ModelScope's alternative to `Options`: return the keywords of preprocess, forward and postprocess."""
        raise NotImplementedError

    def inner_pipeline(self, task: str, **options: Any) -> "Pipeline":
        """Another task's pipeline on this one's model, for the hooks to call. It is saved and exported with this one.

        Set `model_task` to that task, and call this in the constructor. `options` become the defaults of its calls.
        """
        if not isinstance(self.model, Model):
            raise ConfigError(f"{self.task} needs a model: name one that serves {task}.")
        self._inner.append(_from_builder("build_pipeline")(task, self.model, **options))
        return self._inner[-1]

    # Calls

    def __call__(self, inputs: Any, **options: Any) -> Any:
        """One input gives its result, a list gives a list in order, and any other iterable gives a lazy iterator.

        `batch_size` is how many items run at once. `on_error="return"` puts an item's error in its place and goes on.
        """
        call = self._plan(options)
        if is_one_input(inputs):
            [result] = self._results([inputs], call, numbered=False)
            return result
        results = self._results(inputs, call)
        return list(results) if isinstance(inputs, list) else results

    def stream_generate(self, inputs: Any, **options: Any) -> Generator[Any, None, None]:
        """Yield one input's result as it grows. The last chunk has every key of the plain result."""
        call = self._plan(options)
        if not is_one_input(inputs):
            raise InputError("stream_generate takes one input. Call the pipeline itself with many.")
        item = self.preprocess(inputs, **call.preprocess)
        if self._overrides("stream"):
            return self._chunks(self._on_device(self.stream, item, call.stream), call)
        return self._chunks(map(unwrap, self._forward_all([item], call)), call)

    async def acall(self, inputs: Any, **options: Any) -> Any:
        """A call that leaves the event loop free, and stops when cancelled. Any iterable gives a list."""

        def work() -> Generator[Any, None, None]:
            result = self(inputs, **options)
            yield list(result) if isinstance(result, Generator) else result

        async with contextlib.aclosing(in_thread(work)) as results:
            return await anext(results)

    def astream_generate(self, inputs: Any, **options: Any) -> AsyncGenerator[Any, None]:
        """`stream_generate`, for `async for`."""
        return in_thread(lambda: self.stream_generate(inputs, **options))

    # Keeping and closing

    @property
    def config(self) -> dict[str, Any]:
        """What `build_pipeline(config=...)` rebuilds this pipeline from, with the hub's commit pinned."""
        return dict(saving.plain(self._config))

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the source weights, the tokenizer and `configuration.json`: a folder that opens on any device."""
        self._check_open()
        saving.save(folder, self._config, self.model, self._repository, self._all_steps())

    def export(self, folder: str | os.PathLike[str], **options: Any) -> None:
        """Write ONNX graphs for this device and precision, in a folder that opens without building anything."""
        self._check_open()
        saving.export(folder, self._config, self.model, self._all_steps(), options)

    def close(self) -> None:
        """Free the model, unless it was handed in as an object and so may be shared."""
        self._closed = True
        if self._owns_model and isinstance(self.model, Model):
            self.model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        parts = [self, self.model, *steps_of(self.preprocessor)]
        return _from_builder("rebuild"), (self.config, sorted({type(part).__module__ for part in parts}))

    def __repr__(self) -> str:
        source = self._config.get("model", {}).get("source")
        return f"{type(self).__name__}(task={self.task!r}, model={source!r}, device={self.device!r})"

    # The machinery

    @classmethod
    def runs_registered_models(cls, task: str | None) -> bool:
        """If not, the pipeline is handed the model's folder and does what it likes with it."""
        return (cls.model_task or task) in MODELS.modules

    @classmethod
    def _overrides(cls, hook: str, base: type | None = None) -> bool:
        return getattr(cls, hook) is not getattr(base or Pipeline, hook)

    def _model_defaults(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Options that the checkpoint sets, below all of the user's."""
        return {}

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

        record = calls.check_options(self.Options, options, origin)
        hooks = ["preprocess", "forward", "postprocess", "stream" if self._overrides("stream") else "forward"]
        call = Call(
            handling, *(calls.keywords_for(getattr(type(self), h), record) if self._overrides(h) else {} for h in hooks)
        )
        if not given:
            self._default_call = call
        return call

    def _results(self, inputs: Any, call: Call, *, numbered: bool = True) -> Generator[Any, None, None]:
        self._check_open()
        raising, reader = call.handling.on_error == "raise", Reader(inputs)
        items: Iterable[Any] = (attempt(self.preprocess, item, **call.preprocess) for item in reader)
        if self._checks_lists_first and raising and numbered and isinstance(inputs, list):
            items = [unwrap(item, index) for index, item in enumerate(items)]
        with contextlib.closing(self._forward_all(items, call)) as outputs:
            for index, output in enumerate(outputs):
                self._check_open()
                result, place = attempt(self._result, output, call=call), index if numbered else None
                yield result.at(place) if isinstance(result, Failure) and not raising else unwrap(result, place)
        reader.check()

    def _forward_all(self, items: Iterable[Any], call: Call) -> Generator[Any, None, None]:
        """Yield each item's outputs, or its `Failure`, in order."""
        if batch_size := call.handling.batch_size or self.batch_size:
            any_shape = self._overrides("collate")
            yield from collation.run_in_batches(
                items,
                batch_size,
                group=lambda item: None if any_shape else collation.layout(item, self.padding),
                run=lambda batch: self._forward_batch(batch, call.forward),
            )
        else:
            yield from (attempt(self._forward_one, item, options=call.forward) for item in items)

    def _forward_one(self, item: Any, options: Keywords) -> Any:
        collates = self.batch_size or self._overrides("collate")
        return self._forward_batch([item], options)[0] if collates else self._on_device(self.forward, item, options)

    def _forward_batch(self, items: list[Any], options: Keywords) -> list[Any]:
        return collation.split(self._on_device(self.forward, self.collate(items), options), len(items))

    def _on_device(self, hook: Callable[..., Any], inputs: Any, options: Keywords) -> Any:
        model = self.model
        return model.run_hook(hook, inputs, **options) if isinstance(model, Model) else hook(inputs, **options)

    def _chunks(self, stream: Iterable[Any], call: Call) -> Generator[Any, None, None]:
        chunk = None
        with contextlib.closing(stream) if isinstance(stream, Generator) else contextlib.nullcontext():
            for outputs in stream:
                self._check_open()
                yield (chunk := self.postprocess(outputs, **call.postprocess))
        self._check_keys(chunk)

    def _result(self, outputs: Any, call: Call) -> Any:
        result = self.postprocess(outputs, **call.postprocess)
        self._check_keys(result)
        return result

    def _check_keys(self, result: Any) -> None:
        present = result if isinstance(result, Mapping) else ()
        if missing := [key for key in spec_of(self.task).result_keys if key not in present]:
            raise PipelineError(
                f"A {self.task} result must have {', '.join(missing)}; {type(self).__name__}'s has not."
            )


def _from_builder(name: str) -> Any:
    return pkgutil.resolve_name(f"modelyard.pipelines.builder:{name}")  # that module imports this one


def _registered_as(cls: type) -> tuple[str | None, str | type]:
    """The task of the class or of its nearest registered base, and what a config calls the class."""
    for base in cls.__mro__:
        if entry := PIPELINES.entry_of(base):
            return entry.group, entry.name if base is cls else cls
    return None, cls


def _device_of(model: Any, asked: str | None) -> str:
    if not isinstance(model, Model):
        return str(choose_device(asked, auto_gpu=False))
    if parse_device(asked) not in (None, parse_device(model.device)):
        raise PipelineError(f"The model is already on {model.device}, so the pipeline cannot be on {asked}.")
    return model.device

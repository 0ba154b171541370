"""What the pipelines that generate text share: requests to the engine, and their results."""

from collections import deque
from collections.abc import Generator, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, NotRequired, TypedDict

from modelyard.errors import ConfigError
from modelyard.generation import FinishReason, GenerationOptions, Hypothesis, Request
from modelyard.pipelines.base import Pipeline
from modelyard.pipelines.calls import Call
from modelyard.pipelines.items import Failure, attempt
from modelyard.pipelines.lengths import check_vocabulary
from modelyard.preprocessors import TextPreprocessor, Tokenizer
from modelyard.preprocessors.base import steps_of
from modelyard.preprocessors.text.detokenizer import Detokenizer, stop_check

DEFAULT_BATCH_SIZE = 16
BATCHES_AHEAD = 8  # how far finished results may pile up behind a slow one


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Alternative(TypedDict):
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    score: float


class Generated(TypedDict):
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    usage: Usage
    truncated: bool
    sequences: NotRequired[list[Alternative]]


class Prompt(NamedTuple):
    tokens: list[int]  # what the decoder starts from
    truncated: bool
    echo: str = ""  # text to put before the continuation
    source: list[int] | None = None  # what the encoder reads, where there is one


class GeneratingPipeline(Pipeline):
    """A subclass's `preprocess` returns a `Prompt`."""

    Options: ClassVar[type] = GenerationOptions
    default_preprocessor = TextPreprocessor
    _checks_lists_first = True

    def __init__(self, model: Any = None, preprocessor: Any = None, device: str | None = None, **options: Any) -> None:
        super().__init__(model, preprocessor, device, **options)
        if not hasattr(self.model, "engine"):
            raise ConfigError(f"{self.task} needs a model that generates, not {type(self.model).__name__}.")
        text: Any = steps_of(self.preprocessor)[-1]
        self.tokenizer: Tokenizer = text.tokenizer

    def forward(self, inputs: Prompt, options: GenerationOptions) -> Generated:
        request = self._submit(inputs, options)
        try:
            self.model.engine.wait(lambda: request.done)
        finally:
            self.model.engine.cancel(request)
        return self._collect((inputs, request))

    def stream(self, inputs: Prompt, options: GenerationOptions) -> Iterable[Mapping[str, Any]]:
        if options.num_beams > 1 or options.num_return_sequences > 1:
            raise ConfigError("A stream has one sequence, and no beams. Pass num_beams=1 and num_return_sequences=1.")
        return self._stream(inputs, options)

    def _stream(self, prompt: Prompt, options: GenerationOptions) -> Generator[Mapping[str, Any], None, None]:
        request = self._submit(prompt, options)
        detokenizer = self._detokenizer(request)
        text, unsent, seen = "", prompt.echo, 0
        try:
            while True:
                self.model.engine.wait(lambda: request.done or request.tokens_after(seen))  # noqa: B023
                if request.done:
                    break
                tokens = request.tokens_after(seen)
                seen += len(tokens)
                if delta := unsent + detokenizer.push(tokens):
                    text, unsent = text + delta, ""
                    yield {"delta": delta, "text": text}
        finally:
            self.model.engine.cancel(request)
        result = self._collect((prompt, request))
        yield {"delta": result["text"][len(text) :], **result}

    def _forward_all(self, items: Iterable[Any], call: Call) -> Generator[Any, None, None]:
        """Keep `batch_size` requests under way: as one ends, the next input takes its place."""
        if self._overrides("forward", GeneratingPipeline) or "options" not in call.forward:
            yield from (attempt(self._forward_one, item, options=call.forward) for item in items)
            return
        batch_size = call.handling.batch_size or DEFAULT_BATCH_SIZE
        queue: deque[tuple[Prompt, Request] | Failure] = deque()
        running: list[Request] = []
        items = iter(items)
        try:
            while True:
                running = [request for request in running if not request.done]
                if queue and (isinstance(queue[0], Failure) or queue[0][1].done):
                    yield attempt(self._collect, queue.popleft())
                elif (
                    len(running) < batch_size
                    and len(queue) < batch_size * BATCHES_AHEAD
                    and (item := next(items, None))
                ):
                    request = attempt(self._submit, item, **call.forward)
                    queue.append(request if isinstance(request, Failure) else (item, request))
                    running += [] if isinstance(request, Failure) else [request]
                elif queue:
                    self.model.engine.wait(lambda: any(request.done for request in running))  # noqa: B023
                else:
                    return
        finally:
            for request in running:
                self.model.engine.cancel(request)

    def _model_defaults(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        defaults: Mapping[str, Any] = self.model.generation_defaults
        return defaults

    def _check_vocabulary(self, tokens: list[int]) -> None:
        check_vocabulary(tokens, self.model.vocabulary_size)

    def _submit(self, prompt: Prompt, options: GenerationOptions) -> Request:
        if ends := tuple(id for spelling, id in self.tokenizer.special_ids.items() if spelling in options.stop):
            options = options.model_copy(update={"eos_token_id": options.eos_token_id + ends})  # they leave no text
        stops = stop_check(self.tokenizer.decode, prompt.tokens, options.stop) if options.stop else None
        request = Request(prompt.tokens, options, self.model.max_positions, stops=stops, context=prompt.source)
        self.model.engine.submit(request)
        return request

    def _detokenizer(self, request: Request) -> Detokenizer:
        return Detokenizer(self.tokenizer.decode, request.prompt, request.search.options.stop)

    def _collect(self, finished: tuple[Prompt, Request]) -> Generated:
        prompt, request = finished
        sequences = [self._alternative(prompt, request, hypothesis) for hypothesis in request.result()]
        read, written = len(prompt.source or prompt.tokens), sum(len(each["token_ids"]) for each in sequences)
        result: Generated = {
            "text": sequences[0]["text"],
            "token_ids": sequences[0]["token_ids"],
            "finish_reason": sequences[0]["finish_reason"],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
            "truncated": prompt.truncated,
        }
        if "num_return_sequences" in request.search.options.model_fields_set:
            result["sequences"] = sequences
        return result

    def _alternative(self, prompt: Prompt, request: Request, hypothesis: Hypothesis) -> Alternative:
        tokens, reason, score = hypothesis
        detokenizer = self._detokenizer(request)
        text = prompt.echo + detokenizer.push(tokens) + detokenizer.finish(cut=reason == "length")
        return {"text": text, "token_ids": tokens, "finish_reason": reason, "score": score}

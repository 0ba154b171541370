"""What the pipelines that generate text share: requests to the engine, and their results."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, NotRequired, TypedDict

from modelyard.config import field_names
from modelyard.errors import ConfigError
from modelyard.generation import FinishReason, GenerationOptions, Hypothesis, Request
from modelyard.models import Generator, Model
from modelyard.pipelines.base import Pipeline
from modelyard.pipelines.batching import Job
from modelyard.pipelines.checks import Check
from modelyard.pipelines.lengths import check_vocabulary
from modelyard.pipelines.reference import Reference
from modelyard.preprocessors import TextPreprocessor, Tokenizer
from modelyard.preprocessors.base import steps_of
from modelyard.preprocessors.text.detokenizer import Detokenizer, stop_check
from modelyard.tasks import OutputKeys

GENERATED_KEYS = (OutputKeys.TEXT, OutputKeys.TOKEN_IDS, OutputKeys.FINISH_REASON, OutputKeys.USAGE)

_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "max_new_tokens": 8,
    "stop": (),
    "on_error": "raise",
}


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
    model_protocol: ClassVar[type[Model]] = Generator
    checks_lists_first = True
    requests_at_once = 16

    def take_model(self) -> None:
        text: Any = steps_of(self.preprocessor)[-1]
        self.tokenizer: Tokenizer = text.tokenizer

    def forward(self, inputs: Prompt, options: GenerationOptions, defer: bool = False) -> Any:
        """The result. With `defer`, the job that makes it, so that it can run beside others."""

        async def generate(prompt: Prompt) -> Generated:
            await (request := self._request(prompt, options))
            return self._collect(prompt, request)

        job = Job(self.model.engine, generate, [inputs])
        return job if defer else job.finish()

    def stream(self, inputs: Prompt, options: GenerationOptions) -> Iterable[Mapping[str, Any]]:
        if options.num_beams > 1 or options.num_return_sequences > 1:
            raise ConfigError("A stream has one sequence, and no beams. Pass num_beams=1 and num_return_sequences=1.")
        return self._stream(inputs, options)

    def _stream(self, prompt: Prompt, options: GenerationOptions) -> Iterator[Mapping[str, Any]]:
        self.model.engine.submit(request := self._request(prompt, options))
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
        result = self._collect(prompt, request)
        yield {"delta": result["text"][len(text) :], **result}

    def reference_checks(self, reference: Reference) -> Iterator[Check]:
        """Rounded weights soon choose other tokens, so only fp32 is held to transformers' greedy answers."""
        if self.model.precision != "fp32" or len(steps_of(self.preprocessor)) > 1:
            return
        given = {**_GREEDY, **({"truncation": True} if "truncation" in field_names(self.Options) else {})}
        call, ours, theirs = self._plan(given), [], []
        for text in reference.texts:
            prompt = self.preprocess(text, **call.preprocess)
            ours.append(functools.partial(self, text, **given))
            theirs.append(
                reference.generate(prompt.tokens, prompt.source, call.stream["options"], self.model.max_positions)
            )
        yield Check.equal("greedy answers", lambda: [answer()["token_ids"] for answer in ours], theirs)

    def _model_defaults(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        defaults: Mapping[str, Any] = self.model.generation_defaults
        return defaults

    def _check_vocabulary(self, tokens: list[int]) -> None:
        check_vocabulary(tokens, self.model.vocabulary_size)

    def _request(self, prompt: Prompt, options: GenerationOptions) -> Request:
        if ends := tuple(id for spelling, id in self.tokenizer.special_ids.items() if spelling in options.stop):
            options = options.model_copy(update={"eos_token_id": options.eos_token_id + ends})  # they leave no text
        stops = stop_check(self.tokenizer.decode, prompt.tokens, options.stop) if options.stop else None
        return Request(prompt.tokens, options, self.model.max_positions, stops=stops, context=prompt.source)

    def _detokenizer(self, request: Request) -> Detokenizer:
        return Detokenizer(self.tokenizer.decode, request.prompt, request.search.options.stop)

    def _collect(self, prompt: Prompt, request: Request) -> Generated:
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

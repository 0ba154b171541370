"""What the pipelines that generate text share: requests to the engine, and their results."""

import functools
from collections import abc
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, TypedDict

from modelyard.config import field_names
from modelyard.errors import ConfigError, InputError
from modelyard.generation import GenerationOptions, Hypothesis, Request
from modelyard.generation.grammar import GrammarRule
from modelyard.generation.logprobs import Scored, scored_of
from modelyard.models import Generator, Model
from modelyard.pipelines.base import Pipeline
from modelyard.pipelines.batching import Job
from modelyard.pipelines.checks import Check
from modelyard.pipelines.constraints import FORMS, ConstrainedOptions, answer_grammar, parse
from modelyard.pipelines.lengths import check_vocabulary
from modelyard.pipelines.reference import Reference
from modelyard.pipelines.replies import Reply
from modelyard.pipelines.waits import Wait, waiting
from modelyard.preprocessors import TextPreprocessor, Tokenizer
from modelyard.preprocessors.base import steps_of
from modelyard.preprocessors.text.detokenizer import Detokenizer, stop_check
from modelyard.preprocessors.text.grammars import GrammarCompiler, Lark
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
_PLAIN = {
    "truncation": True,
    **dict.fromkeys((*FORMS, "tools", "frequency_penalty", "presence_penalty", "logit_bias", "prompt_logprobs")),
}


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Prompt(NamedTuple):
    tokens: list[int]  # what the decoder starts from
    truncated: bool
    echo: str = ""  # text to put before the continuation
    source: list[int] | None = None  # what the encoder reads, where there is one
    reply: Reply | None = None  # what a chat model's text may hold beside its answer
    ends: tuple[int, ...] = ()  # tokens that end it, beside those of the options


class GeneratingPipeline(Pipeline):
    """A subclass's `preprocess` returns a `Prompt`."""

    Options: ClassVar[type] = ConstrainedOptions
    default_preprocessor = TextPreprocessor
    model_protocol: ClassVar[type[Model]] = Generator
    checks_lists_first = True
    requests_at_once = 16
    starts_text: ClassVar[bool] = False  # an encoder-decoder's answer does, where a decoder's continues the prompt

    def take_model(self) -> None:
        text: Any = steps_of(self.preprocessor)[-1]
        self.tokenizer: Tokenizer = text.tokenizer

    def forward(self, inputs: Prompt, options: GenerationOptions, defer: bool = False) -> Any:
        """The result. With `defer`, the job that makes it, so that it can run beside others."""

        async def generate(prompt: Prompt) -> dict[str, Any]:
            await (request := self._request(prompt, options))
            return self._collect(prompt, request)

        job = Job(self.model.engine, generate, [inputs])
        return job if defer else job.finish()

    def stream(self, inputs: Prompt, options: GenerationOptions, defer: bool = False) -> Iterable[Any]:
        """The chunks. With `defer`, a `Wait` comes wherever it would wait for the engine."""
        if options.num_beams > 1 or options.num_return_sequences > 1:
            raise ConfigError("A stream has one sequence, and no beams. Pass num_beams=1 and num_return_sequences=1.")
        moves = self._stream(inputs, options)
        return moves if defer else waiting(moves)

    def _stream(self, prompt: Prompt, options: GenerationOptions) -> abc.Generator[Mapping[str, Any] | Wait]:
        self.model.engine.submit(request := self._request(prompt, options))
        detokenizer = self._detokenizer(prompt, request)
        text, unsent, seen, told = "", prompt.echo, 0, 0
        try:
            while True:
                yield Wait(self.model.engine, lambda: request.done or request.tokens_after(seen), brief=True)  # noqa: B023
                if request.done:
                    break
                tokens, scored = request.tokens_after(seen), scored_of(next(iter(request.search.live), ()))
                seen += len(tokens)
                if delta := unsent + detokenizer.push(tokens):
                    chunk: dict[str, Any] = {"delta": delta, "text": text + delta}
                    if prompt.reply:
                        chunk |= prompt.reply.parts(chunk["text"][len(prompt.echo) :], whole=False)
                    if options.logprobs is not None:
                        chunk["logprobs"] = list(map(self._logprob, scored[told:seen]))
                    if options.prompt_logprobs is not None and not text:
                        chunk["prompt_logprobs"] = self._prompt_logprobs(request)
                    text, unsent, told = text + delta, "", seen
                    yield chunk
        finally:
            self.model.engine.cancel(request)
        result = self._collect(prompt, request)
        yield {"delta": result["text"][len(text) :], **result}

    def reference_checks(self, reference: Reference) -> Iterator[Check]:
        """Rounded weights soon choose other tokens, so only fp32 is held to transformers' greedy answers."""
        if self.model.precision != "fp32" or len(steps_of(self.preprocessor)) > 1:
            return
        known = field_names(self.Options)
        given = {**_GREEDY, **{key: value for key, value in _PLAIN.items() if key in known}}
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

    def _check_options(self, options: Any) -> None:
        self._matcher(options)

    def _check_vocabulary(self, tokens: list[int]) -> None:
        check_vocabulary(tokens, self.model.vocabulary_size)

    def _request(self, prompt: Prompt, options: GenerationOptions) -> Request:
        stopping = (id for spelling, id in self.tokenizer.special_ids.items() if spelling in options.stop)
        if ends := (*prompt.ends, *stopping):
            options = options.model_copy(update={"eos_token_id": options.eos_token_id + ends})  # they leave no text
        if options.prompt_logprobs is not None and (prompt.source or len(prompt.tokens) >= self.model.max_positions):
            raise InputError("prompt_logprobs needs a decoder-only model, and room for one token after the prompt.")
        if matcher := self._matcher(options, prompt.reply):
            # An end that the length forces would pass for the grammar's.
            own = self.tokenizer.id_of("eos_token")
            ends = options.eos_token_id or (() if own is None else (own,))
            options = options.model_copy(update={"eos_token_id": ends, "forced_eos_token_id": ()})
        stops = stop_check(self.tokenizer.decode, prompt.tokens, options.stop) if options.stop else None
        request = Request(prompt.tokens, options, self.model.max_positions, stops=stops, context=prompt.source)
        if matcher:
            start = len(prompt.tokens) + (options.forced_bos_token_id is not None and len(prompt.tokens) == 1)
            request.search.constrain(GrammarRule(matcher, self._grammars.vocabulary.eos_token, ends, start))
        return request

    @functools.cached_property
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer, self.model.vocabulary_size)

    def _matcher(self, options: GenerationOptions, reply: Reply | None = None) -> Any:
        form = options.form if isinstance(options, ConstrainedOptions) else None
        if form is None and not (reply and reply.offer):
            return None
        lark = Lark(self._grammars)
        start = answer_grammar(lark, options) if isinstance(options, ConstrainedOptions) else None
        start = reply.grammar(lark, start) if reply else start
        space = '" " ' * (self.starts_text and self._grammars.starts_with_space)
        return self._grammars.matcher(lark.finish(f"{space}{start}"), form or "tools")

    def _detokenizer(self, prompt: Prompt, request: Request) -> Detokenizer:
        markers = prompt.reply.markers if prompt.reply else ""
        keep = {id for spelling, id in self.tokenizer.special_ids.items() if spelling in markers} if markers else ()
        decode = functools.partial(self.tokenizer.decode, keep=keep) if keep else self.tokenizer.decode
        return Detokenizer(decode, request.prompt, request.search.options.stop)

    def _collect(self, prompt: Prompt, request: Request) -> dict[str, Any]:
        options = request.search.options
        sequences = [self._alternative(prompt, request, hypothesis) for hypothesis in request.result()]
        read, written = len(prompt.source or prompt.tokens), sum(len(each["token_ids"]) for each in sequences)
        result = {
            **{key: value for key, value in sequences[0].items() if key != "score"},
            "usage": Usage(prompt_tokens=read, completion_tokens=written, total_tokens=read + written),
            "truncated": prompt.truncated,
        }
        if options.prompt_logprobs is not None:
            result["prompt_logprobs"] = self._prompt_logprobs(request)
        if "num_return_sequences" in options.model_fields_set:
            result["sequences"] = sequences
        return result

    def _alternative(self, prompt: Prompt, request: Request, hypothesis: Hypothesis) -> dict[str, Any]:
        (tokens, reason, score), options = hypothesis, request.search.options
        detokenizer = self._detokenizer(prompt, request)
        text = detokenizer.push(tokens) + detokenizer.finish(cut=reason == "length")
        found = {"text": prompt.echo + text, "token_ids": list(tokens), "finish_reason": reason, "score": score}
        parts = prompt.reply.parts(text, whole=True) if prompt.reply else {}
        if isinstance(options, ConstrainedOptions) and options.schema is not None:
            stops = request.search.stops
            cut = reason == "length" or (stops is not None and stops([*request.prompt, *tokens]))
            answered = not cut and not parts.get("tool_calls")
            found["parsed"] = parse(options.schema, parts.get("answer", text)) if answered else None
        if options.logprobs is not None:
            found["logprobs"] = list(map(self._logprob, scored_of(tokens)))
        return found | parts

    def _prompt_logprobs(self, request: Request) -> list[dict[str, Any]]:
        """Nothing predicts the first token."""
        first = {"token": self.tokenizer.spell(request.prompt[0]), "token_id": request.prompt[0], "logprob": None}
        return [{**first, "top": []}, *map(self._logprob, request.prompt_scored)]

    def _logprob(self, scored: Scored) -> dict[str, Any]:
        def entry(id: int, logprob: float) -> dict[str, Any]:
            return {"token": self.tokenizer.spell_after_text(id), "token_id": id, "logprob": logprob}

        return {**entry(scored.token, scored.logprob), "top": [entry(*each) for each in scored.top.items()]}

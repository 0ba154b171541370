"""An encoded window, to tokens: Whisper's prompts, the rule that timestamps follow, and the engine's requests."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from modelyard.errors import ConfigError, ModelError
from modelyard.generation import GenerationOptions, Request
from modelyard.generation.decoder import Logits
from modelyard.generation.logprobs import scored_of
from modelyard.generation.search import log_softmax
from modelyard.pipelines.tasks.speech.options import SpeechOptions
from modelyard.preprocessors import Tokenizer
from modelyard.preprocessors.audio.languages import LANGUAGES, UNSPACED

_MULTILINGUAL_END = 50_257  # English-only checkpoints have one token of text fewer
_LOOP_CHECK = 32  # tokens between two checks for a loop


class Controls:
    """Whisper's control tokens, from `end` to the last of `times`, which are 20 ms apart.

    The other ids are text: the vocabulary before them, and after them any words that a fine-tuned checkpoint added.
    """

    def __init__(self, tokenizer: Tokenizer, settings: Mapping[str, Any], frames: int) -> None:
        def id_of(*names: str) -> int:
            for name in names:
                if len(ids := tokenizer.encode(f"<|{name}|>", add_special_tokens=False)) == 1:
                    return ids[0]
            raise ModelError(f"The tokenizer has no <|{names[0]}|>, so it is not one of Whisper's.")

        self.end = id_of("endoftext")
        self.start = id_of("startoftranscript")
        self.previous = id_of("startofprev")
        self.no_speech = id_of("nospeech", "nocaptions")
        self.no_times = id_of("notimestamps")
        self.first_time = self.no_times + 1
        self.times = range(self.first_time, self.first_time + frames + 1)
        self.latest_start: int | None = settings.get("max_initial_timestamp_index", 50)
        self.languages: dict[str, int] = {}  # none, if it knows English alone
        if settings.get("is_multilingual", self.end >= _MULTILINGUAL_END):
            self.transcribe, self.translate = id_of("transcribe"), id_of("translate")
            found = {code: tokenizer.encode(f"<|{code}|>", add_special_tokens=False) for code in LANGUAGES}
            self.languages = {code: ids[0] for code, ids in found.items() if len(ids) == 1}

    def prompt(self, language: str, *, translate: bool, timestamps: bool, context: Sequence[int] = ()) -> list[int]:
        """`context` is text that the model takes for what was said before."""
        task = [self.languages[language], self.translate if translate else self.transcribe] if self.languages else []
        return [*[self.previous] * bool(context), *context, self.start, *task, *[self.no_times] * (not timestamps)]

    def is_text(self, token: int) -> bool:
        return not self.end <= token < self.times.stop

    def text_of(self, tokens: Sequence[int]) -> list[int]:
        return list(filter(self.is_text, tokens))

    def only_text(self, logits: Logits) -> Logits:
        """Rules out the control tokens, in place."""
        logits[..., self.end : self.times.stop] = -np.inf
        return logits


def check_language(known: Collection[str], options: SpeechOptions) -> None:
    """`known` are the languages that the model has a token for."""
    if options.translate and not known:
        raise ConfigError("This model cannot translate: it knows English alone. Use a multilingual one.")
    if options.multilingual and not known:
        raise ConfigError("This model cannot be multilingual: it knows English alone.")
    if options.language and options.language not in (known or ["en"]):
        reason = "" if known else ": it knows English alone"
        raise ConfigError(f"This model has no token for {LANGUAGES[options.language].title()}{reason}.")


@dataclass(frozen=True)
class TimestampRule:
    """Text comes between an opening and a closing timestamp, and time never runs backwards."""

    controls: Controls
    prompt_length: int
    go_on_until: int = 0  # a segment that opens before this frame may not be left empty

    def __call__(self, tokens: Sequence[int], scores: Logits) -> None:
        controls, times, written = self.controls, self.controls.times, tokens[self.prompt_length :]
        text, added = scores[: controls.end], scores[times.stop :]
        others, frames = scores[controls.end : times.start], scores[times.start : times.stop]
        scores[controls.no_times] = -np.inf
        if not written:
            text[:] = added[:] = others[:] = -np.inf
            if controls.latest_start is not None:
                frames[controls.latest_start + 1 :] = -np.inf
            return

        latest = next((token - times.start for token in reversed(written) if token in times), 0)
        if written[-1] not in times:
            frames[: latest + 1] = -np.inf
        elif len(written) == 1 or written[-2] in times:  # a segment has opened
            frames[:] = -np.inf
            if len(written) > 1 and latest < self.go_on_until:
                others[:] = -np.inf
        else:  # a segment has closed
            text[:] = added[:] = frames[:latest] = -np.inf

        # Neighbouring times share their probability, so they count together against the best other token.
        if (best := frames.max()) > -np.inf:
            together = best + np.log(np.exp(frames - best).sum())
            if together > max(scores[: times.start].max(), added.max(initial=-np.inf)):
                text[:] = added[:] = others[:] = -np.inf


class Probe(NamedTuple):
    """What the first token tells of a window."""

    chances: dict[str, float]  # of each language, if anything is said
    no_speech: float

    @classmethod
    def of(cls, logprobs: Any, controls: Controls) -> "Probe":
        """`logprobs` are indexed by token."""
        chances = np.exp(log_softmax(np.array([logprobs[token] for token in controls.languages.values()] or [0.0])))
        codes = controls.languages or ["en"]
        return cls(dict(zip(codes, chances.tolist(), strict=True)), float(np.exp(logprobs[controls.no_speech])))

    @property
    def language(self) -> str:
        return max(self.chances, key=self.chances.__getitem__)

    @property
    def probability(self) -> float:
        return max(self.chances.values())


class Attempt(NamedTuple):
    tokens: list[int]
    ended: bool  # by the model, and not for lack of room
    temperature: float
    avg_logprob: float
    compression_ratio: float
    loops: bool
    unlikely: bool


@dataclass(frozen=True)
class Writer:
    model: Any
    tokenizer: Tokenizer
    controls: Controls
    options: SpeechOptions

    def uses_spaces(self, language: str) -> bool:
        """Whether the text for speech in `language` has spaces between its words."""
        return self.options.translate or language not in UNSPACED

    async def probe(self, states: Any) -> Probe:
        controls = self.controls
        wanted = (controls.no_speech, *controls.languages.values())
        options = GenerationOptions(max_new_tokens=1, logprobs=0, logprob_token_ids=wanted)
        [hypothesis] = await Request([controls.start], options, 2, context=states)
        return Probe.of(scored_of(hypothesis.tokens)[0].top, controls)

    def probe_parts(self, states: Any, parts: Sequence[range]) -> list[Probe]:
        logits = self.model.logits_in_parts(states, self.controls.start, parts)
        return [Probe.of(row, self.controls) for row in log_softmax(logits)]

    async def attempt(
        self,
        states: Any,
        language: str,
        context: Sequence[int],
        temperature: float,
        go_on_until: int,
        said: Sequence[int] = (),
    ) -> Attempt:
        """`said` are tokens that the window is known to begin with. The attempt has what follows it."""
        options, controls, timestamps = self.options, self.controls, bool(self.options.timestamps)
        prompt = controls.prompt(language, translate=options.translate, timestamps=timestamps, context=context)
        prompt += said
        most, least = options.compression_ratio_threshold or np.inf, options.logprob_threshold

        def stuck(tokens: Sequence[int]) -> bool:
            written = tokens[len(prompt) :]
            return len(written) % _LOOP_CHECK == 0 and self._compression_ratio(written) > most

        stops = stuck if len(options.temperature) > 1 else None
        search = self._search(temperature, begun=bool(said))
        request = Request(prompt, search, self.model.max_positions, stops=stops, context=states)
        if timestamps:
            request.search.rules.append(TimestampRule(controls, len(prompt) - len(said), go_on_until))
        # A loop is very likely to the model, and so would beat the samples that escaped it.
        tokens, reason, score = min(await request, key=lambda each: self._compression_ratio(each.tokens) > most)
        ratio = self._compression_ratio(tokens)
        loops, unlikely = ratio > most, least is not None and score < least
        return Attempt(tokens, reason == "stop" and not loops, temperature, score, ratio, loops, unlikely)

    def _search(self, temperature: float, *, begun: bool) -> GenerationOptions:
        options, checkpoint = self.options, self.model.generation_defaults
        return GenerationOptions(
            max_length=self.model.max_positions,
            eos_token_id=(self.controls.end,),
            suppress_tokens=checkpoint.get("suppress_tokens", ()),
            begin_suppress_tokens=() if begun else checkpoint.get("begin_suppress_tokens", ()),
            repetition_penalty=options.repetition_penalty,
            no_repeat_ngram_size=options.no_repeat_ngram_size,
            temperature=temperature,
            top_k=0,
            seed=options.seed,
            num_beams=1 if temperature else options.num_beams,
            num_return_sequences=options.best_of if temperature else 1,
            early_stopping=True,
            prompt_lookup_num_tokens=0,
        )

    def _compression_ratio(self, tokens: Sequence[int]) -> float:
        text = self.tokenizer.decode(self.controls.text_of(tokens)).strip().encode()
        return len(text) / len(zlib.compress(text))

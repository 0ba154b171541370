"""An encoded window, to tokens: the requests that the engine runs."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from modelyard.generation import GenerationOptions, Request
from modelyard.generation.decoder import Logits
from modelyard.generation.search import log_softmax
from modelyard.pipelines.tasks.speech.controls import Controls, TimestampRule
from modelyard.pipelines.tasks.speech.options import SpeechOptions
from modelyard.preprocessors import Tokenizer
from modelyard.preprocessors.audio.languages import UNSPACED

_LOOP_CHECK = 32  # tokens between two checks for a loop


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

    async def probe(self, states: Any, language: str | None) -> tuple[str, float]:
        """The first token tells the language, if it is not known, and how likely it is that nothing is said."""
        controls, seen = self.controls, list[Logits]()
        request = Request([controls.start], GenerationOptions(max_new_tokens=1), 2, context=states)
        request.search.rules.append(lambda _, scores: seen.append(log_softmax(scores)))
        await request
        language = language or max(controls.languages, key=lambda code: seen[0][controls.languages[code]])
        return language, float(np.exp(seen[0][controls.no_speech]))

    async def attempt(
        self, states: Any, language: str, context: Sequence[int], temperature: float, go_on_until: int
    ) -> Attempt:
        options, controls, timestamps = self.options, self.controls, bool(self.options.timestamps)
        prompt = controls.prompt(language, translate=options.translate, timestamps=timestamps, context=context)
        most, least = options.compression_ratio_threshold or np.inf, options.logprob_threshold

        def stuck(tokens: Sequence[int]) -> bool:
            written = tokens[len(prompt) :]
            return len(written) % _LOOP_CHECK == 0 and self._compression_ratio(written) > most

        stops = stuck if len(options.temperature) > 1 else None
        request = Request(prompt, self._search(temperature), self.model.max_positions, stops=stops, context=states)
        if timestamps:
            request.search.rules.append(TimestampRule(controls, len(prompt), go_on_until))
        # A loop is very likely to the model, and so would beat the samples that escaped it.
        tokens, reason, score = min(await request, key=lambda each: self._compression_ratio(each.tokens) > most)
        ratio = self._compression_ratio(tokens)
        loops, unlikely = ratio > most, least is not None and score < least
        return Attempt(tokens, reason == "stop" and not loops, temperature, score, ratio, loops, unlikely)

    def _search(self, temperature: float) -> GenerationOptions:
        options, checkpoint = self.options, self.model.generation_defaults
        return GenerationOptions(
            max_length=self.model.max_positions,
            eos_token_id=(self.controls.end,),
            suppress_tokens=checkpoint.get("suppress_tokens", ()),
            begin_suppress_tokens=checkpoint.get("begin_suppress_tokens", ()),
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

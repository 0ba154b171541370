"""Whisper's control tokens: the prompts that are made of them, and the rules that timestamps follow."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelyard.errors import ConfigError, ModelError
from modelyard.generation.decoder import Logits
from modelyard.pipelines.tasks.speech.options import SpeechOptions
from modelyard.preprocessors import Tokenizer
from modelyard.preprocessors.audio.languages import LANGUAGES

MULTILINGUAL_VOCABULARY = 51_865  # English-only checkpoints have one token fewer


class Controls:
    """Ids below `end` are text, and those from `first_time` on are timestamps, 20 ms apart."""

    def __init__(self, tokenizer: Tokenizer, settings: Mapping[str, Any], vocabulary_size: int) -> None:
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
        self.latest_start: int | None = settings.get("max_initial_timestamp_index", 50)
        self.languages: dict[str, int] = {}  # none, if it knows English alone
        if settings.get("is_multilingual", vocabulary_size >= MULTILINGUAL_VOCABULARY):
            self.transcribe, self.translate = id_of("transcribe"), id_of("translate")
            found = {code: tokenizer.encode(f"<|{code}|>", add_special_tokens=False) for code in LANGUAGES}
            self.languages = {code: ids[0] for code, ids in found.items() if len(ids) == 1}

    def prompt(self, language: str, *, translate: bool, timestamps: bool, context: Sequence[int] = ()) -> list[int]:
        """`context` is text that the model takes for what was said before."""
        task = [self.languages[language], self.translate if translate else self.transcribe] if self.languages else []
        return [*[self.previous] * bool(context), *context, self.start, *task, *[self.no_times] * (not timestamps)]

    def text_of(self, tokens: Sequence[int]) -> list[int]:
        return [token for token in tokens if token < self.end]


def check_language(known: Collection[str], options: SpeechOptions) -> None:
    """`known` are the languages that the model has a token for."""
    if options.translate and not known:
        raise ConfigError("This model cannot translate: it knows English alone. Use a multilingual one.")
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
        controls, first = self.controls, self.controls.first_time
        written = tokens[self.prompt_length :]
        scores[controls.no_times] = -np.inf
        if not written:
            scores[:first] = -np.inf
            if controls.latest_start is not None:
                scores[first + controls.latest_start + 1 :] = -np.inf
            return

        latest = next((token for token in reversed(written) if token >= first), first)
        if written[-1] < first:
            scores[first : latest + 1] = -np.inf
        elif len(written) == 1 or written[-2] >= first:  # a segment has opened
            scores[first:] = -np.inf
            if len(written) > 1 and latest - first < self.go_on_until:
                scores[controls.end : first] = -np.inf
        else:  # a segment has closed
            scores[: controls.end] = scores[first:latest] = -np.inf

        # Neighbouring times share their probability, so they count together against the best other token.
        if (best := scores[first:].max()) > -np.inf:
            together = best + np.log(np.exp(scores[first:] - best).sum())
            if together > scores[:first].max():
                scores[:first] = -np.inf

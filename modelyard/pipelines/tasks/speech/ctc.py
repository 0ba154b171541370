"""auto-speech-recognition with a CTC model, such as wav2vec2: each frame's likeliest label, less repeats and blanks."""

import contextlib
import itertools
import unicodedata
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from modelyard.errors import ConfigError
from modelyard.generation.search import log_softmax
from modelyard.graphs.graph import Array
from modelyard.models import CtcModel
from modelyard.models.backends.pytorch.placement import import_torch
from modelyard.pipelines import Check, Reference
from modelyard.pipelines.tasks.speech.base import SpeechPipeline
from modelyard.pipelines.tasks.speech.listener import limited
from modelyard.pipelines.tasks.speech.live import Hearer
from modelyard.pipelines.tasks.speech.options import SpeechOptions
from modelyard.pipelines.tasks.speech.segments import Segment
from modelyard.pipelines.tasks.speech.sentences import Heard, segment_of_words, sentences_of, text_of
from modelyard.pipelines.tasks.speech.verifying import LEAST_DIFFERENCE, hum
from modelyard.preprocessors.audio import RATE, Recording, Window
from modelyard.preprocessors.audio.ctc import CtcPreprocessor
from modelyard.preprocessors.audio.windows import windows
from modelyard.preprocessors.base import steps_of
from modelyard.registry import PIPELINES
from modelyard.runtime import cancellation
from modelyard.tasks import Tasks

WINDOW = 30 * RATE

_OPTIONS = ("timestamps", "track", "start", "end", "max_duration")
_AS_IT_IS = {
    "language": None,
    "multilingual": False,
    "translate": False,
    "num_beams": 1,
    "temperature": (0,),
}  # Whisper's, switched off


class CtcHearer(Hearer):
    size, context = WINDOW, 5.0

    def __init__(self, model: CtcModel, audio: CtcPreprocessor) -> None:
        self._model, self._audio = model, audio
        self._spellings = audio.alphabet.spellings(int(model.checkpoint_config["vocab_size"]))

    def words(self, window: Window) -> list[Heard]:
        if len(window.samples) < self._model.frame_size:
            return []
        logprobs = log_softmax(self._model.frame_logits(self._audio.scaling(window.samples)))
        labels, best, spellings = logprobs.argmax(axis=1), logprobs.max(axis=1), self._spellings
        scores = float(best.mean()), float(np.exp(logprobs[:, spellings.index("")].sum()))
        edges = np.flatnonzero(np.diff(labels, prepend=-1, append=-1)).tolist()
        runs = [range(start, stop) for start, stop in itertools.pairwise(edges) if spellings[labels[start]]]

        def heard(space: str, letters: list[range]) -> Heard:
            tokens = [int(labels[run.start]) for run in letters]
            text = space + "".join(spellings[token] for token in tokens)
            text = text.lower() if self._audio.alphabet.do_lower_case else text
            places = (window.offset + frame * self._model.frame_step for frame in (letters[0].start, letters[-1].stop))
            start, end = (place * 1000 // RATE / 1000 for place in places)
            probability = float(np.exp(best[list(itertools.chain(*letters))]).mean())
            return Heard(text, tokens, start, end, probability, *scores)

        words: list[tuple[str, list[range]]] = []
        before = None
        for run in runs:
            if (piece := spellings[labels[run.start]]) != " ":
                if before == " " or (before is None and not _is_wide(piece)):
                    words.append((" ", []))
                elif before is None or _is_wide(before) or _is_wide(piece):
                    words.append(("", []))
                words[-1][1].append(run)
            before = piece
        return list(itertools.starmap(heard, words))

    def words_after(self, window: Window, final: Sequence[Heard]) -> list[Heard]:
        return [word for word in self.words(window) if not final or word.start + word.end > 2 * final[-1].end]


@PIPELINES.register_module(Tasks.auto_speech_recognition, module_name="ctc")
class CtcPipeline(SpeechPipeline):
    default_preprocessor = CtcPreprocessor
    model_protocol = CtcModel
    requests_at_once = 1  # recordings are never collated

    def take_model(self) -> None:
        self.audio = cast(CtcPreprocessor, steps_of(self.preprocessor)[-1])
        self._reader = CtcHearer(self.model, self.audio)
        self._plan({})

    def forward(self, inputs: Recording, options: SpeechOptions) -> dict[str, Any]:
        [result] = deque(self._transcribe(inputs, options), maxlen=1)
        return {key: result[key] for key in ("text", "language", "duration", "segments")}

    def stream(self, inputs: Recording, options: SpeechOptions) -> Iterator[Mapping[str, Any]]:
        return self._transcribe(inputs, options)

    def _hearer(self, options: SpeechOptions, name: str) -> CtcHearer:
        return self._reader

    def reference_checks(self, reference: Reference) -> Iterator[Check]:
        tolerance = reference.tolerance
        clips = [self.preprocessor(each).head(WINDOW) for each in reference.files] or [hum(5 * RATE)]
        ctc, library = reference.load("AutoModelForCTC"), reference.transformers
        with reference.running():
            scale = library.Wav2Vec2FeatureExtractor.from_pretrained(reference.folder)
            scaled = [scale(clip, sampling_rate=RATE)["input_values"][0] for clip in clips]
            logits = [ctc(import_torch().tensor(each[None])).logits[0].numpy() for each in scaled]
        reference.tolerance = tolerance._replace(difference=max(tolerance.difference, LEAST_DIFFERENCE))
        ours = [self.audio.scaling(clip) for clip in clips]
        yield Check.compare("scaled samples", ours, scaled, tolerance._replace(difference=LEAST_DIFFERENCE))
        yield reference.compare("logits", lambda: list(map(self.model.frame_logits, ours)), logits, logits=True)

        def reads_alike() -> bool:
            """Rounding may tip a frame, so the reference's tokenizer reads the labels that were chosen here."""
            labels: Array = self.model.frame_logits(ours[0]).argmax(axis=1)
            text = self(clips[0], timestamps=False, on_error="raise")["text"]
            return bool(text.split() == reference.tokenizer.decode(labels, clean_up_tokenization_spaces=False).split())

        if len(steps_of(self.preprocessor)) == 1:
            yield Check.equal("transcript", reads_alike, True)

    def _check_options(self, options: Any) -> None:
        for name, value in options.model_dump(exclude_unset=True, exclude=set(_OPTIONS)).items():
            if name in SpeechOptions.model_fields and value != _AS_IT_IS.get(name):
                raise ConfigError(
                    f"{name!r} is an option of Whisper, and this is {CtcModel.described_as}. "
                    f"Leave it out, or use a Whisper model. This one takes {', '.join(_OPTIONS)}."
                )

    def _transcribe(self, recording: Recording, options: SpeechOptions) -> Iterator[dict[str, Any]]:
        """A chunk for each window, and a last one with the whole result."""
        text, segments, position = "", list[Segment](), 0.0
        with contextlib.closing(limited(recording, options.max_duration)) as blocks:
            for window in windows(blocks, WINDOW, offset=recording.offset, whole_clips=True):
                cancellation.check()
                words = self._reader.words(window)
                sentences = sentences_of(words) if options.timestamps else [words] * bool(words)
                new = [segment_of_words(each, timed=options.timestamps == "word") for each in sentences]
                delta = text_of(words) if text else text_of(words).lstrip()
                text += delta
                segments += new
                if window.end > position:
                    position = window.end
                    yield {
                        "delta": delta,
                        "text": text,
                        "position": position,
                        "segments": new,
                        "duration": recording.duration,
                    }
        yield {
            "delta": "",
            "text": text,
            "position": position,
            "language": None,
            "duration": position,
            "segments": segments,
        }


def _is_wide(piece: str) -> bool:
    """Chinese and Japanese have no spaces, so each of their characters is a word. Korean has them."""
    return unicodedata.east_asian_width(piece[0]) == "W" and "HANGUL" not in unicodedata.name(piece[0], "")

"""question-answering: the span of a context, of any length, that answers a question."""

from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from modelyard.config import Options
from modelyard.errors import InputError
from modelyard.graphs.graph import Array
from modelyard.models import SpanFinder
from modelyard.pipelines.checks import Check
from modelyard.pipelines.headed import HeadedPipeline, Reading, as_text, fields_of, trimmed
from modelyard.pipelines.reference import Reference
from modelyard.pipelines.scoring import scores_of
from modelyard.preprocessors import Encoding
from modelyard.registry import has_head, register_task
from modelyard.tasks import Inputs, OutputKeys, Tasks

FIELDS = ("question", "context")
_USUAL_WINDOW, _USUAL_OVERLAP = 384, 128


class Answer(TypedDict):
    text: str
    start: int
    end: int
    score: float


class QuestionAnsweringOptions(Options):
    question: str | None = None
    context: str | None = None
    """With either of these, an input is just the other's text."""

    top_k: int | None = Field(None, ge=1, le=100)
    max_answer_len: PositiveInt = 15
    max_seq_len: PositiveInt | None = None
    doc_stride: NonNegativeInt | None = None
    handle_impossible_answer: bool = False
    align_to_words: bool = True


@register_task(
    Tasks.question_answering,
    default_model="distilbert/distilbert-base-cased-distilled-squad",
    input=Inputs.TEXT,
    fields=FIELDS,
    result_keys=(OutputKeys.TEXT, "start", "end", "score"),
    recognises=has_head("ForQuestionAnswering"),
    keywords=("qa", "question", "squad"),
)
class QuestionAnsweringPipeline(HeadedPipeline):
    Options = QuestionAnsweringOptions
    model_protocol = SpanFinder
    batch_size = 8

    def __call__(self, inputs: Any = None, context: Any = None, **options: Any) -> Any:
        """transformers' forms work too: `pipe(question, context)`, by position or by name, also with two lists."""
        if inputs is None:
            inputs, context = (options.pop("question"), context) if "question" in options else (context, None)
        if isinstance(inputs, list) and isinstance(context, list) and len(inputs) == len(context):
            inputs, context = list(zip(inputs, context, strict=True)), None
        return super().__call__(inputs, **options, **({} if context is None else {"context": context}))

    def preprocess(self, inputs: Any, options: QuestionAnsweringOptions) -> Reading:
        inputs, given = self._prepared(inputs), [options.question, options.context]
        if given == [None, None]:
            given = fields_of(inputs, *FIELDS)
        elif None in given:
            given = [inputs if text is None else text for text in given]
        else:
            raise InputError("The options give both the question and the context, so the input would go unread.")
        question, context = map(as_text, given, ("the question", "the context"))
        if not (question.strip() and context.strip()):
            raise InputError(f"The {'context' if question.strip() else 'question'} is empty.")
        limit = self._fit.limit(options.max_seq_len or min(self._fit.limit(None), _USUAL_WINDOW), "max_seq_len")
        overlap = min(limit // 2, _USUAL_OVERLAP) if options.doc_stride is None else options.doc_stride
        return Reading(self.tokenizer.windows(question, context, max_tokens=limit, overlap=overlap), context)

    def postprocess(self, outputs: Reading, options: QuestionAnsweringOptions) -> dict[str, Any]:
        """Spans with the same text are one answer, whose score is the sum of theirs."""
        answers, none, count = dict[str, Answer](), 1.0, options.top_k or 1
        for window, logits in zip(outputs.encodings, outputs.logits, strict=True):
            starts, ends = self._probabilities(window, logits)
            none = min(none, float(starts[0] * ends[0]))
            spans = _best_spans(window, starts, ends, 2 * count + 10 if options.align_to_words else count, options)
            for first, last, score in spans:
                start, end = trimmed(
                    outputs.text, *_characters(window, first, last, whole_words=options.align_to_words)
                )
                text = outputs.text[start:end]
                answers.setdefault(text.lower(), Answer(text=text, start=start, end=end, score=0))["score"] += score
        found = list(answers.values())
        if options.handle_impossible_answer or not found:
            found.append(Answer(text="", start=0, end=0, score=none))
        best = sorted(found, key=lambda answer: -answer["score"])[:count]
        return {**best[0], "truncated": False, **({"answers": best} if options.top_k else {})}

    def reference_checks(self, reference: Reference) -> Iterator[Check]:
        """transformers has no such pipeline, so the best span's score is computed here from its model's logits."""
        question, context = "When is it?", reference.texts[0][:60]
        model, encoded = (
            reference.load("AutoModelForQuestionAnswering"),
            reference.tokenizer(question, context, return_tensors="pt"),
        )
        with reference.running():
            outputs = model(**encoded)
        allowed = [place for place, text in enumerate(encoded.sequence_ids()) if text == 1 or not place]
        start, end = (logits[0, allowed].softmax(0)[1:] for logits in (outputs.start_logits, outputs.end_logits))
        usual = {**QuestionAnsweringOptions(max_answer_len=999, align_to_words=False).model_dump(), "on_error": "raise"}
        theirs = start.outer(end).triu().max().numpy()[None]
        yield reference.compare(
            "best answer", lambda: [np.array([self((question, context), **usual)["score"]])], [theirs]
        )

    def _probabilities(self, window: Encoding, logits: Array) -> Array:
        """Of starting and of ending at each token: over the context, and the CLS token that stands for no answer."""
        cls = self.tokenizer.id_of("cls_token")
        allowed = [sequence == 1 or id == cls for id, sequence in zip(window.ids, window.sequence_ids, strict=True)]
        return scores_of(np.where(allowed, logits.T, -10_000), "softmax")


def _best_spans(
    window: Encoding, starts: Array, ends: Array, count: int, options: QuestionAnsweringOptions
) -> Iterator[tuple[int, int, float]]:
    """The first token, the last token and the score of the likeliest spans of the context."""
    context = np.flatnonzero([sequence == 1 for sequence in window.sequence_ids])
    firsts = context.repeat(width := min(options.max_answer_len, len(context)))
    lasts = firsts + np.tile(np.arange(width), len(context))
    inside = lasts <= context.max(initial=0)
    firsts, lasts = firsts[inside], lasts[inside]
    scores = starts[firsts] * ends[lasts]
    best = np.argsort(-scores, kind="stable")[:count]
    return zip(firsts[best].tolist(), lasts[best].tolist(), scores[best].tolist(), strict=True)


def _characters(window: Encoding, first: int, last: int, *, whole_words: bool) -> tuple[int, int]:
    def same_word(place: int, other: int) -> bool:
        inside = 0 <= other < len(window) and window.sequence_ids[other] == 1
        return whole_words and inside and window.word_ids[other] == window.word_ids[place]

    while same_word(first, first - 1):
        first -= 1
    while same_word(last, last + 1):
        last += 1
    return window.offsets[first][0], window.offsets[last][1]

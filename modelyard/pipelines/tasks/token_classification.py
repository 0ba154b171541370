"""token-classification: the entities in a text of any length."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from modelyard.config import Options
from modelyard.graphs.graph import Array
from modelyard.models import TokenClassifier
from modelyard.pipelines.checks import Check
from modelyard.pipelines.headed import HeadedPipeline, Reading, trimmed
from modelyard.pipelines.reference import Reference
from modelyard.pipelines.scoring import check_labels, scores_of
from modelyard.preprocessors import Encoding
from modelyard.registry import has_head, register_task
from modelyard.tasks import Inputs, OutputKeys, Tasks

Strategy = Literal["none", "simple", "first", "max", "average"]


class Entity(TypedDict):
    type: str
    start: int
    end: int
    span: str
    prob: float


class Entities(TypedDict):
    output: list[Entity]
    truncated: bool


class TokenClassificationOptions(Options):
    aggregation_strategy: Strategy | None = None
    """Unset, it is "first" where the tokenizer marks the pieces of a word, and otherwise "simple"."""

    ignore_labels: tuple[str, ...] = ("O",)
    stride: NonNegativeInt | None = None
    max_input_tokens: PositiveInt | None = None


class _Tagged(NamedTuple):
    """A token, a word or an entity."""

    label: str
    start: int
    end: int
    score: float


@register_task(
    Tasks.token_classification,
    aliases=("ner", "named-entity-recognition"),
    default_model="dslim/bert-base-NER",
    input=Inputs.TEXT,
    result_keys=(OutputKeys.OUTPUT,),
    recognises=has_head("ForTokenClassification"),
    keywords=("entit", "tagging", "part-of-speech"),
)
class TokenClassificationPipeline(HeadedPipeline):
    Options = TokenClassificationOptions
    model_protocol = TokenClassifier

    def preprocess(self, inputs: Any, options: TokenClassificationOptions) -> Reading:
        text, limit = self._text_of(inputs), self._fit.limit(options.max_input_tokens)
        overlap = min(limit // 4, 128) if options.stride is None else options.stride
        return Reading(self.tokenizer.windows(text, max_tokens=limit, overlap=overlap), text)

    def postprocess(self, outputs: Reading, options: TokenClassificationOptions) -> Entities:
        strategy, text, found = self._strategy(options.aggregation_strategy), outputs.text, list[_Tagged]()
        for window, logits in zip(outputs.encodings, outputs.logits, strict=True):
            check_labels(self.labels, logits)
            tagged = self._tag(text, window, scores_of(logits, "softmax"), strategy)
            entities = tagged if strategy == "none" else _grouped(tagged)
            found += [entity for entity in entities if entity.label not in options.ignore_labels]
        kept = _without_overlaps(found) if len(outputs.encodings) > 1 else found
        spans = [(each, *trimmed(text, each.start, each.end)) for each in kept]
        output = [Entity(type=each.label, start=a, end=b, span=text[a:b], prob=each.score) for each, a, b in spans]
        return {"output": output, "truncated": False}

    def reference_checks(self, reference: Reference) -> Iterator[Check]:
        """Without aggregation there is a score for every token, whatever the precision makes of close calls."""
        limit = self._fit.limit(None)
        texts = [text for text in reference.texts if len(self.tokenizer.encoding(text)) <= limit]
        options = {"aggregation_strategy": "none", "ignore_labels": []}
        theirs = reference.pipeline("token-classification", "AutoModelForTokenClassification", texts, **options)
        ours = functools.partial(self, texts, max_input_tokens=limit, on_error="raise", **options)
        yield Check.equal(
            "token offsets",
            lambda: [[(token["start"], token["end"]) for token in result["output"]] for result in ours()],
            [
                [trimmed(text, each["start"], each["end"]) for each in found]
                for text, found in zip(texts, theirs, strict=True)
            ],
        )
        yield reference.compare(
            "token scores",
            lambda: [np.array([token["prob"] for result in ours() for token in result["output"]])],
            [np.array([token["score"] for result in theirs for token in result])],
        )

    def _strategy(self, asked: Strategy | None) -> Strategy:
        return asked or ("first" if self.tokenizer.subword_prefix else "simple")

    def _tag(self, text: str, window: Encoding, scores: Array, strategy: Strategy) -> list[_Tagged]:
        """A label for each token or, under the strategies that choose among a word's pieces, for each word."""
        words: list[list[int]] = []
        for place, sequence in enumerate(window.sequence_ids):
            if sequence is None:
                continue
            if words and strategy not in ("none", "simple") and self._continues_word(text, window, place):
                words[-1].append(place)
            else:
                words.append([place])
        if strategy == "average":
            chosen = np.array([scores[word].mean(axis=0) for word in words]).reshape(-1, len(self.labels))
        else:
            peaks = scores.max(axis=1).tolist()
            chosen = scores[[max(word, key=peaks.__getitem__) if strategy == "max" else word[0] for word in words]]
        return [
            _Tagged(self.labels[best], window.offsets[word[0]][0], window.offsets[word[-1]][1], score)
            for word, best, score in zip(
                words, chosen.argmax(axis=1).tolist(), chosen.max(axis=1).tolist(), strict=True
            )
        ]

    def _continues_word(self, text: str, window: Encoding, place: int) -> bool:
        if prefix := self.tokenizer.subword_prefix:
            return bool(self.tokenizer.piece(window.ids[place]).startswith(prefix))
        start = window.offsets[place][0]
        known = window.ids[place] != self.tokenizer.id_of("unk_token")
        return known and start > 0 and " " not in text[start - 1 : start + 1]


def _grouped(tagged: Iterable[_Tagged]) -> Iterator[_Tagged]:
    """Join neighbours of one type. B- begins an entity, E- or L- ends one, and S- or U- is a whole one."""
    groups: list[tuple[str, list[_Tagged]]] = []
    closed = True
    for each in tagged:
        mark, kind = (each.label[0], each.label[2:]) if re.match("[BIELSU]-.", each.label) else ("I", each.label)
        if closed or mark in "BSU" or kind != groups[-1][0]:
            groups.append((kind, []))
        groups[-1][1].append(each)
        closed = mark in "ELSU"
    for kind, parts in groups:
        yield _Tagged(kind, parts[0].start, parts[-1].end, sum(part.score for part in parts) / len(parts))


def _without_overlaps(entities: Iterable[_Tagged]) -> list[_Tagged]:
    """Where two windows found entities in one place, the longer counts, and of equals the likelier."""
    kept: list[_Tagged] = []
    for entity in sorted(entities, key=lambda entity: entity.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each.end - each.start, each.score))
        else:
            kept.append(entity)
    return kept

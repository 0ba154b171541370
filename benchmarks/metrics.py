"""Figures computed from the engines' replies."""

import re
from collections.abc import Sequence

import numpy as np

from benchmarks.engines import Entity


def agreement(reference: Sequence[object], sequences: Sequence[object]) -> str:
    same = sum(expected == actual for expected, actual in zip(reference, sequences, strict=True))
    return f"{same} of {len(reference)}"


def share_alike(reference: Sequence[object], labels: Sequence[object]) -> float:
    return sum(expected == actual for expected, actual in zip(reference, labels, strict=True)) / len(reference)


def shared_entities(reference: Sequence[list[Entity]], found: Sequence[list[Entity]]) -> float:
    """Of the entities that either side found, the share that both did, with one type and span."""
    a, b = ({(text, entity) for text, each in enumerate(side) for entity in each} for side in (reference, found))
    return len(a & b) / len(a | b)


def word_labels(texts: Sequence[str], found: Sequence[list[Entity]]) -> list[str | None]:
    """For each word, the type of the entity in which it starts."""
    return [
        next((entity.type for entity in entities if entity.start <= word.start() < entity.end), None)
        for text, entities in zip(texts, found, strict=True)
        for word in re.finditer(r"\w+", text)
    ]


def word_error_rate(references: Sequence[list[str]], transcripts: Sequence[list[str]]) -> float:
    """Words replaced, dropped or added, for every hundred of the references."""
    errors = sum(edit_distance(*pair) for pair in zip(references, transcripts, strict=True))
    return 100 * errors / sum(map(len, references))


def edit_distance(a: list[str], b: list[str]) -> int:
    row = list(range(len(b) + 1))
    for word in a:
        above, row = row, [row[0] + 1]
        for column, other in enumerate(b):
            row.append(min(above[column] + (word != other), above[column + 1] + 1, row[-1] + 1))
    return row[-1]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def kl_divergence(log_p: np.ndarray, log_q: np.ndarray) -> float:
    """KL(p || q) in nats, averaged over positions. Both are [positions, vocabulary]."""
    return float((np.exp(log_p) * (log_p - log_q)).sum(axis=-1).mean())


def cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The cosine of each row of `a` to the same row of `b`."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def spearman(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.corrcoef(_ranks(a), _ranks(b))[0, 1])


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ranks from 1, with ties sharing their mean."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[groups]

"""Figures computed from the engines' replies."""

from collections.abc import Sequence

import numpy as np


def agreement(reference: Sequence[list[int]], sequences: Sequence[list[int]]) -> str:
    same = sum(expected == actual for expected, actual in zip(reference, sequences, strict=True))
    return f"{same} of {len(reference)}"


def word_error_rate(references: Sequence[list[str]], transcripts: Sequence[list[str]]) -> float:
    """Words replaced, dropped or added, for every hundred of the references."""
    errors = sum(_edit_distance(*pair) for pair in zip(references, transcripts, strict=True))
    return 100 * errors / sum(map(len, references))


def _edit_distance(a: list[str], b: list[str]) -> int:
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

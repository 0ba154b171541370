"""What changes the scores of the next token: the engine's rules and `TimestampRule`, as graph nodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from modelyard.pipelines.tasks.speech.controls import Controls
from modelyard.pipelines.tasks.speech.single_file.script import Term


class Rules(NamedTuple):
    """Single values have the shape [1]."""

    min_length: Term
    repetition_penalty: Term
    forbidden: Term  # [vocabulary] booleans
    forbidden_first: Term
    timestamps: Term

    def apply(self, scores: Term, tokens: Term, written: Term, controls: Controls, size: int) -> Term:
        """`scores` is [beams, `size`], and `tokens` is [beams, length], of which the last are `written`."""
        s, penalty = scores.script, self.repetition_penalty

        def penalised() -> Term:
            seen = s.op("GatherElements", scores, tokens, axis=1)
            return s.op("ScatterElements", scores, tokens, s.where(seen < 0.0, seen * penalty, seen / penalty), axis=1)

        ids = s.constant(np.arange(size))
        early = s.constant(among([controls.end], size)) & (tokens.size(1) < self.min_length)
        forbidden = self.forbidden | (self.forbidden_first & written.equals(0)) | early
        allowed = s.branch(~penalty.equals(1.0), penalised, scores) + s.where(forbidden, -np.inf, 0.0)
        return s.branch(self.timestamps, lambda: _timed(allowed, tokens, written, controls, ids), allowed)


def among(ids: Sequence[int], size: int) -> np.typing.NDArray[np.bool_]:
    return np.isin(np.arange(size), ids)


def _timed(scores: Term, tokens: Term, written: Term, controls: Controls, ids: Term) -> Term:
    s, first = scores.script, controls.first_time
    own = tokens.cut(tokens.size(1) - written, axis=1).pad(2, 0, first, axis=1)
    latest = s.op("ReduceMax", own, [1])
    last, before = (own.take([place], axis=1) >= first for place in (-1, -2))
    begun, is_time = written > 0, ids >= first
    late = ids > first + controls.latest_start if controls.latest_start is not None else ids < 0
    forbidden = (
        ids.equals(controls.no_times)
        | (~begun & (~is_time | late))
        | (begun & ~last & is_time & (ids <= latest))
        | (begun & last & before & is_time)  # a segment has opened
        | (begun & last & ~before & ((ids < controls.end) | (is_time & (ids < latest))))  # one has closed
    )
    scores = s.where(forbidden, -np.inf, scores)
    together = s.op("ReduceLogSumExp", scores.cut(first, axis=1), [1])
    return s.where((together > s.op("ReduceMax", scores.cut(0, first, axis=1), [1])) & ~is_time, -np.inf, scores)

"""The graph's middle part: the engine's beam search as a `Loop`, around the model's own decoder graph."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from modelyard.pipelines.tasks.speech.attempts import Controls
from modelyard.pipelines.tasks.speech.single_file.script import Term


class Rules(NamedTuple):
    """The engine's rules and `TimestampRule`, as graph nodes. Single values have the shape [1]."""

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
    s, first, stop = scores.script, controls.times.start, controls.times.stop
    own = tokens.cut(tokens.size(1) - written, axis=1).pad(2, 0, first, axis=1)
    own = s.where(own < stop, own, 0)  # an added word is text like any other
    latest = s.op("ReduceMax", own, [1])
    last, before = (own.take([place], axis=1) >= first for place in (-1, -2))
    begun, is_time, is_text = written > 0, (ids >= first) & (ids < stop), (ids < controls.end) | (ids >= stop)
    late = ids > first + controls.latest_start if controls.latest_start is not None else ids < 0
    forbidden = (
        ids.equals(controls.no_times)
        | (~begun & (~is_time | late))
        | (begun & ~last & is_time & (ids <= latest))
        | (begun & last & before & is_time)  # a segment has opened
        | (begun & last & ~before & (is_text | (is_time & (ids < latest))))  # one has closed
    )
    scores = s.where(forbidden, -np.inf, scores)
    together = s.op("ReduceLogSumExp", scores.cut(first, stop, axis=1), [1])
    best_other = s.op("ReduceMax", s.where(is_time, -np.inf, scores), [1])
    return s.where((together > best_other) & ~is_time, -np.inf, scores)


class Search(NamedTuple):
    """Single values have the shape [1]."""

    prompt: Term  # [1, length]
    max_length: Term
    width: Term
    length_penalty: Term
    rules: Rules

    def run(self, decoder: onnx.ModelProto, memory: Mapping[str, Term], controls: Controls, size: int) -> list[Term]:
        """The tokens after the prompt, [width, room], padded with the end token; and their scores, best first."""
        s, width, end = self.prompt.script, self.width, controls.end
        room, greedy = self.max_length - self.prompt.size(1), width.equals(1)
        caches = {port.name: _empty(port) for port in decoder.graph.input if port.name.startswith("past.")}

        def step(turn: Term, tokens: Term, totals: Term, best: Term, best_scores: Term, *past: Term) -> list[Term]:
            written = turn.reshape(1)
            cached = s.where(written > 0, tokens.size(1) - 1, 0)
            outputs = s.include(decoder, {**memory, **dict(zip(caches, past, strict=True)), **_feeds(tokens, cached)})
            # As in transformers, greedy search applies its rules to logits, and beams theirs to log-probabilities.
            scores = s.branch(~greedy, lambda: s.op("LogSoftmax", outputs["logits"]), outputs["logits"])
            scores = self.rules.apply(scores, tokens, written, controls, size) + totals.reshape(-1, 1)

            # Twice the width, so that the beam stays full even if each one's end token is among them.
            totals, places = s.ops("TopK", 2, scores.reshape(-1), width * 2)
            parents, chosen = places / size, places % size
            tokens = s.join(tokens.take(parents), chosen.reshape(-1, 1), axis=1)
            ends = chosen.equals(end) | (written + 1 >= room)

            ranks = totals / (written + 1).cast(np.float32) ** self.length_penalty
            ranks = s.where(ends & (totals > -np.inf), ranks, -np.inf).cut(0, width)
            ended = tokens.cut(0, width).cut(self.prompt.size(1), axis=1).pad(0, room - written - 1, end, axis=1)
            best_scores, order = s.ops("TopK", 2, s.join(best_scores, ranks), width)
            best = s.join(best, ended).take(order)

            open_ended = ~ends & (totals > -np.inf)
            live = s.range(width * 2).keep(open_ended).cut(0, width)
            going = open_ended.any() & best_scores.equals(-np.inf).any()
            present = [outputs[name.replace("past", "present")].take(parents.take(live)) for name in caches]
            return [going, tokens.take(live), s.where(greedy, 0.0, totals.take(live)), best, best_scores, *present]

        nothing = s.op("Expand", end, s.join(width, room)), s.op("Expand", -np.inf, width)
        return s.loop(room, step, self.prompt, [0.0], *nothing, *caches.values())[2:4]


def _feeds(tokens: Term, cached: Term) -> dict[str, Term]:
    """The decoder's inputs, for rows that share one source and have their first tokens `cached`."""
    counts: dict[str, Any] = {
        "past_lengths": cached,
        "input_lengths": tokens.size(1) - cached,
        "logit_counts": [1],
        "source_indices": [0],
    }
    feeds = {name: tokens.script.op("Expand", count, tokens.size(0)).cast(np.int32) for name, count in counts.items()}
    return {**feeds, "input_ids": tokens.cut(cached, axis=1)}


def _empty(port: onnx.ValueInfoProto) -> np.typing.NDArray[np.float32]:
    _, heads, _, size = (axis.dim_value for axis in port.type.tensor_type.shape.dim)
    return np.zeros((1, heads, 0, size), np.float32)

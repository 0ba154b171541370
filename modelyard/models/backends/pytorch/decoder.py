"""Runs a transformers model for the engine. Each request has a cache of its own, and requests run in turn."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from modelyard.generation.decoder import Feed, Logits
from modelyard.models.backends.pytorch.library import blamed, import_transformers
from modelyard.models.backends.pytorch.placement import import_torch

_STATE_IN_LAYERS = ("recurrent_gemma",)  # one request would inherit another's, so each step starts afresh


@dataclass(eq=False)
class Past:
    """What sequences that were forked from one another share: a cache with a row for each."""

    encoded: Any  # the encoder's outputs, if there is one
    cache: Any = None
    rows: int = 0
    length: int = 0


@dataclass(eq=False)
class Line:
    """A sequence. It keeps all its tokens, so that a cache that cannot follow it can be computed again."""

    past: Past
    row: int = 0
    tokens: list[int] = field(default_factory=list)
    cached: int = 0  # how many of them `past` holds


class TorchDecoder:
    """Forks and rewinds are only noted. The next step brings the cache into line with them."""

    def __init__(self, module: Any) -> None:
        self._torch, self._transformers = import_torch(), import_transformers()
        self._module = module
        self._parameters = inspect.signature(module.forward).parameters
        self._failure = f"{type(module).__name__} failed"

    def open(self, contexts: Sequence[Any]) -> list[Line]:
        return [Line(Past(None if source is None else self._encode(source))) for source in contexts]

    def fork(self, slot: Line) -> Line:
        return Line(slot.past, slot.row, list(slot.tokens), slot.cached)

    def rewind(self, slot: Line, count: int) -> None:
        del slot.tokens[len(slot.tokens) - count :]
        slot.cached = min(slot.cached, len(slot.tokens))

    def release(self, slot: Line) -> None:
        slot.past = Past(None)  # a finished request may be kept for long, and its slots with it

    def reset(self) -> None:
        """Nothing is held but by the slots."""

    def step(self, feeds: Sequence[Feed]) -> Logits:
        batches: dict[tuple[Past, int, int, int], list[Line]] = defaultdict(list)
        for feed in feeds:
            line = feed.slot
            line.tokens += feed.tokens
            if feed.logit_count:  # a prompt waits until it is whole: not every architecture takes one in parts
                batches[line.past, line.cached, len(line.tokens), feed.logit_count].append(line)
        logits: dict[Line, Logits] = {}
        with blamed(self._failure), self._torch.inference_mode():
            for (*_, count), lines in batches.items():
                logits.update(zip(lines, self._run(lines, count), strict=True))
        wanted = [logits[feed.slot] for feed in feeds if feed.logit_count]
        return np.concatenate(wanted) if wanted else np.empty((0, 0), np.float32)

    def _encode(self, source: Sequence[int]) -> Any:
        with blamed(self._failure), self._torch.inference_mode():
            ids = self._tensor([source])
            return self._module.get_encoder()(input_ids=ids, attention_mask=ids.new_ones(ids.shape), return_dict=True)

    def _run(self, lines: list[Line], count: int) -> Logits:
        """The last `count` logits of sequences of one past and one length: [sequences, count, vocabulary]."""
        ids, encoded = self._tensor([line.tokens for line in lines]), lines[0].past.encoded
        rows, length = ids.shape
        cache = self._take_cache(lines)
        inputs = {"attention_mask": ids.new_ones(rows, length)}
        if encoded is not None:
            states = encoded[0].expand(rows, -1, -1)
            inputs["attention_mask"] = ids.new_ones(states.shape[:2])
            inputs["encoder_outputs"] = type(encoded)(last_hidden_state=states)
        elif "position_ids" in self._parameters:
            inputs["position_ids"] = self._tensor([range(length)] * rows)
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = count
        inputs = self._module.prepare_inputs_for_generation(
            ids,
            next_sequence_length=None if cache is None else length - lines[0].cached,
            is_first_iteration=cache is None,
            cache=cache,
            use_cache=True,
            **inputs,
        )
        outputs = self._module(**inputs, return_dict=True)

        cache = None if self._module.config.model_type in _STATE_IN_LAYERS else outputs.get("cache")
        past = Past(encoded, cache, rows, length)
        for row, line in enumerate(lines):
            line.past, line.row, line.cached = past, row, length
        logits: Logits = outputs.logits[:, -count:].float().cpu().numpy()
        return logits

    def _take_cache(self, lines: list[Line]) -> Any:
        """The cache with just these rows and their tokens, or None if they must start again. A step changes it."""
        line, past = lines[0], lines[0].past
        cache, past.cache = past.cache, None
        if line.cached < past.length or len(line.tokens) > line.cached + 1:
            if not self._holds_every_token(cache):  # windows and recurrent states only go forward, a token at a time
                return None
            cache.crop(line.cached - past.length)
        if (rows := [line.row for line in lines]) != list(range(past.rows)):
            if not isinstance(cache, self._transformers.Cache):
                return None
            cache.reorder_cache(self._tensor(rows))
        return cache

    def _holds_every_token(self, cache: Any) -> bool:
        cache, library = getattr(cache, "self_attention_cache", cache), self._transformers
        return type(cache) is library.DynamicCache and all(type(each) is library.DynamicLayer for each in cache.layers)

    def _tensor(self, values: Any) -> Any:
        return self._torch.tensor(np.array(values, np.int64), device=self._module.device)

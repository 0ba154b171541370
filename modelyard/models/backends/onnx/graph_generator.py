"""The base of generators that run on graphs: their cache's budget, prefix cache and draft model."""

import os
import weakref
from typing import Any, ClassVar

import numpy as np

from modelyard.config.loading import draft_section
from modelyard.errors import ConfigError, ModelyardError, blaming
from modelyard.generation import Engine
from modelyard.generation.draft_model import DraftModel
from modelyard.generation.prefixes import Prefixes
from modelyard.graphs import Value
from modelyard.models.backends.onnx.graph_decoder import GraphDecoder
from modelyard.models.backends.onnx.graph_model import GraphModel
from modelyard.models.backends.onnx.paged_decoder import PagedDecoder
from modelyard.models.protocols import Generator
from modelyard.registry import known_keys
from modelyard.runtime.resources import cache_budget

PREFIX_CACHE_MB = 256
_MOST_PADDING = 512  # unused tokens, by which the vocabularies of one family's models differ


class GraphGenerator(Generator, GraphModel):
    fp32_on_cuda = False
    generation_keys: ClassVar[tuple[str, ...]] = ("attention_cache_mb",)

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device=device, **options)
        self.vocabulary_size = self.sessions["decoder"].outputs["logits"].shape[-1]
        asked, weights = self._options.attention_cache_mb, sum(map(self._graph_size, self.graph_names))
        self._budget = cache_budget(self._device, weights) if asked is None else int(asked * 10**6)
        self.start_engine()

    @property
    def max_positions(self) -> int:
        return int(self.settings.max_position_embeddings)

    def new_decoder(self) -> GraphDecoder | PagedDecoder:
        raise NotImplementedError

    def new_engine(self) -> Engine:
        decoder = self.new_decoder()
        if not decoder.longest_rewind:
            for key in ("draft_model", "prefix_cache_mb"):
                if getattr(self._options, key):
                    raise ConfigError(f"{type(self).__name__} keeps a state that cannot go back, so drop '{key}'.")
            return Engine(decoder, room=decoder)
        return Engine(decoder, self._prefixes(decoder), self._drafts(), room=decoder)

    def _prefixes(self, decoder: GraphDecoder | PagedDecoder) -> Prefixes | None:
        asked = self._options.prefix_cache_mb
        megabytes = PREFIX_CACHE_MB if asked is None else asked
        if not megabytes or "prefix_cache_mb" not in self.generation_keys:
            return None
        prefixes = Prefixes(decoder, megabytes * 10**6)
        if isinstance(decoder, PagedDecoder):
            decoder.prefixes = weakref.proxy(prefixes)  # a cycle would keep the memory after the model is closed
        return prefixes

    def _drafts(self) -> DraftModel | None:
        if (asked := self._options.draft_model) is None:
            return None
        inherited = self._options.model_dump(
            include={"threads", "kernels", "attention_cache_mb"}, exclude_defaults=True
        )
        section = {**inherited, "device": self.device, "backend": "onnx", **draft_section(asked, "model")}
        with blaming("draft_model", kinds=(ModelyardError,)):
            if source := section.pop("source", None):
                draft = GraphGenerator.from_pretrained(source, **section)
            else:
                draft = type(self)(self.model_dir, **section)
            if draft.generation_keys != self.generation_keys:
                raise ConfigError(f"a {type(draft).__name__} cannot draft for a {type(self).__name__}.")
            sizes = draft.vocabulary_size, self.vocabulary_size
            if max(sizes) - min(sizes) > _MOST_PADDING:
                raise ConfigError("it has {:,} tokens, and the model {:,}. They must share a tokenizer.".format(*sizes))
            if not (decoder := draft.new_decoder()).longest_rewind:
                raise ConfigError(f"a {type(draft).__name__} keeps a state that cannot go back, so it cannot draft.")
        cost = draft._graph_size("decoder") / self._graph_size("decoder")
        return DraftModel(decoder, cost, draft.max_positions, min(sizes), decoder)


def output_logits(logits: Value) -> None:
    logits.graph.output("logits", logits.cast(np.float32), ["wanted", logits.width or "vocabulary"])

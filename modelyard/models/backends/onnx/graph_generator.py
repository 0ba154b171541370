"""What models that generate share: an engine, and the checkpoint's generation settings."""

import os
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from modelyard.config.loading import draft_section
from modelyard.errors import ConfigError, InputError, ModelyardError, PipelineError, blaming
from modelyard.files import read_settings
from modelyard.generation import Engine, Feed, GenerationOptions
from modelyard.generation.decoder import Logits, Slot
from modelyard.generation.draft_model import DraftModel
from modelyard.generation.prefixes import Prefixes
from modelyard.graphs import Value
from modelyard.hub import Repository
from modelyard.models.backends.onnx.graph_decoder import GraphDecoder
from modelyard.models.backends.onnx.graph_model import GraphModel
from modelyard.models.backends.onnx.paged_decoder import PagedDecoder
from modelyard.models.source import CONFIG_NAME
from modelyard.runtime.memory import cache_budget
from modelyard.runtime.session import Session

GENERATION_CONFIG_NAME = "generation_config.json"
PREFIX_CACHE_MB = 256
_MOST_PADDING = 512  # unused tokens, by which the vocabularies of one family's models differ


class GeneratingModel(GraphModel):
    fp32_on_cuda = False
    generation_keys: ClassVar[tuple[str, ...]] = ("attention_cache_mb",)

    own_generation_keys: ClassVar[tuple[str, ...]] = ()
    """Generation settings of the checkpoint that the task applies by itself."""

    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device=device, **options)
        # Older checkpoints keep their generation settings in config.json.
        path = self._folder / GENERATION_CONFIG_NAME
        self.generation_config = read_settings(path, optional=True) or self.checkpoint_config
        origin = path if path.exists() else self._folder / CONFIG_NAME
        common = {key: value for key, value in self.generation_config.items() if key not in self.own_generation_keys}
        self.generation_defaults = GenerationOptions.of_checkpoint(common, str(origin))
        self.vocabulary_size: int = self.sessions["decoder"].outputs["logits"].shape[-1]
        asked, weights = self._options.attention_cache_mb, sum(map(self._graph_size, self.graph_names))
        self._budget = cache_budget(self._device, weights) if asked is None else int(asked * 10**6)
        decoder = self._new_decoder()
        self.engine = Engine(decoder, self._prefixes(decoder), self._drafts(), room=decoder)

    @property
    def max_positions(self) -> int:
        """The longest sequence that the decoder takes, prompt and continuation together."""
        return int(self.settings.max_position_embeddings)

    @classmethod
    def side_files(cls, repository: Repository) -> list[str]:
        return [*super().side_files(repository), GENERATION_CONFIG_NAME]

    def logits(self, token_ids: Sequence[int], source: Any = None, *, step: int | None = None) -> Logits:
        """The logits after each token of one sequence: [tokens, vocabulary]. `source` is its context, if any.

        With `step`, that many tokens are fed at a time.
        """
        return self.batch_logits([token_ids], [source], step)[0]

    def batch_logits(
        self, rows: Sequence[Sequence[int]], sources: Sequence[Any], step: int | None = None
    ) -> list[Logits]:
        """`logits` for several sequences in one batch, apart from the engine's."""
        for row in rows:
            if not 0 < len(row) <= self.max_positions:
                raise InputError(f"There are {len(row):,} tokens, and the model takes 1 to {self.max_positions:,}.")
        decoder = self._new_decoder()
        slots: list[Slot] = decoder.open(sources)
        longest = max(map(len, rows))
        parts: dict[Slot, list[Logits]] = {slot: [] for slot in slots}
        for start in range(0, longest, step := step or longest):
            chunks = {slot: row[start : start + step] for slot, row in zip(slots, rows, strict=True) if row[start:]}
            logits = decoder.step([Feed(slot, chunk, len(chunk)) for slot, chunk in chunks.items()])
            for slot, chunk in chunks.items():
                parts[slot].append(logits[: len(chunk)])
                logits = logits[len(chunk) :]
                if slot.length == len(rows[slots.index(slot)]):
                    decoder.release(slot)
        return [np.concatenate(parts[slot]) for slot in slots]

    def close(self) -> None:
        self.engine.close()
        super().close()

    def _session(self, name: str) -> Session:
        if not (session := self.sessions.get(name)):
            raise PipelineError("The model is closed.")
        return session

    def _new_decoder(self) -> GraphDecoder | PagedDecoder:
        raise NotImplementedError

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
                draft = GeneratingModel.from_pretrained(source, **section)
            else:
                draft = type(self)(self.model_dir, **section)
            if draft.generation_keys != self.generation_keys:
                raise ConfigError(f"a {type(draft).__name__} cannot draft for a {type(self).__name__}.")
            sizes = draft.vocabulary_size, self.vocabulary_size
            if max(sizes) - min(sizes) > _MOST_PADDING:
                raise ConfigError("it has {:,} tokens, and the model {:,}. They must share a tokenizer.".format(*sizes))
        cost = draft._graph_size("decoder") / self._graph_size("decoder")
        decoder = draft._new_decoder()
        return DraftModel(decoder, cost, draft.max_positions, min(sizes), decoder)


def output_logits(logits: Value) -> None:
    logits.graph.output("logits", logits.cast(np.float32), ["wanted", logits.width or "vocabulary"])

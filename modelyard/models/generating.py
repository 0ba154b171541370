"""What models that generate share: an engine, and the checkpoint's generation settings."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from modelyard.errors import InputError, PipelineError
from modelyard.files import read_settings
from modelyard.generation import Decoder, Engine, Feed, GenerationOptions
from modelyard.generation.decoder import Logits
from modelyard.graphs import Value
from modelyard.hub import Repository
from modelyard.models.graph_model import GraphModel
from modelyard.models.lookup import CONFIG_NAME
from modelyard.runtime.session import Session

GENERATION_CONFIG_NAME = "generation_config.json"


class GeneratingModel(GraphModel):
    fp32_on_cuda = False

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
        self.engine = Engine(self._new_decoder())

    @property
    def max_positions(self) -> int:
        """The longest sequence that the decoder takes, prompt and continuation together."""
        return int(self.settings.max_position_embeddings)

    @classmethod
    def side_files(cls, repository: Repository) -> list[str]:
        return [*super().side_files(repository), GENERATION_CONFIG_NAME]

    def logits(self, token_ids: Sequence[int], source: Any = None) -> Logits:
        """The logits after each token of one sequence: [tokens, vocabulary]. `source` is its context, if any."""
        return self.batch_logits([token_ids], [source])[0]

    def batch_logits(self, rows: Sequence[Sequence[int]], sources: Sequence[Any]) -> list[Logits]:
        """`logits` for several sequences in one batch, apart from the engine's."""
        for row in rows:
            if not 0 < len(row) <= self.max_positions:
                raise InputError(f"There are {len(row):,} tokens, and the model takes 1 to {self.max_positions:,}.")
        decoder = self._new_decoder()
        feeds = [Feed(slot, row, len(row)) for slot, row in zip(decoder.open(sources), rows, strict=True)]
        return np.split(decoder.step(feeds), np.cumsum([len(row) for row in rows[:-1]], dtype=int))

    def close(self) -> None:
        self.engine.close()
        super().close()

    def _session(self, name: str) -> Session:
        if not (session := self.sessions.get(name)):
            raise PipelineError("The model is closed.")
        return session

    def _new_decoder(self) -> Decoder:
        raise NotImplementedError


def output_logits(logits: Value) -> None:
    logits.graph.output("logits", logits.cast(np.float32), ["wanted", logits.width or "vocabulary"])

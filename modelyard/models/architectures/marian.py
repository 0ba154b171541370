"""Marian, as in the OPUS-MT translators: BART with sinusoidal positions, and no norm after the embeddings."""

from typing import Literal

import numpy as np
from pydantic import PositiveInt

from modelyard.graphs import Builder, Value
from modelyard.graphs.graph import Array
from modelyard.models.architectures.bart import Bart, BartSettings
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class MarianSettings(BartSettings):
    vocab_size: PositiveInt = 58_101
    decoder_vocab_size: PositiveInt | None = None
    share_encoder_decoder_embeddings: bool = True
    normalize_embedding: Literal[False] = False


@MODELS.register_module(Tasks.text2text_generation, module_name="marian")
class Marian(Bart):
    Settings = MarianSettings
    settings: MarianSettings
    unstated = {"decoder_start_token_id": 58_100, "eos_token_id": 0, "forced_eos_token_id": 0}

    @property
    def source_vocabulary_size(self) -> int:
        return self.settings.vocab_size

    def table(self, g: Builder, stack: str) -> tuple[str, int]:
        s, own = self.settings, f"{stack}.embed_tokens"
        if s.share_encoder_decoder_embeddings:
            return super().table(g, stack)
        if stack == "encoder":
            return own, s.vocab_size
        return g.tied(own, "lm_head", s.tie_word_embeddings)[0], s.decoder_vocab_size or s.vocab_size

    def add_positions(self, g: Builder, x: Value) -> Value:
        s = self.settings
        if g.has("embed_positions.weight"):  # older checkpoints store the table
            return x + g.embed(g.positions, "embed_positions", rows=s.max_position_embeddings)
        table = g.constant(sinusoids(s.max_position_embeddings, s.d_model), "embed_positions")
        return x + g.op("Gather", table, g.positions)


def sinusoids(positions: int, width: int) -> Array:
    """[positions, width]: all the sines, and then all the cosines."""
    angles = np.arange(positions)[:, None] / 10_000 ** (np.arange(0, width, 2) / width)
    return np.concatenate([np.sin(angles), np.cos(angles[:, : width // 2])], axis=1)

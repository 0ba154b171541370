"""What a pipeline may ask of a model, whichever backend runs it. A class extends the protocol that it fulfils."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from modelyard.errors import InputError, ModelError
from modelyard.files import read_settings
from modelyard.generation import Engine, GenerationOptions
from modelyard.generation.decoder import Decoder, Logits, read_rows
from modelyard.graphs.graph import Array
from modelyard.hub import Repository
from modelyard.models.base import Model
from modelyard.models.sentence_head import sentence_files
from modelyard.models.source import CONFIG_NAME

GENERATION_CONFIG_NAME = "generation_config.json"
WANTED = "wanted"  # the input that marks the tokens to predict. Without it, all are

Row = Mapping[str, Any]
"""One text or image: each of the encoder's inputs, by name, with no batch axis."""


class Checkpoint(Model):
    """A model that transformers' `config.json` describes."""

    checkpoint_config: dict[str, Any]
    precision: str

    head_suffix: ClassVar[str | None] = None
    """The end of the name of transformers' class with the same head. It is empty for a class that runs none."""

    @functools.cached_property
    def labels(self) -> list[str]:
        """The names of a classifier's logits, in order."""
        config = self.checkpoint_config
        named = config.get("id2label") or {place: f"LABEL_{place}" for place in range(config.get("num_labels", 2))}
        return [str(named[key]) for key in sorted(named, key=int)]

    @classmethod
    def side_files(cls, repository: Repository) -> list[str]:
        """What goes with the weights, or with the graphs in an export."""
        return [CONFIG_NAME]


class Encoder(Checkpoint):
    """Runs once on each row, from named inputs to named outputs."""

    described_as = "an encoder"
    input_names: ClassVar[tuple[str, ...]]
    output_names: ClassVar[tuple[str, ...]]

    def run_batch(self, rows: Sequence[Row]) -> list[dict[str, Array]]:
        """Each row's outputs, without padding. Rows may differ in length, and be any number."""
        raise NotImplementedError


class TextEncoder(Encoder):
    """Each of its inputs has a number for each token."""

    described_as = "a text encoder"
    input_names: ClassVar[tuple[str, ...]] = ("input_ids",)
    output_names = ("hidden_states",)
    head_suffix = ""

    @property
    def max_input_tokens(self) -> int:
        """The longest input that it can run."""
        raise NotImplementedError

    @property
    def vocabulary_size(self) -> int:
        return int(self.checkpoint_config["vocab_size"])

    @classmethod
    def side_files(cls, repository: Repository) -> list[str]:
        return [*super().side_files(repository), *sentence_files(repository)]

    def forward(self, rows: Sequence[Sequence[int]]) -> list[Array]:
        """For each list of token ids, its first output: as a rule the last hidden states, [tokens, hidden]."""
        return [outputs[self.output_names[0]] for outputs in self.run_batch([{"input_ids": row} for row in rows])]


class SequenceClassifier(TextEncoder):
    """Gives a text, or a pair, one logit for each label."""

    described_as = "a text classifier"
    head_suffix = "ForSequenceClassification"
    output_names = ("logits",)


class TokenClassifier(TextEncoder):
    """Gives each token one logit for each label."""

    described_as = "a token classifier"
    head_suffix = "ForTokenClassification"
    output_names = ("logits",)


class SpanFinder(TextEncoder):
    """Gives each token two logits: that an answer starts there, and that it ends there."""

    described_as = "a question-answering model"
    head_suffix = "ForQuestionAnswering"
    output_names = ("logits",)


class MaskFiller(TextEncoder):
    """Gives each token that the input `wanted` marks one logit for each token of the vocabulary."""

    described_as = "a masked language model"
    head_suffix = "ForMaskedLM"
    output_names = ("logits",)


class Generator(Checkpoint):
    """Continues sequences of tokens. A backend makes its decoder, and ends its constructor with `start_engine`."""

    described_as = "a model that generates"
    vocabulary_size: int

    own_generation_keys: ClassVar[tuple[str, ...]] = ()
    """Generation settings of the checkpoint that the task applies by itself."""

    @property
    def max_positions(self) -> int:
        """The longest sequence that the decoder takes, prompt and continuation together."""
        raise NotImplementedError

    def new_decoder(self) -> Decoder:
        raise NotImplementedError

    def new_engine(self) -> Engine:
        return Engine(self.new_decoder())

    def start_engine(self) -> None:
        own = read_settings(Path(self.model_dir, GENERATION_CONFIG_NAME), optional=True)
        self.generation_config = own or self.checkpoint_config  # where older checkpoints keep these settings
        common = {key: value for key, value in self.generation_config.items() if key not in self.own_generation_keys}
        origin = Path(self.model_dir, GENERATION_CONFIG_NAME if own else CONFIG_NAME)
        self.generation_defaults = GenerationOptions.of_checkpoint(common, str(origin))
        self.engine = self.new_engine()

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
        self._check_rows(rows)
        return read_rows(self.new_decoder(), rows, sources, step or max(map(len, rows)))

    def close(self) -> None:
        self.engine.close()
        super().close()

    def _check_rows(self, rows: Sequence[Sequence[int]]) -> None:
        for row in rows:
            if not 0 < len(row) <= self.max_positions or not 0 <= min(row) <= max(row) < self.vocabulary_size:
                raise InputError(
                    f"There are {len(row):,} tokens. The model takes 1 to {self.max_positions:,} tokens, "
                    f"each below {self.vocabulary_size:,}."
                )


class Seq2Seq(Generator):
    """A generator whose requests have a text's token ids as their context."""

    described_as = "an encoder-decoder"

    @property
    def max_input_tokens(self) -> int:
        """The longest source that the encoder can run."""
        return self.max_positions

    @property
    def source_vocabulary_size(self) -> int:
        """How many tokens the encoder knows."""
        return self.vocabulary_size

    @property
    def start_token(self) -> int:
        for key in ("decoder_start_token_id", "bos_token_id"):
            for settings in (self.generation_config, self.checkpoint_config):
                if isinstance(token := settings.get(key), int):
                    return token
        raise ModelError(f"{self.model_dir} has no decoder_start_token_id in its config.json.")


class SpeechGenerator(Generator):
    """A generator with Whisper's tokens, whose requests have an encoded window of audio as their context."""

    described_as = "a Whisper model"

    def hidden_states(self, features: Array) -> Array:
        """Encode one window: from log-mel features, [bins, 2 x frames], to [frames, width]."""
        raise NotImplementedError

    def brief_states(self, features: Array, positions: Array) -> Array:
        """`hidden_states`, where it may save time by keeping only these frames: all the sound, and some padding."""
        return self.hidden_states(features)

    def alignment(self, hidden_states: Array, tokens: Sequence[int]) -> tuple[Array, Logits]:
        """Where each token looks in a window, as attention scores, [heads, tokens, frames]; and the logits after it."""
        raise NotImplementedError

    def logits_in_parts(self, hidden_states: Array, token: int, parts: Sequence[range]) -> Logits:
        """For each range of a window's frames, the logits after one token that attends to those alone."""
        frames = len(hidden_states)
        return np.concatenate([self.logits([token], hidden_states[np.resize(part, frames)]) for part in parts])


class CtcModel(Checkpoint):
    """Labels each frame of a clip with a piece of text, or with a blank."""

    described_as = "a speech model with a CTC head"
    head_suffix = "ForCTC"

    @property
    def frame_step(self) -> int:
        """The samples from one frame's start to the next."""
        raise NotImplementedError

    @property
    def frame_size(self) -> int:
        """The samples in a frame, and so in the shortest clip."""
        raise NotImplementedError

    def frame_logits(self, samples: Array) -> Array:
        """From one clip's scaled samples to [frames, labels]."""
        raise NotImplementedError


def check_finite(output: Array) -> None:
    if not np.isfinite(output).all():
        raise ModelError("The encoder's output is not finite. Its weights are damaged, or overflow in this precision.")

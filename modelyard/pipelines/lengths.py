"""Checks that tokens fit a model, and cuts an encoder's input that does not."""

from typing import Any

from pydantic import PositiveInt

from modelyard.config import Options
from modelyard.errors import ConfigError, InputError
from modelyard.models import Seq2Seq
from modelyard.preprocessors import Encoding, Tokenizer
from modelyard.preprocessors.text.encoding import Cut

_TRAINED_LENGTH = 512  # of T5, for a checkpoint that states none


class InputLengthOptions(Options):
    truncation: bool | None = None
    """Whether to cut an input that is too long. Unset, it is cut only where the model's own settings say so."""

    max_input_tokens: PositiveInt | None = None
    """The limit, in place of the length that the model was trained on."""


def check_vocabulary(tokens: list[int], size: int) -> None:
    if not tokens:
        raise InputError("The text has no tokens.")
    if max(tokens) >= size:
        raise InputError(
            f"The tokenizer gave the id {max(tokens):,}, but the model has {size:,} tokens. "
            "They do not belong together."
        )


class InputFitter:
    def __init__(self, model: Any, tokenizer: Tokenizer, *, limit: int | None = None, cuts: bool = False) -> None:
        """With `cuts`, the model's own settings ask for cutting: at the length that they state, and no earlier."""
        self._ceiling: int = model.max_input_tokens
        config = model.checkpoint_config
        trained = [self._ceiling] if cuts else [config.get("max_position_embeddings"), config.get("n_positions")]
        stated = [limit, tokenizer.config.get("model_max_length"), *trained]
        # transformers writes 1e30 for "no limit".
        usual = next((int(n) for n in stated if isinstance(n, int | float) and 0 < n < 1e9), _TRAINED_LENGTH)
        self._usual = min(usual, self._ceiling)
        self._vocabulary_size: int = (
            model.source_vocabulary_size if isinstance(model, Seq2Seq) else model.vocabulary_size
        )
        self._tokenizer = tokenizer
        self._cuts = cuts

    def __call__(self, tokens: list[int], options: InputLengthOptions) -> tuple[list[int], bool]:
        """The tokens to run, and whether some were cut. The special tokens at both ends always stay."""
        check_vocabulary(tokens, self._vocabulary_size)
        (before, after), limit = self._tokenizer.frame, self.limit(options.max_input_tokens)
        if len(tokens) <= limit:
            return tokens, False
        self._check_may_cut(len(tokens), limit, options)
        if self._tokenizer.config.get("truncation_side") == "left":
            return before + tokens[len(before) - limit :], True
        return tokens[: limit - len(after)] + after, True

    def encoding(self, *texts: Encoding, options: InputLengthOptions, cut: Cut = "longest") -> Encoding:
        """One text or a pair, as `Tokenizer.split` gave them."""
        limit = self.limit(options.max_input_tokens)
        fitted = self._tokenizer.encoding(*texts, max_tokens=limit, cut=cut)
        if fitted.truncated:
            self._check_may_cut(sum(map(len, texts)) + fitted.sequence_ids.count(None), limit, options)
        return fitted

    def limit(self, asked: int | None, name: str = "max_input_tokens") -> int:
        least, limit = sum(map(len, self._tokenizer.frame)) + 1, asked or self._usual
        if not least <= limit <= self._ceiling:
            raise ConfigError(f"{name} is {limit:,}, and this model takes {least} to {self._ceiling:,}.")
        return limit

    def _check_may_cut(self, count: int, limit: int, options: InputLengthOptions) -> None:
        if not (self._cuts if options.truncation is None else options.truncation):
            more = f", or raise max_input_tokens (up to {self._ceiling:,})" if limit < self._ceiling else ""
            raise InputError(
                f"The text has {count:,} tokens, and the limit is {limit:,}. Pass truncation=True to cut it{more}."
            )

"""A checkpoint's tokenizer. It is never changed after loading, so threads can share it."""

import functools
import itertools
import json
import re
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from modelyard.errors import InputError
from modelyard.files import read_settings
from modelyard.preprocessors.text.encoding import Cut, Encoding, Template
from modelyard.preprocessors.text.tokenizer_files import default_settings, load_backend
from modelyard.runtime import cancellation

MAX_CHARACTERS = 4_000_000  # of one input: several times what the longest contexts hold
MAX_TOKENS = 4_000_000  # likewise, since a character can be four tokens
_PIECE = 50_000  # characters


class Tokenizer:
    end_ids: tuple[int, ...] = ()
    """Tokens that end a text, whatever the model's own settings say."""

    def __init__(self, folder: Path) -> None:
        stated = {
            **read_settings(folder / "special_tokens_map.json", optional=True),
            **read_settings(folder / "tokenizer_config.json", optional=True),
        }
        self.config = {**default_settings(folder, stated), **stated}
        named = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in self.config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        self._backend = load_backend(folder, self.config, list(named.values()))
        self.named_tokens: dict[str, str] = {
            key: token for key, token in named.items() if key in stated or self._backend.token_to_id(token) is not None
        }
        added = self._backend.get_added_tokens_decoder()
        self.special_ids: dict[str, int] = {token.content: id for id, token in added.items() if token.special}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._encode(self._backend, text, add_special_tokens)

    def encode_literally(self, text: str) -> list[int]:
        """Encode the spelling of a special token as ordinary text."""
        return self._encode(self._literal_backend, text, False)

    def literal_encoder(self, spellings: Collection[str]) -> Callable[[str], list[int]]:
        """Like `encode_literally`, for these added tokens too."""
        described = json.loads(self.to_json())
        for token in described["added_tokens"]:
            token["special"] |= token["content"] in spellings
        backend = type(self._backend).from_str(json.dumps(described))
        backend.encode_special_tokens = True
        return lambda text: self._encode(backend, text, False)

    def decode(self, ids: Sequence[int], keep: Collection[int] = ()) -> str:
        """The text of these tokens, without the special ones that are not in `keep`."""
        if keep:
            ids = [id for id in ids if id in keep or id not in self._special]
        text: str = self._backend.decode(ids, skip_special_tokens=not keep)
        return text

    def split(self, text: str) -> Encoding:
        """A text's own tokens, with no special ones around them. Pass it on to use a text in many pairs."""
        self._check_size(text)
        return Encoding.of(self._backend.encode_batch([text], add_special_tokens=False)[0])

    def encoding(
        self,
        text: str | Encoding,
        pair: str | Encoding | None = None,
        *,
        max_tokens: int | None = None,
        cut: Cut = "longest",
    ) -> Encoding:
        """A text or a pair as the model reads it. `cut` says which text is shortened to fit in `max_tokens`."""
        template, texts = self._template(text, pair)
        return template.cut(
            texts, max_tokens or sys.maxsize, cut, keep_end=self.config.get("truncation_side") == "left"
        )

    def windows(
        self, text: str | Encoding, pair: str | Encoding | None = None, *, max_tokens: int, overlap: int
    ) -> list[Encoding]:
        """Encodings that cover the last text between them. Each repeats `overlap` tokens of the one before."""
        template, texts = self._template(text, pair)
        return template.windows(texts, max_tokens, overlap)

    def spell(self, id: int) -> str:
        """The text of one token, even of a special one."""
        text: str = self._backend.decode([id], skip_special_tokens=False)
        return text

    def spell_after_text(self, id: int) -> str:
        """With the space that SentencePiece drops at the start of a text."""
        before = self.spell(self._ordinary)
        return str(self._backend.decode([self._ordinary, id], skip_special_tokens=False)).removeprefix(before)

    @functools.cached_property
    def added_ids(self) -> dict[str, int]:
        """Every token that is matched whole, special or not."""
        return {token.content: id for id, token in self._backend.get_added_tokens_decoder().items()}

    def to_json(self) -> str:
        """As a `tokenizer.json` has it."""
        return str(self._backend.to_str())

    @functools.cached_property
    def _special(self) -> frozenset[int]:
        return frozenset(self.special_ids.values())

    @functools.cached_property
    def _ordinary(self) -> int:
        return self.encode_literally("a")[-1]

    def piece(self, id: int) -> str:
        """A token as the vocabulary lists it, such as `##ing`."""
        return str(self._backend.id_to_token(id))

    def id_of_piece(self, piece: str) -> int | None:
        id: int | None = self._backend.token_to_id(piece)
        return id

    @property
    def subword_prefix(self) -> str:
        """What marks a piece that continues a word, if anything does."""
        return getattr(self._backend.model, "continuing_subword_prefix", None) or ""

    def _template(self, *given: str | Encoding | None) -> tuple[Template, list[Encoding]]:
        texts = [self.split(text) if isinstance(text, str) else text for text in given if text is not None]
        return self._templates[len(texts) - 1], texts

    @functools.cached_property
    def _templates(self) -> list[Template]:
        return [Template(Encoding.of(self._backend.encode(*example))) for example in ("a", "aa")]

    def id_of(self, name: str) -> int | None:
        """The id of a named token, such as `bos_token`."""
        token = self.named_tokens.get(name)
        return None if token is None else self._backend.token_to_id(token)

    def lower(self, text: str) -> str:
        """The text in lower case, but for the spellings of special tokens."""
        pieces = self.special_pattern.split(text)
        # tokenizers lowers each character alone, where Python gives a sigma at the end of a word another form.
        return "".join(each if each in self.special_ids else "".join(map(str.lower, each)) for each in pieces)

    def _encode(self, backend: Any, text: str, add_special_tokens: bool) -> list[int]:
        self._check_size(text)
        return ids_of(backend, text, add_special_tokens=add_special_tokens)

    def _check_size(self, text: str) -> None:
        """Tokenising takes some 140 bytes for each token, so a text that may have too many is counted in pieces."""
        cancellation.check()  # one input may hold thousands of texts
        check_text(text, MAX_CHARACTERS)
        if len(text.encode()) > MAX_TOKENS:
            pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
            counts = (len(ids_of(self._backend, piece, add_special_tokens=False)) for piece in pieces)
            if any(total > MAX_TOKENS for total in itertools.accumulate(counts)):
                raise InputError(f"The text has more than {MAX_TOKENS:,} tokens, which is the limit. Split it.")

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that go before, and after, every text."""
        encoding = self._backend.encode("a")
        own = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return any_of(self.special_ids)

    @functools.cached_property
    def _literal_backend(self) -> Any:
        backend = type(self._backend).from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        return backend


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """A pattern with one group, which prefers the longest."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")


def ids_of(backend: Any, text: str | list[str], **options: bool) -> list[int]:
    """A batch of one, because `encode` holds the GIL, and so stops every other thread for as long as it runs."""
    ids: list[int] = backend.encode_batch_fast([text], **options)[0].ids
    return ids


def check_text(text: str, limit: int) -> None:
    if len(text) > limit:
        raise InputError(f"The text has {len(text):,} characters, and the limit is {limit:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text is not valid Unicode: it has a lone surrogate at {error.start}.") from None

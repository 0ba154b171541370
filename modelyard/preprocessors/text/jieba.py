"""text-gen-jieba-tokenizer: jieba cuts the text into words, and the checkpoint's tokenizer encodes each."""

import functools
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelyard.errors import InputError
from modelyard.preprocessors.text.preprocessor import TextPreprocessor
from modelyard.preprocessors.text.tokenizer import Tokenizer, check_text, ids_of
from modelyard.registry import PREPROCESSORS, known_keys

MAX_CHARACTERS = 200_000
MAX_RUN = 5_000  # of Chinese characters with nothing between them: jieba's time grows with its square

_RUNS = re.compile("[\u4e00-\u9fd5]+")


class JiebaTokenizer(Tokenizer):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._cut = _segmenter().cut
        separator = self._backend.token_to_id("<sep>")
        self.end_ids = () if separator is None else (separator,)

    def tokenize(self, text: str) -> list[int]:
        """ModelScope's name for `encode`."""
        return self.encode(text)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text up to the first `<sep>`, without special tokens."""
        end = next((place for place, token in enumerate(token_ids) if token in self.end_ids), len(token_ids))
        return self.decode(token_ids[:end])

    def _encode(self, backend: Any, text: str, add_special_tokens: bool) -> list[int]:
        check_text(text, MAX_CHARACTERS)
        if (run := max(map(len, _RUNS.findall(text)), default=0)) > MAX_RUN:
            raise InputError(f"The text has {run:,} Chinese characters in a row, and the limit is {MAX_RUN:,}.")
        if add_special_tokens:
            words = list(self._cut(text))
        else:  # from a chat template, which writes special tokens itself: they must not be cut
            pieces = self.special_pattern.split(text)
            words = [word for piece in pieces for word in ([piece] if piece in self.special_ids else self._cut(piece))]
        return ids_of(backend, words, is_pretokenized=True, add_special_tokens=add_special_tokens)


@PREPROCESSORS.register_module("nlp", module_name="text-gen-jieba-tokenizer")
class TextGenerationJiebaPreprocessor(TextPreprocessor):
    """An input may also be a mapping whose `src_txt` key has the text."""

    tokenizer_class = JiebaTokenizer

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str] | None = None, src_txt: str = "src_txt") -> None:
        super().__init__(model_dir, first_sequence=src_txt)


@functools.cache
def _segmenter() -> Any:
    """jieba's default one logs to stderr, and loads a cache that anyone may have left in the temporary folder."""
    with warnings.catch_warnings(action="ignore"):  # about its escapes, and about pkg_resources
        import jieba

    segmenter = jieba.Tokenizer()
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter

"""The phrases of a Chinese or English text that could be its keywords."""

import itertools
import logging
from typing import Any, NamedTuple

from modelyard import Preprocessor
from modelyard.errors import ConfigError, InputError
from modelyard.registry import PREPROCESSORS

MAX_CHARACTERS = 20_000
STOP_WORDS = """
    about after all also an and any are as at be because been before but by can could did do does each for from had
    has have he her his how if in into is it its may more most no not of on or other our over she so some such than
    that the their them then there these they this those to under up was we were what when where which while who will
    with would you your 一个 一些 一种 为了 也是 什么 他们 以及 但是 其中 可以 因为 如果 它们 对于 已经 并且 我们 或者
    所以 没有 由于 能够 这个 这些 这样 进行 通过 那个 那些 非常
"""


class Document(NamedTuple):
    text: str
    candidates: list[str]


@PREPROCESSORS.register_module("nlp", module_name="keyword-candidates")
class Candidates(Preprocessor):
    """Runs of up to `max_words` words, as jieba cuts them, with no stop word or punctuation among them."""

    def __init__(self, max_words: int = 2) -> None:
        import jieba  # here, since a plugin's modules are imported for every task

        super().__init__()
        if max_words not in range(1, 6):
            raise ConfigError(f"max_words is {max_words!r}, and must be 1 to 5.")
        jieba.setLogLevel(logging.WARNING)
        self._cut, self._max_words, self._stop_words = jieba.tokenize, max_words, set(STOP_WORDS.split())

    def __call__(self, data: Any) -> Document:
        if not isinstance(data, str) or len(data) > MAX_CHARACTERS:
            raise InputError(f"Expected a text of at most {MAX_CHARACTERS:,} characters.")
        words = [(word, start, end) for word, start, end in self._cut(data) if word != " "]
        phrases: dict[str, str] = {}
        for has_content, group in itertools.groupby(words, lambda word: self._has_content(word[0])):
            run = list(group) if has_content else []
            for place, (_, start, _) in enumerate(run):
                for _, _, end in run[place : place + self._max_words]:
                    phrases.setdefault(data[start:end].lower(), data[start:end])
        return Document(data, list(phrases.values()))

    def _has_content(self, word: str) -> bool:
        return len(word) > 1 and any(map(str.isalpha, word)) and word.lower() not in self._stop_words

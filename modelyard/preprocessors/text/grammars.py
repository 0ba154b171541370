"""Schemas, regexes, choices and Lark grammars, compiled for one tokenizer by llguidance."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from modelyard.errors import ConfigError
from modelyard.preprocessors.text.schemas import closed, tightened
from modelyard.preprocessors.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 200_000
CACHED_GRAMMARS = 32
ANY_TEXT = "/(?s:.*)/"

# Fixed spacing leaves a model no way to stall on whitespace. The last two would enforce a schema only in part.
_JSON = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}
_TEMPERATURE = re.compile(r"^[ \t]*[\w?!-]+[ \t]*\[[^\]\n]*\btemperature\b", re.MULTILINE)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class Lark:
    """A grammar that is being written. Each method returns an expression, and may add rules or inner grammars."""

    def __init__(self, compiler: "GrammarCompiler") -> None:
        self._compiler = compiler
        self._rules: list[str] = []
        self._inner: list[dict[str, Any]] = []
        self._texts: list[str] = []  # the user's own, which must stay text

    def literal(self, text: str) -> str:
        """Where the text spells an added token, it is that token."""
        added = self._compiler.tokenizer.added_ids
        pieces = self._compiler.pieces(text)
        return " ".join(f"<[{added[each]}]>" if each in added else quoted(each) for each in pieces) or '""'

    def like_json(self, text: str) -> str:
        """A literal that may start as a schema's value does. The lexer is greedy, so both need the same lexemes."""
        if not text.startswith("{"):
            return self.literal(text)
        return " ".join(map(quoted, re.findall(r'"[^"]*"|[:,] |.', text, re.DOTALL)))

    def until(self, marker: str) -> str:
        """Any text, and then the marker. A marker that is an added token also counts when other tokens spell it."""
        spelled = self._rule(f"{ANY_TEXT} {quoted(marker)}", "[lazy]")
        if marker in self._compiler.tokenizer.added_ids:
            return f"({spelled} | {ANY_TEXT} {self.literal(marker)})"
        return spelled

    def text_without_start(self, start: str) -> str:
        """Any text that does not begin so, even after empty lines."""
        return self._lexeme(f"{ANY_TEXT} & ~(/\\n*/ {quoted(start)} {ANY_TEXT})")

    def schema(self, schema: Mapping[str, Any], name: str = "schema") -> str:
        self._texts.append(text := _as_json(schema, name))
        return self._nested("json_schema", json.loads(self._compiler.checked_schema(text, name)))

    def check(self, schema: Mapping[str, Any], name: str) -> None:
        """Refuse a schema that cannot be enforced."""
        self._compiler.checked_schema(_as_json(schema, name), name)

    def regex(self, pattern: str) -> str:
        from llguidance import regex_to_lark

        self._texts.append(pattern.replace("\\", ""))
        return f"/{regex_to_lark(pattern, use_ascii='d')}/"

    def choices(self, texts: Sequence[str]) -> str:
        self._texts += texts
        return self._lexeme(" | ".join(map(quoted, texts)))  # as a rule, it could have only 2,000 alternatives

    def grammar(self, source: str) -> str:
        if _TEMPERATURE.search(source):
            raise ConfigError("grammar gives a rule its own temperature. Only the option of that name is applied.")
        return self._nested("lark_grammar", source)

    def finish(self, start: str) -> str:
        lines, texts = [f"start: {start}", *self._rules], "\n".join(self._texts)
        # llguidance tokenises text that is forced, and would then write an added token where the text only spells it.
        if any(piece in self._compiler.tokenizer.added_ids for piece in self._compiler.pieces(texts)):
            lines.append('%llguidance {"no_forcing": true}')
        main = {"lark_grammar": "\n".join(lines)}
        return json.dumps({"grammars": [main, *self._inner]})

    def _rule(self, body: str, attributes: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{attributes}: {body}")
        return name

    def _lexeme(self, body: str) -> str:
        self._rules.append(f"{(name := f'TEXT{len(self._rules)}')}: {body}")
        return name

    def _nested(self, kind: str, content: Any) -> str:
        self._inner.append({"name": f"inner{len(self._inner)}", kind: content})
        return f"@{self._inner[-1]['name']}"


class GrammarCompiler:
    """Threads share it. Its vocabulary is built on first use, which takes a few tenths of a second."""

    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int) -> None:
        self.tokenizer, self._size = tokenizer, vocabulary_size
        self.matcher = functools.lru_cache(CACHED_GRAMMARS)(self._matcher)
        self.checked_schema = functools.lru_cache(CACHED_GRAMMARS * 8)(self._checked_schema)

    @functools.cached_property
    def vocabulary(self) -> Any:
        from llguidance import LLTokenizer

        content = json.loads(self.tokenizer.to_json())
        if self.starts_with_space:  # llguidance would take the space that is added to every text for part of it
            content["normalizer"] = None
            content["pre_tokenizer"] = {
                "type": "Metaspace",
                "replacement": _SPACE,
                "prepend_scheme": "never",
                "split": True,
            }
            steps = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}, {"type": "ByteFallback"}]
            content["decoder"] = {"type": "Sequence", "decoders": [*steps, {"type": "Fuse"}]}
        known = max(len(content["model"]["vocab"]), *(id + 1 for id in self.tokenizer.added_ids.values()), 0)
        size, flags = max(self._size, known), dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        content["added_tokens"] += [
            {"id": id, "content": f"<|unused {id}|>", "special": True, **flags} for id in range(known, size + 1)
        ]
        try:  # the end is a token past the model's own, so that each request can name its own
            return LLTokenizer(json.dumps(content), n_vocab=size + 1, eos_token=size)
        except ValueError as error:
            raise ConfigError(f"This model's tokenizer cannot follow a grammar: {error}") from None

    @functools.cached_property
    def starts_with_space(self) -> bool:
        """Whether it is SentencePiece, whose texts start with a space that is not decoded."""
        return _SPACE in "".join(map(self.tokenizer.piece, self.tokenizer.encode_literally("a a")))

    def pieces(self, text: str) -> list[str]:
        """The text, split around the added tokens that it spells."""
        found = sorted(
            (each for each in self.tokenizer.added_ids if each.strip() and each in text), key=len, reverse=True
        )
        return [piece for piece in re.split(f"({'|'.join(map(re.escape, found)) or '(?!)'})", text) if piece]

    def _matcher(self, grammar: str, name: str) -> Any:
        matcher = self._start(grammar, name)
        matcher.compute_bitmask()  # copies then inherit the first states of its lexer
        if matcher.is_error():
            raise _refusal(name, matcher)
        return matcher

    def _checked_schema(self, text: str, name: str) -> str:
        """The schema to enforce. Objects get only the keys that they list, unless that makes it impossible."""
        _check_size(text, name)
        try:
            schema = tightened(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{name} cannot be enforced: {error}") from None
        whole = json.dumps({**schema, "x-guidance": _JSON})
        if (matcher := self._start(_alone(whole), name)).is_error():
            raise _refusal(name, matcher)
        narrow = json.dumps({**closed(schema), "x-guidance": _JSON})
        return whole if narrow == whole or self._start(_alone(narrow), name).is_error() else narrow

    def _start(self, grammar: str, name: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        _check_size(grammar, name)
        limits = LLParserLimits(
            step_lexer_fuel=200_000, step_max_items=10_000, max_lexer_states=50_000, verbose_errors=False
        )
        return LLMatcher(self.vocabulary, grammar, log_level=0, limits=limits)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # which Lark takes only as an escape


def _check_size(text: str, name: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ConfigError(f"{name} takes {len(text):,} characters, and the limit is {MAX_GRAMMAR_CHARACTERS:,}.")


def _as_json(schema: Mapping[str, Any], name: str) -> str:
    try:
        return json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not JSON: {error}") from None


def _alone(schema: str) -> str:
    return f'{{"grammars": [{{"json_schema": {schema}}}]}}'


def _refusal(name: str, matcher: Any) -> ConfigError:
    reason = " ".join(matcher.get_error().split()).partition("Enable 'coerce_one_of'")[0].strip()
    return ConfigError(f"{name} cannot be enforced: {reason[:500]}")

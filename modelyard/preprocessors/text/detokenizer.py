"""Generated tokens to text, a piece at a time, such that no piece ever has to be taken back."""

from collections.abc import Callable, Iterable, Sequence

Decode = Callable[[Sequence[int]], str]

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 16
_CHARACTER_BYTES = 4  # at most, in UTF-8


class Detokenizer:
    """Holds back the bytes of an unfinished character, and text that may turn out to begin a stop string.

    A token's text depends on what precedes it: SentencePiece drops a leading space. So each token is decoded after
    those of the previous piece, and at first after the prompt's last.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int], stops: Sequence[str] = ()) -> None:
        self._decode = decode
        self._stops = stops
        self._context = _ending(decode, prompt)
        self._pending: list[int] = []
        self._held = ""
        self._stopped = False

    def push(self, tokens: Iterable[int]) -> str:
        """The text that these tokens make certain."""
        pieces = []
        for token in tokens:
            self._pending.append(token)
            text = _after(self._decode, self._context, self._pending)
            if text and not text.endswith(_BROKEN):
                self._context, self._pending = self._pending, []
                pieces.append(self._release(text))
        return "".join(pieces)

    def finish(self, *, cut: bool) -> str:
        """Whatever was held back. If a length limit `cut` a character short, its bytes are dropped."""
        text = _after(self._decode, self._context, self._pending)
        return self._release(text.rstrip(_BROKEN) if cut else text) + self._held

    def _release(self, text: str) -> str:
        if self._stopped:
            return ""
        text, self._held = self._held + text, ""
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self._stopped = True
            return text[: min(found)]
        for start in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self._held = text[:start], text[start:]
                break
        return text


def stop_check(decode: Decode, prompt: Sequence[int], stops: Sequence[str]) -> Callable[[Sequence[int]], bool]:
    """A test of whether a sequence's last token completes a stop string. It keeps no state, so beams can share it.

    It decodes only as much of the end as a stop string can cover.
    """
    context, longest = _ending(decode, prompt), max(map(len, stops), default=0)

    def check(tokens: Sequence[int]) -> bool:
        needed, count = longest + len(decode(tokens[-1:])) + 1, _CONTEXT_TOKENS
        while count + _CHARACTER_BYTES <= len(tokens) - len(prompt):
            if len(text := _last(decode, tokens, count)) > needed:
                return any(stop in text for stop in stops)
            count *= 2
        text = _after(decode, context, tokens[len(prompt) :])
        return any(stop in text for stop in stops)

    return check


def _last(decode: Decode, tokens: Sequence[int], count: int) -> str:
    """The text of about `count` last tokens, if a character starts there. That one may be wrong, and is left out."""
    texts = (decode(tokens[-count - extra :]) for extra in range(_CHARACTER_BYTES))
    return next((text[1:] for text in texts if not text.startswith(_BROKEN)), "")


def _ending(decode: Decode, prompt: Sequence[int]) -> list[int]:
    """The fewest last tokens that make some text and start on a whole character."""
    for count in range(1, min(len(prompt), _CONTEXT_TOKENS) + 1):
        text = decode(prompt[-count:])
        if text and not text.startswith(_BROKEN):
            return list(prompt[-count:])
    return list(prompt[-_CONTEXT_TOKENS:])


def _after(decode: Decode, context: list[int], tokens: Sequence[int]) -> str:
    before, text = decode(context), decode([*context, *tokens])
    # With byte fallback, one invalid byte spoils the whole run of bytes around it, the context's included.
    return text[len(before) :] if text.startswith(before) else decode(tokens)

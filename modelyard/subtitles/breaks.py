"""How wide text is, where it may be broken, and how good each such place is."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import partial
from itertools import pairwise


class Break(IntEnum):
    """The kinds of place, by what it costs a reader if a cue or a line ends there."""

    SENTENCE = 0
    CLAUSE = 2
    WORD = 6
    AFTER_SMALL_WORD = 8  # an article or a preposition, most likely
    CHARACTER = 10  # in a script without spaces, where a word may or may not end
    WITHIN_WORD = 16


_UNSPACED = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "FULLWIDTH", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_JOINS_NEXT = "\N{ZERO WIDTH JOINER}\N{KHMER SIGN COENG}\N{MYANMAR SIGN VIRAMA}"
_NEVER_FIRST = "ぁぃぅぇぉっゃゅょゎァィゥェォッャュョヮヵヶー々ゝゞヽヾ〜ะาำๅๆฯະາຳໆ"
_NEVER_LAST = "¿¡เแโใไເແໂໃໄ"  # with the vowels that Thai and Lao write before their consonant
_PARTICLES = "的了着著吗嗎呢吧们們"  # Chinese words end with these
_CLOSERS = "\"'”’»›)]）」』》】 "
_FULL_STOPS, _COMMAS = tuple(".!?…。！？؟۔।።။។"), tuple(",;:—–，、；：،؛")
_ABBREVIATION = re.compile(r"\W*(Mrs?|Ms|Dr|Prof|St|Sra?|Mme|Hr|Fr|vs|[A-HJ-Z]|(\w\.)+\w)\.")
_FRENCH_SPACE = re.compile(r"(?<=«) | [?!:;%»](?!\w)")  # it parts a word from its own punctuation
_SMALL_WORD = re.compile(r"[a-zà-ÿ]{1,3}")


def width(text: str) -> int:
    """In columns: a wide character takes two, and a mark on another takes none."""
    return len(text) if text.isascii() else sum(map(_columns, text))


def pieces(text: str, limit: int) -> Iterator[range]:
    """The places of the parts that stay whole, each at most `limit` wide. `text` has only single spaces, within it."""
    for part in _cut(text, range(len(text)), partial(_may_break, text)):
        if width(text[part.start : part.stop]) <= limit:
            yield part
        else:
            yield from _characters(text, part, limit)


def break_between(before: str, after: str, *, spaced: bool) -> Break:
    """The kind of place between two pieces."""
    end, left, right = before.rstrip(_CLOSERS), _script(before[-1]), _script(after[0])
    if not (spaced or left or right):
        return Break.WITHIN_WORD
    if end.endswith(_FULL_STOPS):
        return Break.WITHIN_WORD if _ABBREVIATION.fullmatch(before) else Break.SENTENCE
    if end.endswith(_COMMAS) or (spaced and left and right):  # there, a space parts phrases
        return Break.CLAUSE
    if spaced:
        return Break.AFTER_SMALL_WORD if _SMALL_WORD.fullmatch(before) else Break.WORD
    # A Japanese word begins with kanji or katakana, and its endings and particles are in hiragana.
    if right == "HIRAGANA" or left == right == "KATAKANA" or after[0] in _PARTICLES or before[-1].isdigit():
        return Break.WITHIN_WORD
    return Break.WORD if left == "HIRAGANA" or before[-1] in _PARTICLES else Break.CHARACTER


def needs_space(before: str, after: str) -> bool:
    """Whether a space goes between two segments. Thai and its neighbours do put one between phrases."""
    return not all(_script(each) and _columns(each) == 2 for each in (before[-1], after[0]))


def _may_break(text: str, at: int) -> bool:
    before, after = text[at - 1], text[at]
    if _is_attached(text, at):
        return False
    if before == " ":
        return not _FRENCH_SPACE.match(text, at - 1)
    if not (_script(before) or _script(after)) or (before + after).isdecimal():
        return False
    opens = before in _NEVER_LAST or unicodedata.category(before) in ("Ps", "Pi", "Sc")
    closes = after in _NEVER_FIRST or unicodedata.category(after) in ("Pe", "Pf", "Po")
    return not (opens or closes)


def _characters(text: str, part: range, limit: int) -> Iterator[range]:
    """Each with what is joined to it if that fits, and in any case with what takes no room."""
    for cluster in _cut(text, part, lambda at: not _is_attached(text, at)):
        if width(text[cluster.start : cluster.stop]) <= limit:
            yield cluster
        else:
            yield from _cut(text, cluster, lambda at: _columns(text[at]) > 0)


def _cut(text: str, part: range, before: Callable[[int], bool]) -> Iterator[range]:
    """A space at a cut belongs to neither side."""
    cuts = [at for at in part[1:] if text[at] != " " and before(at)]
    for start, stop in pairwise([part.start, *cuts, part.stop]):
        yield range(start, stop - (text[stop - 1] == " "))


def _is_attached(text: str, at: int) -> bool:
    """Whether a character is drawn as one with the character before."""
    joins = text[at - 1] in _JOINS_NEXT or "🏻" <= text[at] <= "🏿"
    return text[at - 1] != " " and (joins or unicodedata.category(text[at]) in ("Mn", "Mc", "Me", "Cf"))


def _columns(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _script(character: str) -> str | None:
    """The first word of its name, if it is of a script that has no spaces between words."""
    name = "" if character.isascii() else unicodedata.name(character, "")
    return next((script for script in _UNSPACED if name.startswith(script)), None) if name else None

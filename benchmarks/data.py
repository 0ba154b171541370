"""The public data sets that the workloads come from."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

ROOT = Path(os.environ.get("MODELYARD_TEST_DATA", ""))
WIKITEXT = ROOT / "text" / "wikitext-2-head.txt"  # the first 500 lines of WikiText-2's raw test split
STSB = ROOT / "text" / "stsb-en-test.csv"  # the STS Benchmark's English test split, with no header
SPEECH = ROOT / "speech" / "manifest.tsv"  # with the columns file, language, seconds and text
FILES = (WIKITEXT, STSB, SPEECH)

Item = TypeVar("Item")


class Pair(NamedTuple):
    first: str
    second: str
    similarity: float


class Clip(NamedTuple):
    path: str
    seconds: float
    text: str
    language: str = "en"


def wikitext() -> str:
    return WIKITEXT.read_text("utf-8")


def articles() -> dict[str, list[str]]:
    """WikiText-2's paragraphs, by their article's title."""
    found: dict[str, list[str]] = {}
    for line in map(str.strip, wikitext().splitlines()):
        if title := re.fullmatch("= ([^=].*) =", line):
            paragraphs = found[title[1]] = []
        elif line.endswith(".") and found:  # which leaves out headings and lists
            paragraphs.append(line)
    return found


def wikitext_sentences() -> list[str]:
    paragraphs = (paragraph for article in articles().values() for paragraph in article)
    return [sentence for paragraph in paragraphs for sentence in re.split(r"(?<= \.) (?=[A-Z])", paragraph)]


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """A sample at even steps, since the files are ordered by genre or by article."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def stsb() -> list[Pair]:
    with STSB.open(encoding="utf-8", newline="") as file:
        return [Pair(first, second, float(similarity)) for first, second, similarity in csv.reader(file)]


def sentences_of(pairs: Iterable[Pair]) -> list[str]:
    return [sentence for pair in pairs for sentence in (pair.first, pair.second)]


def librispeech() -> list[Clip]:
    return _clips("librispeech")


def fleurs() -> list[Clip]:
    return _clips("fleurs")


def _clips(corpus: str) -> list[Clip]:
    with SPEECH.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [
        Clip(str(SPEECH.parent / row["file"]), float(row["seconds"]), row["text"], row["language"])
        for row in rows
        if row["file"].startswith(corpus)
    ]

"""The public data sets that the workloads come from."""

import csv
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(os.environ.get("MODELYARD_TEST_DATA", ""))
WIKITEXT = ROOT / "text" / "wikitext-2-head.txt"  # the first 500 lines of WikiText-2's raw test split
STSB = ROOT / "text" / "stsb-en-test.csv"  # the STS Benchmark's English test split, with no header
SPEECH = ROOT / "speech" / "manifest.tsv"  # with the columns file, seconds and text
FILES = (WIKITEXT, STSB, SPEECH)


class Pair(NamedTuple):
    first: str
    second: str
    similarity: float


class Clip(NamedTuple):
    path: str
    seconds: float
    text: str


def wikitext() -> str:
    return WIKITEXT.read_text("utf-8")


def stsb() -> list[Pair]:
    with STSB.open(encoding="utf-8", newline="") as file:
        return [Pair(first, second, float(similarity)) for first, second, similarity in csv.reader(file)]


def sentences_of(pairs: Iterable[Pair]) -> list[str]:
    return [sentence for pair in pairs for sentence in (pair.first, pair.second)]


def librispeech() -> list[Clip]:
    with SPEECH.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [
        Clip(str(SPEECH.parent / row["file"]), float(row["seconds"]), row["text"])
        for row in rows
        if row["file"].startswith("librispeech")
    ]

"""The generated parts of docs/benchmarks.md and of the README."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from benchmarks.report import Table

ROOT = Path(__file__).parents[1]
PAGE, README = ROOT / "docs" / "benchmarks.md", ROOT / "README.md"
HEADLINES = ROOT / "benchmarks" / "headlines.json"  # by suite, so that one can be run again alone


def has_block(path: Path, name: str) -> bool:
    return _block(name).search(path.read_text("utf-8")) is not None


def write_block(path: Path, name: str, text: str) -> None:
    path.write_text(_block(name).sub(lambda _: f"{text}\n", path.read_text("utf-8")), "utf-8")


def write_headlines(suite: str, processor: str, tables: list[Table]) -> None:
    """Replace one suite's rows in the README. Suites come in the order of their blocks on the page."""
    saved = json.loads(HEADLINES.read_text("utf-8")) if HEADLINES.exists() else {}
    saved[suite] = {"processor": processor, "tables": [asdict(table) for table in tables]}
    saved = {name: saved[name] for name in re.findall(r"<!-- ([\w-]+) -->", PAGE.read_text("utf-8")) if name in saved}
    HEADLINES.write_text(json.dumps(saved, indent=1, ensure_ascii=False) + "\n", "utf-8")

    tables = joined(Table(**table) for each in saved.values() for table in each["tables"])
    processors = "; ".join(dict.fromkeys(each["processor"] for each in saved.values()))
    write_block(README, "speed", "\n\n".join([*(table.markdown() for table in tables), f"Measured on {processors}."]))


def joined(tables: Iterable[Table]) -> list[Table]:
    """One table for each set of columns."""
    by_columns: dict[tuple[str, ...], Table] = {}
    for table in tables:
        by_columns.setdefault(tuple(table.columns), table).rows.update(table.rows)
    return list(by_columns.values())


def _block(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)

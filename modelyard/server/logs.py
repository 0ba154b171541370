"""The log on stderr: one line for each record, as text or as JSON."""

import json
import logging
import re
import warnings
from datetime import UTC, datetime
from typing import Any

from modelyard.server.visits import VISIT

_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)
_IN_MESSAGE = ("method", "route", "status")


def configure(level: str, *, as_json: bool) -> None:
    """`level` is modelyard's own. Other libraries log only warnings and errors, since they may quote a request."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
    own = logging.getLogger("modelyard")
    own.setLevel(level.upper())
    logging.basicConfig(level=max(own.level, logging.WARNING), handlers=[handler], force=True)
    warnings.showwarning = lambda message, *_: own.warning("%s", message)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        heading = {"time": _time(record), "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(heading | _fields(record))


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        first, *more = super().format(record).split("\n")
        pairs = [f"{key}={_quoted(value)}" for key, value in _fields(record).items() if key not in _IN_MESSAGE]
        return "\n    ".join([" ".join([_time(record), record.levelname, first, *pairs]), *more])


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    visit = VISIT.get(None)
    fields = {"request_id": visit and visit.id, **getattr(record, "fields", {})}
    return {key: value for key, value in fields.items() if value is not None}


def _quoted(value: object) -> str:
    return str(value) if _PLAIN.fullmatch(str(value)) else json.dumps(value)

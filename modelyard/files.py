"""Reading and writing files so that a failure has a plain message and leaves nothing half done."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from modelyard.errors import ModelError, StorageError

STAGING_SUFFIX = ".partial"


def read_json(path: Path) -> Any:
    """Parse one of a model's JSON files."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from error


def read_settings(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Parse a JSON file that holds an object. An `optional` file that is absent is empty."""
    if optional and not path.exists():
        return {}
    settings = read_json(path)
    if not isinstance(settings, dict):
        raise ModelError(f"{path} should hold a JSON object.")
    return settings


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """Yield a path beside `target`, and put the file that the block wrote there in `target`'s place."""
    staging = target.with_name(f".{uuid.uuid4().hex}{STAGING_SUFFIX}")
    try:
        if target.exists() and not target.is_file():
            raise StorageError(f"Cannot write {target}: it is not a regular file. Choose another name.")
        target.parent.mkdir(parents=True, exist_ok=True)
        yield staging
        with staging.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, staging)
        staging.replace(target)
    except OSError as error:
        raise StorageError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            staging.unlink()


@contextmanager
def staged_folder(target: Path, advice: str = "") -> Iterator[Path]:
    """Yield an empty folder beside `target`, and put it in `target`'s place once the block has filled it."""
    staging, previous = (target.with_name(f".{target.name}.{uuid.uuid4().hex}{STAGING_SUFFIX}") for _ in range(2))
    try:
        staging.mkdir(parents=True)
        yield staging
        for path in filter(Path.is_file, staging.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())  # or a power cut could leave a renamed folder of empty files
        if target.exists():
            target.rename(previous)
        staging.rename(target)
    except OSError as error:
        raise StorageError(f"Cannot write {target}: {error.strerror or error}. {advice}".strip()) from error
    finally:
        if os.path.exists(previous) and not os.path.exists(target):
            previous.rename(target)
        shutil.rmtree(staging, ignore_errors=True)
        shutil.rmtree(previous, ignore_errors=True)

"""Reading JSON Lines, and output that appears whole or not at all."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_LINE_BYTES = 2**26


@contextmanager
def at_line(path: Path, number: int) -> Iterator[None]:
    """Say where a bad row is."""
    try:
        yield
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path}, line {number}: {error}") from error


def read_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """(line number, object) for each line that is not blank."""
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
            with at_line(path, number):
                record = _parse(line)
            if record is not None:
                yield number, record


def _parse(line: bytes) -> dict[str, Any] | None:
    form = "the file must be JSON Lines, with one whole object on each line"
    if len(line) == MAX_LINE_BYTES:
        raise ValueError(f"it is longer than {MAX_LINE_BYTES >> 20} MiB; {form}")
    try:
        text = line.decode("utf-8-sig").rstrip()
        if not text:
            return None
        record = json.loads(text)
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start + 1} is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"broken or cut-off JSON ({error.msg}: column {error.colno}); {form}, in UTF-8"
        ) from None
    if not isinstance(record, dict):
        raise ValueError(f"it is not a JSON object; {form}")
    return record


def require_distinct(source: Path, *outputs: Path | None) -> None:
    """Each output is a file that can be written, and is neither the input nor another output."""
    taken = {source.resolve(): "the input"}
    for path in filter(None, outputs):
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot write {path}: it is not a regular file")
        if path.exists() and os.path.samestat(path.stat(), os.fstat(1)):
            raise ValueError(f"cannot write {path}: it is the standard output; name another file")
        if not path.resolve().parent.is_dir():
            raise ValueError(f"cannot write {path}: its folder does not exist")
        for other, name in taken.items():
            if path.resolve() == other or (
                path.exists() and other.exists() and path.samefile(other)
            ):
                raise ValueError(f"cannot write {path}: it would replace {name}")
        taken[path.resolve()] = "the other output"


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place to write a file or a folder, which becomes `path` only if the block succeeds."""
    path = path.resolve()
    workroom = path.with_name(f".lmcredit-{secrets.token_hex(6)}")
    try:
        workroom.mkdir()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    try:
        yield (draft := workroom / path.name)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        shutil.rmtree(workroom)

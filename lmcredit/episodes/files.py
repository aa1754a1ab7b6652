"""Reading rows from a file, keeping them on disk, and output that appears whole or not at all."""

import codecs
import gzip
import json
import os
import pickle
import secrets
import shutil
import signal
import tempfile
import threading
import zlib
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Generic, NoReturn, TypeAlias, TypeVar

Record: TypeAlias = dict[str, Any]
Item = TypeVar("Item")
MAX_LINE_BYTES = 2**26
_PARQUET_ROWS = 64  # at a time


@contextmanager
def located(path: Path, place: str) -> Iterator[None]:
    """Say where a bad row is."""
    try:
        yield
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path}, {place}: {error}") from error


def read_records(path: Path) -> Iterator[tuple[str, Record]]:
    """(place, row) from JSON Lines or a JSON array, either of them as `.gz`, or `.parquet`."""
    if not path.exists() or path.is_dir():
        raise ValueError(f"there is no file {path}")
    suffix = path.suffix.lower()
    try:
        with gzip.open(path) if suffix == ".gz" else path.open("rb") as file:
            is_array = file.peek(1).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
            read = _parquet if suffix == ".parquet" else _array if is_array else _lines
            for place, record in read(path, file):
                if not isinstance(record, dict):
                    raise ValueError(f"{path}, {place}: it is not a JSON object")
                yield place, record
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from error


def _lines(path: Path, file: Any) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
        with located(path, place := f"line {number}"):
            if len(line) == MAX_LINE_BYTES:
                raise ValueError(f"it is longer than {MAX_LINE_BYTES >> 20} MiB")
            text = _decoded(line).rstrip()
            record = _parsed(text, "column {0.colno}") if text else None
        if text:
            yield place, record


def _array(path: Path, file: Any) -> Iterator[tuple[str, Any]]:
    with located(path, "read as an array"):
        records = _parsed(_decoded(file.read()), "line {0.lineno}, column {0.colno}")
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _parquet(path: Path, file: Any) -> Iterator[tuple[str, Any]]:
    from pyarrow.parquet import ParquetFile

    with located(path, "read as Parquet"):
        batches = ParquetFile(file).iter_batches(_PARQUET_ROWS)
        records = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        for number, record in enumerate(records, 1):
            yield f"row {number}", {key: _without_nulls(cell) for key, cell in record.items()}


def _without_nulls(cell: Any) -> Any:
    """Parquet gives each object in a column the keys of them all, which a template would write."""
    if isinstance(cell, dict):
        return {key: _without_nulls(value) for key, value in cell.items() if value is not None}
    return [_without_nulls(item) for item in cell] if isinstance(cell, list) else cell


def _decoded(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start + 1} is not UTF-8; save the file as UTF-8") from None


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"broken or cut-off JSON ({error.msg}: {where.format(error)}); the file must have one"
            " whole object on each line, or be one array, in UTF-8"
        ) from None


class Spool(Generic[Item]):
    """A list that lies in a temporary file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._offsets = file, array("q")

    def append(self, item: Item) -> None:
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(item, self._file)

    def __getitem__(self, number: int) -> Item:
        self._file.seek(self._offsets[number])
        return pickle.load(self._file)

    def __len__(self) -> int:
        return len(self._offsets)


@contextmanager
def spooled() -> Iterator[Spool[Any]]:
    with tempfile.TemporaryFile() as file:
        yield Spool(file)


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
    with _signals_as_exits():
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


@contextmanager
def _signals_as_exits() -> Iterator[None]:
    """By default a request to stop ends Python at once, and no `finally` clears up."""

    def leave(number: int, _: object) -> NoReturn:
        raise SystemExit(128 + number)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in signal.Signals:
                stops = number.name in ("SIGTERM", "SIGHUP")
                if stops and signal.getsignal(number) == signal.SIG_DFL:
                    restore.callback(signal.signal, number, signal.signal(number, leave))
        yield

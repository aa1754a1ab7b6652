"""Replacing the checkpoint in a folder, whole or not at all, among files that are not ours.

    write a draft   →   rename it to .lmcredit-ready-…   →   move its files into the folder

Until the rename the folder holds the old checkpoint. After it, whoever next saves or loads finishes
the moves, which need no disk space and can be repeated.
"""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lmcredit.episodes.files import staged

_READY = ".lmcredit-ready-"
_OUTDATED = ".outdated.json"
_ABANDONED_AFTER = 24 * 3600  # seconds; a younger draft may be another process's


@contextmanager
def replacing(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """A draft folder to fill, and a list for the patterns of the old files that it outdates."""
    folder.mkdir(parents=True, exist_ok=True)
    finish_saving(folder)
    for draft in folder.glob(f".lmcredit-*/{_READY}*"):
        with suppress(FileNotFoundError):
            if draft.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                shutil.rmtree(draft.parent)
    try:
        with staged(folder / f"{_READY}{time.time_ns()}-{os.getpid()}") as draft:
            draft.mkdir()
            patterns: list[str] = []
            yield draft, patterns
            old = {str(path.relative_to(folder)) for p in patterns for path in folder.glob(p)}
            outdated = [name for name in old if not (draft / name).exists()]
            (draft / _OUTDATED).write_text(json.dumps(outdated), encoding="utf-8")
            for path in _files(draft):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        finish_saving(folder)
    except BaseException:
        finish_saving(folder)  # interrupted after the rename: other programs would see a mixture
        raise


def finish_saving(folder: Path) -> None:
    """Complete any save that was cut short after its draft was whole."""
    for ready in sorted(folder.glob(f"{_READY}*")):
        # Another process may be doing the same, so a file that has gone is one that is done.
        with suppress(FileNotFoundError):
            for name in json.loads((ready / _OUTDATED).read_text(encoding="utf-8")):
                if (folder / name).parent.resolve().is_relative_to(folder.resolve()):
                    (folder / name).unlink(missing_ok=True)
            (ready / _OUTDATED).unlink()
        for path in _files(ready):
            target = folder / path.relative_to(ready)
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                path.replace(target)
        shutil.rmtree(ready, ignore_errors=True)


def _files(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]

"""A file of a server's finished work, so that a run that is repeated asks only for the rest."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

FORMAT, VERSION = "lmcredit server journal", 1
SAME_MODEL = 0.25  # nats; a server in half precision repeats its log-probs only roughly


class Journal:
    """JSON Lines: a header, then `[hash of a job, its result]` for each job as it finishes.

    `fingerprint` is the model's highest log-probs after a fixed prompt.
    """

    def __init__(self, path: str | Path, model: str, fingerprint: list[float]) -> None:
        self._path, self._lock = Path(path).expanduser().absolute(), threading.Lock()
        self._results: dict[str, Any] = {}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        header = {"format": FORMAT, "version": VERSION, "model": model, "fingerprint": fingerprint}
        with self._path.open("a+b") as file:
            if not file.tell():
                file.write(json.dumps(header).encode())
            file.seek(0)
            self._check_header(file.readline(), model, fingerprint)
            for line in file:
                with contextlib.suppress(ValueError):  # a line that a crash cut short
                    key, self._results[key] = json.loads(line)

    def _check_header(self, line: bytes, model: str, fingerprint: list[float]) -> None:
        header = None
        with contextlib.suppress(ValueError):
            header = json.loads(line)
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise ValueError(f"{self._path} is not a journal; name a new file")
        if header["version"] > VERSION:
            raise ValueError(f"{self._path} was written by a later lmcredit; upgrade to read it")
        gaps = [abs(a - b) for a, b in zip(header["fingerprint"], fingerprint, strict=False)]
        if header["model"] != model or max(gaps) > SAME_MODEL:
            raise ValueError(
                f"{self._path} holds the work of {header['model']!r}, and the server now has"
                " another model or other weights; name a new file"
            )

    def recall(self, job: object, compute: Callable[[], Any]) -> Any:
        """What was stored for `job`, or else `compute()`, which is stored. Both must be JSON."""
        key = hashlib.sha256(json.dumps(job).encode()).hexdigest()
        if key not in self._results:
            result = compute()
            # The break comes first, so that a line after a torn one is whole.
            with self._lock, self._path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps([key, result]))
            self._results[key] = result
        return self._results[key]

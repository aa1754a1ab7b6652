"""Which part of a result is which output."""

import dataclasses
import itertools
import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from lmcredit.testing.signature import Signature
from lmcredit.testing.text import as_array


class Part(NamedTuple):
    label: str  # its key, its field, or its text in the `return` statement
    pick: str | None  # source text that selects it from the result
    value: Any


def outputs(signature: Signature, returned: Any, rank: int, swapped: bool) -> dict[str, Part]:
    """Parts with a known name are that output, and the others are taken in order."""
    patterns, named, unnamed = signature.contract.outputs, {}, []
    for part in _parts(signature, returned, rank):
        fits = [name for name in patterns if re.search(patterns[name], part.label.lower())]
        if len(fits) == 1 and fits[0] not in named:
            named[fits[0]] = part
        elif not isinstance(part.value, Mapping | str):
            unnamed.append(part._replace(label="") if fits else part)
    # Beside an output with a known name, one with some other name is something else.
    rest = [part for part in unnamed if not (named and part.label)]
    free = [name for name in [*patterns][:2] if name not in named]
    named |= dict(zip(free[:: -1 if swapped else 1], rest, strict=False))
    return {
        name: named[name] for name in patterns if name in named and named[name].value is not None
    }


def _parts(signature: Signature, returned: Any, rank: int) -> list[Part]:
    labels, patterns = signature.returned, signature.contract.outputs
    if returned is None:  # a method that stores its results
        stored = itertools.product((signature.owner, *signature.records.values()), patterns)
        return [Part(key, None, getattr(x, key)) for x, key in stored if hasattr(x, key)]
    if isinstance(returned, Mapping):
        return [Part(str(key), f"[{key!r}]", value) for key, value in returned.items()]
    keys = getattr(returned, "_fields", None)
    if dataclasses.is_dataclass(returned):
        keys = [field.name for field in dataclasses.fields(returned)]
    if keys or isinstance(returned, SimpleNamespace):
        return [Part(key, f".{key}", getattr(returned, key)) for key in keys or vars(returned)]
    pair = isinstance(returned, list) and len(returned) == 2 and as_array(returned[0]).ndim == rank
    if pair or isinstance(returned, tuple):
        labels = labels if len(labels) == len(returned) else [""] * len(returned)
        return [Part(labels[i], f"[{i}]", value) for i, value in enumerate(returned)]
    # Some code calls its advantages `returns`, so a lone variable is believed only as the first.
    first = next(iter(patterns))
    if len(labels) == 1 and re.search(patterns[first], labels[0].lower()):
        return [Part(labels[0], "", returned)]
    return [Part(signature.name if "returns" in patterns else "", "", returned)]

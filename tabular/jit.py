"""How this project compiles a kernel."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

PACKAGE = Path(__file__).parent

# Learning kernels allocate nothing. With Numba's runtime on, every call between two of their
# helpers would still count references to each array that it passes.
BARE: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
CHECKED: dict[str, Any] = {"boundscheck": True}
# Only compiled code calls these, and a wrapper for Python would take as long again to compile.
UNWRAPPED: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class Struct:
    """A plain class whose numbers, arrays and methods learning kernels can use too."""


def compiled(function: Callable[..., Any], *used: ModuleType, **options: Any) -> Callable[..., Any]:
    """Compile with Numba, free of the GIL and cached on disk.

    Kernels are serial on purpose: Numba's own pool overwrites torch's thread count and does not
    survive a fork, so callers that want more cores bring their own threads.

    Numba notices edits only to the file that holds a kernel, so the cache's name also carries a
    digest of the files beside it and of the rules, or of this whole package for a kernel in it,
    and likewise of any other modules that it has `used`.
    """
    for file in function.__code__.co_filename, *(module.__file__ for module in used):
        function.__qualname__ += f"_{_source_digest(Path(str(file)).parent)}"
    try:
        return numba.njit(nogil=True, cache=True, **options)(function)
    except RuntimeError:  # a read-only installation has nowhere to cache
        return numba.njit(nogil=True, **options)(function)


def inlined(function: Function) -> Function:
    """Let learning kernels call a plain function, which must not allocate, at no cost."""
    return register_jitable(forceinline=True, **BARE)(function)


def out_of_line(method: Function) -> Function:
    """Mark a method that is too long to be worth copying into each of its callers."""
    _out_of_line.add(method)
    return method


_out_of_line: set[Any] = set()


@cache
def helper(method: Callable[..., Any], checked: bool) -> Any:
    """A method of a `Struct`, for kernels to call. If `checked`, a bad index is an `IndexError`."""
    options = (CHECKED if checked else BARE) | UNWRAPPED
    return numba.njit(method, forceinline=method not in _out_of_line, **options)


def renamed(function: Any, name: str) -> Callable[..., Any]:
    """A copy, which gets a cache file of its own."""
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__qualname__ = name
    return copy


@cache
def _source_digest(folder: Path) -> str:
    folder = PACKAGE if folder.is_relative_to(PACKAGE) else folder
    sources = sorted({*folder.rglob("*.py"), PACKAGE / "rules.py"})
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]

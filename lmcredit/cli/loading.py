"""Finding the user's function from its name on the command line."""

import contextlib
import inspect
import runpy
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def load_function(target: str) -> Callable[..., Any]:
    source, _, name = target.rpartition(":")
    if not (source and name):
        raise ValueError(f"expected module:function or file.py:function, got {target!r}")
    is_file = source.endswith(".py")
    # An installed command, unlike `python`, does not look for modules beside the user's code.
    sys.path.insert(0, str(Path(source).resolve().parent if is_file else Path.cwd()))
    try:
        fn = SimpleNamespace(**runpy.run_path(source)) if is_file else import_module(source)
        for part in name.split("."):
            fn = getattr(_instance(fn), part)
    except (Exception, SystemExit) as error:  # a script's own exit code is not a verdict
        raise ValueError(f"cannot load {name!r} from {source!r}: {error!r}") from error
    if not callable(fn):
        raise ValueError(f"{target} is not a function")
    return _instance(fn)


def _instance(owner: Any) -> Any:
    """An object of a class that needs no arguments, so that its methods have their `self`."""
    if inspect.isclass(owner):
        with contextlib.suppress(TypeError):
            return owner()
    return owner

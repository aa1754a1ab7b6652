"""Compiling a learner, and joining it to the loop, which is compiled once for all of them.

Our own learners are cached on disk. A user's is compiled in each process, with every index checked,
and again whenever its code changes, or anything that the code reads.
"""

import dis
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted

from ..jit import BARE, CHECKED, UNWRAPPED, Struct, compiled, renamed
from ..learners.agent import Agent, Step
from ..learners.control import QLearning
from ..learners.learner import Learner
from .structs import Methods, Shared, call_address, shared, struct_type

LIBRARIES = {"tabular", "numba", "numpy", "scipy", *sys.stdlib_module_names}
STEP = numba.typeof(Step(0, 0, 0.0, 0, 0, False, 0.0))

_dispatchers: dict[Hashable, Any] = {}  # of users' functions, by snapshot
_compiling = threading.Lock()  # so that the threads of a sweep compile a learner once


@dataclass
class Linked(Struct):
    """Any compiled learner, as the loop sees it: three addresses."""

    learner: int
    update_at: int
    finish_at: int  # 0 if there is nothing to do

    def update(self, agent: Agent, step: Step) -> None:
        call_address(self.update_at, (self.learner, agent, step))

    def finish(self, agent: Agent) -> None:
        if self.finish_at:
            call_address(self.finish_at, (self.learner, agent))


def link(learner: Any, agent: Any) -> tuple[Any, bool]:
    """Compile a `shared` learner as it stands: (what to give the loop, whether it is a user's)."""
    try:
        own = _own_methods(learner._classes)
        is_users = bool(own) or _is_users(learner._plain)
        if learner._plain is QLearning and not is_users:
            # The cheapest update of all gets a loop of its own: a call would add a fifth to it.
            return learner, False
        with _compiling:
            addresses = _addresses(learner.__class__, agent.__class__, is_users, own)
    except Exception as error:
        raise TypeError(
            f"{type(learner).__name__} cannot be compiled: {error}\n\nCompiled methods may use "
            "numbers, arrays and functions of those, but not super(). They change the table by "
            "agent.move or agent.add, and keep only what start() put on self. With debug=True, "
            "a run is plain Python"
        ) from None
    return shared(Linked(learner._address, *addresses)), is_users


@cache
def _addresses(cls: type, agent: type, checked: bool, own: Methods) -> tuple[int, int]:
    learner = struct_type(cls, checked, own)

    def address(name: str, *more: Any) -> int:
        function = getattr(learner.plain, name)
        if function is Learner.finish:
            return 0
        if checked:
            dispatcher = learner.method(name)
        else:
            dispatcher = _on_disk(function, f"{learner.plain.__name__}.{name}", **UNWRAPPED)
        arguments = learner, struct_type(agent, checked), *more
        dispatcher.compile(numba.void(*arguments))
        result = dispatcher.overloads[arguments]
        return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)

    return address("update", STEP), address("finish")


@cache
def entry_point(function: Callable[..., Any], variant: str = "") -> Callable[..., Any]:
    """A function of the loop, compiled at its first call, for arguments like those.

    Finding their types takes longer than a step, and every run of a `variant` has the same.
    """
    dispatcher, entry = _on_disk(function, function.__qualname__ + variant), None

    def call(*arguments: Any) -> Any:
        nonlocal entry
        entry = entry or dispatcher.compile(tuple(map(_type_of, arguments)))
        return entry(*arguments)

    return call


def _type_of(value: Any) -> Any:
    kind: type = type(value)
    return struct_type(kind) if isinstance(value, Shared) else numba.typeof(value)


@cache
def _on_disk(function: Any, name: str, **options: Any) -> Any:
    return compiled(renamed(function, name), **BARE, **options)


def _own_methods(classes: tuple[type, ...]) -> Methods:
    """The user's methods, apart from those that only ever run in Python."""
    found = []
    for cls in classes:
        members = {name: x for base in cls.__mro__[::-1] for name, x in vars(base).items()}
        for name, x in members.items():
            compilable = isinstance(x, FunctionType) and name != "start" and name[:2] != "__"
            if compilable and _is_users(x):
                found.append((cls, name, _snapshot(x)[1]))
    return tuple(found)


def _snapshot(value: Any, attributes: tuple[str, ...] = ()) -> tuple[Hashable, Any]:
    """(A key that changes whenever the value does, and what Numba is to see in its place.)

    Numba freezes the globals that a function reads, so they belong to its key.
    """
    value = value.py_func if is_jitted(value) else value
    if isinstance(value, FunctionType) and _is_users(value):
        return _function_snapshot(value)
    if isinstance(value, ModuleType) and _is_users(value):
        module, keys = ModuleType(value.__name__), []
        for name in filter(vars(value).__contains__, attributes):
            others = tuple(each for each in attributes if each != name)  # modules import each other
            key, vars(module)[name] = _snapshot(getattr(value, name), others)
            keys.append(key)
        return tuple(keys), module
    if isinstance(value, np.ndarray):
        return (value.dtype, value.shape, value.tobytes()), value.copy()
    if isinstance(value, tuple):
        return (type(value), *(_snapshot(part)[0] for part in value)), value
    return repr(value), value


def _function_snapshot(function: FunctionType) -> tuple[Hashable, Any]:
    code, scope = function.__code__, function.__globals__
    names, attributes = _names(code)
    read = {name: _snapshot(scope[name], attributes) for name in names if name in scope}
    cells = [_snapshot(cell.cell_contents, attributes) for cell in function.__closure__ or ()]
    parts = *read.values(), *cells, _snapshot(function.__defaults__)
    key = code, code.co_filename, *read, *(part[0] for part in parts)
    if key not in _dispatchers:
        scope = {name: value for name, (_, value) in read.items()}
        closure = tuple(CellType(value) for _, value in cells)
        copy = FunctionType(code, scope, None, function.__defaults__, closure)
        _dispatchers.setdefault(key, numba.njit(copy, **CHECKED, **UNWRAPPED))
    return key, _dispatchers[key]


@cache
def _names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals and the attributes that some code reads."""
    steps = list(_instructions(code))
    names = {each.argval for each in steps if each.opname == "LOAD_GLOBAL"}
    attributes = {each.argval for each in steps if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    return tuple(names), tuple(attributes)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _is_users(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return (name or "").partition(".")[0] not in LIBRARIES

"""What a function takes and gives, as far as its names say.

Meaning comes from names and never from trying, or a bug could pass as another convention.
"""

import ast
import builtins
import contextlib
import copy
import functools
import inspect
import itertools
import keyword
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from numbers import Real
from types import CodeType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from lmcredit.testing.contract import Contract, Role

_AFFIXES = (
    r"^(_|m?b_|batch_|all_|per_token_|token_(level_)?)|_(t|buf|buffer|list|seq|batch|tensor)$"
)
_RECORDS = (
    r"self|cls|cfg|\w*config|args|hp|h?params|batch|data|inputs|rollouts?|traj(ectory)?|buffer"
    r"|storage|episode|steps|transitions|experience"
)
_ANNOTATIONS = {"tensors": r"Tensor", "arrays": r"(?i)ndarray", "lists": r"(?i)list|sequence"}


class Slot(NamedTuple):
    """A parameter or, with a `holder`, an attribute or key of that object."""

    name: str
    holder: Any = None
    container: str = ""  # as annotated
    current: Any = None  # the attribute's own value


Binding = list[tuple[Slot, Role]]


def _series(record: object) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if np.iterable(value)}


class Record(SimpleNamespace):
    """Stands in for a config or a batch, however it is read: by attribute, by key or by step."""

    def __getattr__(self, name: str) -> Any:
        return self if re.fullmatch(_RECORDS, name) else super().__getattribute__(name)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return vars(self)[key]
        return Record(**{name: steps[key] for name, steps in _series(self).items()})

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, value)

    def __len__(self) -> int:
        return max(map(len, _series(self).values()), default=1)

    def __contains__(self, key: str) -> bool:
        return key in vars(self)

    def keys(self) -> list[str]:
        return [*vars(self)]

    def get(self, key: str, default: Any = None) -> Any:
        return vars(self).get(key, default)


class Signature:
    """Every way to match a function's parameters and attributes to a contract's roles."""

    def __init__(self, fn: Callable[..., Any], contract: Contract) -> None:
        self.contract = contract
        self.fn, self.body, self.owner = _on_a_copy(fn)
        name = getattr(fn, "__name__", "")
        self.name = name if name.isidentifier() and not keyword.iskeyword(name) else "fn"
        self.mentions = _mentions(self.body, self.owner)
        self.parameters = _parameters(self.fn)
        self.records: dict[str, Any] = {}  # parameters that get an object with slots in it
        self.constants: dict[str, Any] = {}  # settings that can be read and not set
        self.derived = False  # whether the object has numbers that may follow from its settings
        self.choices: list[tuple[Slot, list[Role]]] = []
        self.unknown = self._by_name()
        guesses = len(self.unknown) + len(contract.assumed.keys() - self._gives())
        self.likelihood = len(self.choices) + len(self.constants) - guesses
        self.guessed: list[str] = []  # parameters that only their position gave a meaning
        self.bindings = self._by_position()

    def _roles(self, name: str, spare: bool = True) -> list[Role]:
        spellings = name, name.lower(), re.sub(_AFFIXES, "", name.lower())
        roles = (role for role in self.contract.roles if spare or not role.spare)
        return [role for role in roles if any(re.fullmatch(role.names, s) for s in spellings)]

    def _gives(self) -> set[str]:
        """What the names most likely stand for."""
        likely = (r for _, roles in self.choices for r in roles if r is roles[0] or not r.meaning)
        words = (role.gives.split() for role in likely)
        return {*itertools.chain(*words), *self.constants}

    def _by_name(self) -> list[str]:
        """Match what has a known name, and return the parameters that are left."""
        record, unknown = Record(), []
        for position, (name, p) in enumerate(self.parameters.items()):
            required = p.default is p.empty
            guard = isinstance(p.default, float) and 0 < p.default < 1e-4  # an `eps`, and no clip
            if guard or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                continue
            if roles := self._roles(name, spare=required):
                self.choices.append((_slot(p), roles))
            elif re.fullmatch(_RECORDS, name) and p.default is not None:
                self.records[name] = record if required else _copied(p.default)
            elif required or self._stands_in(position, p):
                unknown.append(name)
        for holder in (self.owner, *self.records.values()):
            self._attributes(holder)
        if inspect.isfunction(self.body):
            with contextlib.suppress(ValueError):  # a closure whose cell is still empty
                scope = inspect.getclosurevars(self.body)
                self._attributes({**scope.globals, **scope.nonlocals}, writable=False)
        if any(given is record for given in self.records.values()):
            for name in sorted(self.mentions - self.parameters.keys() - vars(builtins).keys()):
                self._add(Slot(name, record), spare=False)
        return unknown

    def _stands_in(self, position: int, parameter: Parameter) -> bool:
        """Tell a renamed optional argument from a setting of the function's own, like `eps`."""
        contract, default = self.contract, parameter.default
        if position < len(contract.parameters):
            setting = contract.is_setting(contract.parameters[position])
            return setting and isinstance(default, float)
        foreign = any(all(role.meaning for role in roles) for _, roles in self.choices)
        whole = position < len(contract.parameters + contract.extras) <= len(self.parameters)
        return default is None and whole and not foreign

    def _add(self, slot: Slot, spare: bool) -> None:
        given = {roles[0].key for s, roles in self.choices if s.holder is None and len(roles) == 1}
        if roles := [r for r in self._roles(slot.name, spare) if r.key not in given]:
            self.choices.append((slot, roles))

    def _attributes(self, holder: Any, writable: bool = True, depth: int = 2) -> None:
        """Find the attributes that the code reads, such as `self.gamma` or `self.cfg.gamma`."""
        # A rate that the code never reads counts too, for that may be the bug.
        held = [*getattr(holder, "__dict__", ())] if writable else []
        rates = {n for n in held if any(r.key in self.contract.assumed for r in self._roles(n))}
        for name, value, settable in _read(holder, self.mentions | rates):
            roles = self._roles(name, spare=False)
            if roles and writable and settable:
                self._add(Slot(name, holder, current=value), spare=False)
            elif roles and isinstance(value, Real):
                keys = {role.key for role in roles if not role.build} - self._gives()
                self.constants |= {k: value for k in keys if self.contract.is_setting(k)}
            elif isinstance(value, float | torch.Tensor | np.ndarray):
                self.derived |= writable
            elif depth > 1 and (isinstance(value, Mapping) or hasattr(value, "__dict__")):
                if writable and settable:
                    put(holder, name, value := _copied(value))
                self._attributes(value, writable and settable, depth - 1)

    def _by_position(self) -> list[Binding]:
        """Fill the unknown parameters with the missing arguments, in lmcredit's order."""
        contract, gives = self.contract, self._gives()
        missing = [key for key in (*contract.parameters, *contract.extras) if key not in gives]
        ordered = [n for n in self.unknown if self.parameters[n].kind != Parameter.KEYWORD_ONLY]
        for name, key in list(zip(ordered, missing, strict=False)):
            roles = self._roles(key) + (self._roles("dones") if key == "mask" else [])
            self.choices.append((_slot(self.parameters[name]), roles))
            self.unknown.remove(name)
            self.guessed.append(name)
            missing.remove(key)
        self.unknown = [n for n in self.unknown if self.parameters[n].default is Parameter.empty]
        kinds, tails = {p.kind for p in self.parameters.values()}, [list[str]()]
        if Parameter.VAR_POSITIONAL in kinds:
            tails = [missing, [key for key in missing if key not in contract.extras]]
        elif Parameter.VAR_KEYWORD in kinds:
            tails = [
                [key for key in missing if key in contract.parameters and contract.is_setting(key)]
            ]
        own = {role.key: role for role in contract.roles if not role.meaning}
        slots = [slot for slot, _ in self.choices]
        bindings = [
            [*zip(slots, roles, strict=True), *((Slot(key), own[key]) for key in tail)]
            for tail in tails
            for roles in itertools.product(*(roles for _, roles in self.choices))
        ]
        bindings = [binding for binding in bindings if self._complete(binding)]
        fewest = min(map(_repeats, bindings), default=0)
        return [b for b in bindings if _repeats(b) == fewest and not self.unknown]

    def _complete(self, binding: Binding) -> bool:
        def met(role: Role) -> bool:
            others = features([pair for pair in binding if pair[1] is not role])
            required = not role.requires or not others.isdisjoint(role.requires.split())
            return required and role.excludes not in others

        given = features(binding) | self.constants.keys()
        return given >= set(self.contract.required) and all(met(role) for _, role in binding)

    @property
    def says_right_padded(self) -> bool:
        """Whether its docstring promises right padding, and speaks of no other mask."""
        text = (inspect.getdoc(self.body) or "").lower()
        other = re.search(
            r"gap|tool|left|turn\b|turns|observation|hole|skip", text.replace("return", "")
        )
        return bool(re.search(r"right[- ]pad|padded on the right", text)) and not other

    @functools.cached_property
    def returned(self) -> list[str]:
        """The names in each item of the last `return`; "" for a sum, a negation or a comparison."""
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(self.body))).body[0]
        except (OSError, TypeError, SyntaxError):
            return []
        last = tree.body[-1] if isinstance(tree, ast.FunctionDef) else None
        while isinstance(last, ast.With):
            last = last.body[-1]
        if not isinstance(last, ast.Return) or last.value is None:
            return []
        items = last.value.elts if isinstance(last.value, ast.Tuple) else [last.value]
        changing = ast.Add | ast.Sub | ast.Invert | ast.Not | ast.Compare
        return [
            "" if any(isinstance(node, changing) for node in ast.walk(item)) else ast.unparse(item)
            for item in items
        ]


def features(binding: Binding) -> set[str]:
    return {word for _, role in binding for word in role.gives.split()}


def put(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, dict):
        holder[name] = value
    elif isinstance(holder, torch.nn.Module):
        vars(holder)[name] = value
    else:
        object.__setattr__(holder, name, value)  # a config is often frozen


def _repeats(binding: Binding) -> int:
    return len(binding) - len({role.key for _, role in binding})


def _slot(parameter: Parameter) -> Slot:
    named = [k for k, word in _ANNOTATIONS.items() if re.search(word, str(parameter.annotation))]
    number = parameter.annotation in (int, float, bool, "int", "float", "bool")
    named = ["lists"] if number else named
    return Slot(parameter.name, container=named[0] if len(named) == 1 else "")


def _parameters(fn: Callable[..., Any]) -> Mapping[str, Parameter]:
    try:
        return inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters
    except ValueError:
        return inspect.signature(lambda *args: None).parameters


def _copied(owner: Any) -> Any:
    """A copy that can be set and called without a trace on the original. Models are shared."""
    twin = copy.copy(owner)
    if twin is not owner:
        for name, value in list(getattr(twin, "__dict__", {}).items()):
            if isinstance(value, list | dict | set | np.ndarray):
                put(twin, name, copy.copy(value))
            elif type(value) is torch.Tensor:
                put(twin, name, value.detach().clone())
    return twin


def _on_a_copy(fn: Any) -> tuple[Any, Any, Any]:
    """What to call, the plain function behind it, and the copy of its object that it now uses."""
    if isinstance(fn, functools.partial):
        inner, body, owner = _on_a_copy(fn.func)
        return functools.partial(inner, *fn.args, **fn.keywords), body, owner
    if inspect.ismethod(fn):
        owner = _copied(fn.__self__)
        return MethodType(fn.__func__, owner), inspect.unwrap(fn.__func__), owner
    method = getattr(type(fn), "forward", type(fn).__call__)
    if inspect.isfunction(method):
        return (owner := _copied(fn)), inspect.unwrap(method), owner
    return fn, inspect.unwrap(fn), None


def _mentions(body: Any, owner: Any) -> set[str]:
    """Every attribute name and string in the code, and in the methods that it names."""
    names: set[str] = set()
    pending = [getattr(body, "__code__", None)]
    while pending:
        if isinstance(code := pending.pop(), CodeType):
            new = {n for n in code.co_names + code.co_consts if isinstance(n, str)} - names
            names |= new
            methods = (inspect.unwrap(getattr(type(owner), name, len)) for name in new)
            pending += [*code.co_consts, *(getattr(method, "__code__", None) for method in methods)]
    return names


def _read(holder: Any, names: set[str]) -> Iterator[tuple[str, Any, bool]]:
    """Those of `names` that are data of the holder: name, value, and whether it can be set."""
    for name in sorted(names):
        with contextlib.suppress(Exception):  # absent, or a property that fails
            value = holder[name] if isinstance(holder, dict) else getattr(holder, name)
            computed = isinstance(getattr(type(holder), name, None), property)
            if not (callable(value) or inspect.ismodule(value)):
                yield name, value, not (computed or isinstance(holder, type | tuple))

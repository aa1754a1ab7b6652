"""Calling somebody's function on a case, in one convention, and writing that call down."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from lmcredit.testing.cases import Case, right_padded, shape, take
from lmcredit.testing.contract import Result, Role
from lmcredit.testing.outputs import outputs
from lmcredit.testing.signature import Binding, Signature, Slot, features, put
from lmcredit.testing.text import as_array, describe, literal, show

Arrange = Callable[[np.ndarray, Case], np.ndarray]
Arguments = list[tuple[Slot, Role, Any]]


class Layout(NamedTuple):
    """How a case's per-token and per-row arrays are arranged for the function."""

    name: str
    tokens: Arrange = lambda x, _: x
    rows: Arrange = lambda x, _: x
    single: bool = False  # one episode, or one group, at a time

    def __call__(self, x: np.ndarray, case: Case) -> np.ndarray:
        return (self.tokens if x.ndim == 2 else self.rows)(x, case) if x.ndim else x


BATCH, SCORES = Layout("[B, T]"), Layout("[B]")
PACKED = Layout("packed", lambda x, case: x[case["mask"][:, ::-1].cumsum(1)[:, ::-1] > 0])


@dataclass(frozen=True, eq=False)
class Caller:
    """A function, and one convention in which to call it."""

    signature: Signature
    binding: Binding
    layout: Layout
    container: str
    fixed: Mapping[str, Any]  # settings that the function has and does not take
    mask_dtype: torch.dtype
    flag_dtype: torch.dtype
    ids: str  # the container of ids
    swapped: bool = False  # whether outputs that have no name come in the other order

    @cached_property
    def takes(self) -> set[str]:
        rows = set() if self.layout.single else {"batch"}
        return features(self.binding) - self.fixed.keys() | rows

    @cached_property
    def native(self) -> bool:
        """Whether the function takes its arguments in lmcredit's own form."""
        contract = self.signature.contract
        own = all(slot.holder is None and not role.meaning for slot, role in self.binding)
        plain = self.layout in (BATCH, SCORES) and self.container in ("tensors", "arrays")
        return own and plain and self.takes >= {*contract.parameters}

    def fit(self, case: Case) -> Case | None:
        """The case as this function would see it; None if its signature cannot express it."""
        if "mask" in case and "mask" not in self.takes:
            told = right_padded(case["mask"]) if "lengths" in self.takes else case["mask"].all()
            if not told:
                return None
        torch_only = case.get("dtype") == torch.bfloat16 or case.get("requires_grad")
        if torch_only and self.container != "tensors":
            return None
        if self.layout.single and shape(self.first(case)) != shape(case):
            return None
        return self.signature.contract.fit({**case, **self.fixed}, self.takes | self.fixed.keys())

    def first(self, case: Case) -> Case:
        """As much of the case as one call can take."""
        if not self.layout.single:
            return case
        rows = np.flatnonzero(case["groups"] == case["groups"][0]) if "groups" in case else [0]
        return take(case, rows, axis=0)

    def __call__(self, case: Case) -> Result:
        try:
            arguments = self._arguments(case)
            positional, keywords = self._passed(arguments)
            with torch.enable_grad():
                returned = self.signature.fn(*positional.values(), **keywords)
                result = self._read(returned, case, {role.key: x for _, role, x in arguments})
        except Exception as error:
            return Result(error=describe(error))
        if case.get("watched"):
            result.changed = [
                slot.name
                for (slot, _, x), (*_, fresh) in zip(arguments, self._arguments(case), strict=True)
                if slot.holder is None and as_array(x).tobytes() != as_array(fresh).tobytes()
            ]
        return result

    def places(self, case: Case, output: str) -> np.ndarray:
        """For each entry of an output, as the function lays it out, its flat index in the case."""
        size = shape(case)[: self.signature.contract.ranks[output]]
        return self._layout(case)(np.arange(np.prod(size)).reshape(size), case)

    def __str__(self) -> str:
        notes = [f"`{slot.name}` {role.meaning}" for slot, role in self.binding if role.meaning]
        held = [f"`{slot.name}`" for slot, _ in self.binding if slot.holder is not None]
        notes += [f"{', '.join(held)} set on a copy of the object"] * bool(held)
        notes += [f"{key} stays {value:g}" for key, value in self.fixed.items()]
        notes += ["the returns come first"] * self.swapped
        return "; ".join([f"{self.layout.name} {self.container}", *notes])

    def show(self, case: Case) -> str:
        """The arguments, briefly. An ending is left out where it is the plain one."""
        plain = "truncated" in case and not (case["truncated"].any() or case["bootstrap"].any())
        shown = [
            f"{slot.name}={show(value)}"
            for slot, role, value in self._arguments(case)
            if not (role.spare or (plain and role.key in ("truncated", "bootstrap")))
        ]
        return ", ".join(shown + [f"{k}={case[k]}" for k in ("dtype", "mask_dtype") if k in case])

    def source(self, case: Case, name: str) -> list[str]:
        """Lines that build the arguments and make the call; none if one call is not enough."""
        arguments = self._arguments(case)
        held = self.signature.records or any(slot.holder is not None for slot, *_ in arguments)
        if held or self.signature.contract.differentiated:
            return []
        positional, keywords = self._passed(arguments)
        passed = [*positional, *(f"{key}={key}" for key in keywords)]
        lines = [f"{key} = {literal(value)}" for key, value in (positional | keywords).items()]
        return ["import torch\n", *lines, f"result = {name}({', '.join(passed)})"]

    def _layout(self, case: Case) -> Layout:
        return PACKED if case.get("packed") else self.layout

    def _arguments(self, case: Case) -> Arguments:
        packed = self._layout(case) is PACKED
        bound = (pair for pair in self.binding if packed or pair[1].key != "cu_seqlens")
        return [(slot, role, self._convert(slot, role, case)) for slot, role in bound]

    def _passed(self, arguments: Arguments) -> tuple[dict[str, Any], dict[str, Any]]:
        """Set the attributes, and split the other arguments into positional ones and keywords."""
        keywords, parameters = {**self.signature.records}, self.signature.parameters
        positional: dict[str, Any] = {}
        for slot, _, value in arguments:
            put(keywords if slot.holder is None else slot.holder, slot.name, value)
        for name, parameter in parameters.items():
            if parameter.kind == parameter.VAR_POSITIONAL:
                positional |= {k: keywords.pop(k) for k in [*keywords] if k not in parameters}
            if name not in keywords or parameter.kind == parameter.KEYWORD_ONLY:
                break
            positional[name] = keywords.pop(name)
        return positional, keywords

    def _convert(self, slot: Slot, role: Role, case: Case) -> Any:
        value = role(case)
        container = slot.container or (self.ids if role.containers else self.container)
        if isinstance(value, np.ndarray):
            plain = case.get("tensors") and not (slot.container or role.meaning)
            value, container = self._layout(case)(value, case), "tensors" if plain else container
        elif not isinstance(value, tuple):
            return value
        array = np.array(value, order="C")
        if container == "lists" and array.dtype != bool:
            return array.tolist()
        tensor = torch.from_numpy(array)
        if array.dtype == bool:
            as_mask = case.get("mask_dtype", self.mask_dtype)
            tensor = tensor.to(as_mask if role.key == "mask" else self.flag_dtype)
        elif array.dtype == float:
            tensor = tensor.to(case.get("dtype", torch.float32))
        if role.key in case.get("requires_grad", ()):
            tensor.requires_grad_()
        if container == "lists of tensors" and np.ndim(role(case)) == 2:
            return list(tensor)
        if container == "lists":
            return tensor.tolist()
        return tensor.numpy() if container == "arrays" else tensor

    def _read(self, returned: Any, case: Case, arguments: dict[str, Any]) -> Result:
        contract, result = self.signature.contract, Result()
        rank = self.places(case, next(iter(contract.outputs))).ndim
        for name, (_, pick, value) in outputs(self.signature, returned, rank, self.swapped).items():
            judged = contract.observe(value, arguments) if contract.observe else value
            array, places = as_array(judged), self.places(case, name)
            if array.shape != places.shape and (self.native or not _alike(array, places)):
                result.error = f"{name} has shape {list(array.shape)}, not {list(places.shape)}"
                result.malformed = True
                continue
            result.outputs[name] = np.zeros(shape(case)[: contract.ranks[name]])
            result.outputs[name].flat[places.ravel()] = array.ravel()
            result.attached += [name] * getattr(judged, "requires_grad", False)
            if pick is not None and judged is value and self.container != "lists of tensors":
                result.picks[name] = pick
        return result if result.outputs or result.error else Result({}, "it returns no array", True)


def _alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the shapes differ only by flattening, or by axes of length 1."""
    flat = 1 in (first.ndim, second.ndim) and first.size == second.size
    return flat or first.squeeze().shape == second.squeeze().shape

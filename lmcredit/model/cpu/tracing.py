"""Watching a decoder layer's own code take one token of one row, and writing down what it does.

Nothing here knows an architecture. Any operation that is not listed, such as reading a tensor's
value to choose a branch, raises `Untraceable`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partialmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function

from lmcredit.model.cpu.instructions import (
    DTYPES,
    Code,
    Instruction,
    Operand,
    Place,
    matrix_operand,
)
from lmcredit.model.cpu.memory import FLOAT, LINE

_WIDTH = 2**24 + 1  # of the stand-in cache: past any window, so that a cut shows
_QUESTIONS = {"__get__", "size", "dim", "numel", "is_contiguous", "is_floating_point"}
# Each gives views or else a copy, of the same numbers in the same order.
_REARRANGEMENTS = {
    *("view", "view_as", "reshape", "flatten", "transpose", "permute", "squeeze", "unsqueeze"),
    *("expand", "split", "chunk", "unbind", "getitem", "contiguous", "to", "float", "type_as"),
}


class Untraceable(Exception):
    pass


def require(condition: object, what: str) -> None:
    if not condition:
        raise Untraceable(what)


def is_mask(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bool and tensor.shape[1:-1] == (1, 1)


class TracedCache:
    """Stands for the cache. It can be updated, and nothing else."""

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        return handle_torch_function(self.update, (keys,), keys, values, layer_idx)

    def __getattr__(self, name: str) -> Any:
        raise Untraceable(f"it reads the cache's {name}")


class Tracer(TorchFunctionMode):
    """Each method `_name` stands for the torch functions of that name. It is given a call that
    makes a tensor of the result's shape, and then their arguments."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.instructions: list[Instruction] = []
        self.scratch = 0  # bytes for each row
        self.constants: list[Tensor] = []  # which the instructions point into
        self.cached: tuple[int, Tensor] | None = None  # the cache's layer, and a token's keys
        self._dtypes = torch.float32, dtype
        # By a storage's address. Holding the tensor keeps that from being used again.
        self._homes: dict[int, tuple[int, int, Tensor]] = {}
        self._stand_ins: dict[int, tuple[int | None, Tensor]] = {}
        self._inputs, self._masked = 0, False

    def given(self, tensor: Tensor) -> Tensor:
        """What to trace with, in place of an argument that has one row or several."""
        if is_mask(tensor):
            require(not self._masked, "it takes two masks")
            self._masked = True
            return self._stand_in(Place.MASK, tensor.new_empty(1, 1, 1, _WIDTH, device="meta"))
        if tensor.dtype not in DTYPES:
            return self._stand_in(None, torch.empty_like(tensor[:1], device="meta"))
        row = tensor.new_zeros(1, *tensor.shape[1:])
        self._homes[row.data_ptr()] = Place.INPUTS + self._inputs, 0, row
        self._inputs += 1
        return row

    def _update(self, _: Any, keys: Tensor, values: Tensor, layer: int) -> Any:
        require(self.cached is None and keys.shape == values.shape, "its cache is unusual")
        (one, heads, token, depth), self.cached = keys.shape, (layer, keys)
        require(one == token == 1 and keys.dtype == values.dtype, "its cache is unusual")
        whole = []
        for place, new in (Place.KEYS, keys), (Place.VALUES, values):
            target, source = Operand(place, step=keys.element_size()), self._packed(new)
            source = source._replace(stride=depth * FLOAT)
            self._emit(Code.APPEND, heads, depth, target, source)
            stand_in = new.new_empty(1, heads, _WIDTH, depth, device="meta")
            whole.append(self._stand_in(place, stand_in))
        return tuple(whole)

    def finish(self, result: Any) -> None:
        require(type(result) is Tensor and self.cached, "it is not a plain attention layer")
        target = torch.empty(result.shape, dtype=result.dtype, device="cpu")
        self._homes[target.data_ptr()] = Place.RESULT, 0, target
        self._write(Code.MUL, target, result)

    def __torch_function__(
        self, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in _QUESTIONS:
            return function(*args, **kwargs)
        name = name[2:-2] if name.startswith("__") else name
        if name in _REARRANGEMENTS:
            return self._rearranged(name, function(*args, **kwargs), *args)
        require(rule := _RULES.get(name), f"it calls {name}")
        return rule(self, lambda: function(*args, **kwargs), *args, **kwargs)  # type: ignore[misc]

    def _rearranged(self, name: str, result: Any, source: Tensor, *given: Any) -> Any:
        if source.is_meta:  # only what repeats each head of the cache, or changes nothing
            require(name in ("getitem", "expand", "reshape", "contiguous"), "it reads its cache")
            require(result.shape[-2:] == source.shape[-2:], "it cuts its cache")
            require(name == "reshape" or result.shape[1] == source.shape[1], "it moves heads")
            return self._stand_in(self._role(source), result)
        if type(result) is tuple or _storage(result) == _storage(source):
            require(type(result) is tuple or result.dtype == source.dtype, "it reads bits")
            return result
        require(name != "getitem", "it gathers")
        if _storage(source) not in self._homes:
            require(result.numel() <= 2**16, "it copies its weights")
            return result
        require(result.shape == source.shape or result.is_contiguous(), "it copies out of order")
        self._write(Code.MUL, self._new(result).view(source.shape), source)
        return result

    def _pointwise(self, code: Code, call: Callable[[], Tensor], a: Any, b: Any = 1.0) -> Tensor:
        return self._write(code, self._new(call()), a, b)

    _add, _sub = partialmethod(_pointwise, Code.ADD), partialmethod(_pointwise, Code.SUB)
    _mul, _div = partialmethod(_pointwise, Code.MUL), partialmethod(_pointwise, Code.DIV)
    _rsqrt, _sigmoid = (
        partialmethod(_pointwise, Code.RSQRT),
        partialmethod(_pointwise, Code.SIGMOID),
    )

    def _neg(self, call: Callable[[], Tensor], x: Tensor) -> Tensor:
        return self._pointwise(Code.MUL, call, x, -1.0)

    def _pow(self, call: Callable[[], Tensor], x: Tensor, exponent: Any = 2) -> Tensor:
        require(isinstance(exponent, int | float) and exponent == 2, "it takes a power")
        return self._pointwise(Code.MUL, call, x, x)

    def _activation(self, code: Code, call: Any, x: Tensor, inplace: bool = False) -> Tensor:
        require(not inplace, "it works in place")
        return self._pointwise(code, call, x)

    _relu, _silu = partialmethod(_activation, Code.RELU), partialmethod(_activation, Code.SILU)

    def _gelu(self, call: Callable[[], Tensor], x: Tensor, approximate: str = "none") -> Tensor:
        return self._pointwise(Code.GELU if approximate == "none" else Code.GELU_TANH, call, x)

    def _dropout(self, _: Any, x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        require(not training or not p, "it is random")
        return x

    def _mean(self, call: Any, x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
        require(dim in (-1, x.ndim - 1), "it reduces an outer dimension")
        result, depth = self._new(call()), x.shape[-1]
        require(result.is_contiguous(), "it reduces out of order")
        target = self._operand(result)._replace(stride=FLOAT)
        source = self._packed(x)._replace(stride=depth * FLOAT)
        self._emit(Code.MEAN, result.numel(), depth, target, source)
        return result

    def _layer_norm(
        self, _: Any, x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        require(len(shape) == 1, "it normalises several dimensions")
        with self:
            x = x - x.mean(-1, keepdim=True)
            x = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
            x = x if weight is None else x * weight
            return x if bias is None else x + bias

    def _cat(self, call: Callable[[], Tensor], parts: Sequence[Tensor], dim: int = 0) -> Tensor:
        result = self._new(call())
        targets = result.split([part.shape[dim] for part in parts], dim)
        for target, part in zip(targets, parts, strict=True):
            self._write(Code.MUL, target, part)
        return result

    def _linear(self, _: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        found = matrix_operand(weight)
        require(found and _storage(weight) not in self._homes, "its weights are unusual")
        require(x.numel() == weight.shape[1], "it has several vectors for a token")
        self.constants.append(weight.detach())
        result = self._new(x.new_zeros(*x.shape[:-1], len(weight)))
        self._write(Code.MUL, result, 0.0 if bias is None else bias)
        code, operand = found  # type: ignore[misc]
        self._emit(code, *weight.shape, self._operand(result), self._packed(x), operand)
        return result

    def _addmm(self, call: Any, bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return self._linear(call, x, weight.T, bias)

    def _scaled_dot_product_attention(
        self,
        _: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        roles = [self._role(x) for x in (key, value, attn_mask) if x is not None]
        require(
            roles == [Place.KEYS, Place.VALUES, Place.MASK][: len(roles)],
            "it attends to something else",
        )
        require(not dropout_p and not is_causal and self.cached, "its attention is unusual")
        require(self._masked == (attn_mask is not None), "it ignores its mask")
        keys = self.cached[1]  # type: ignore[index]
        heads, depth = keys.shape[1], keys.shape[3]
        scaled, result = (self._new(query.new_zeros(query.shape)) for _ in range(2))
        self._write(Code.MUL, scaled, query, depth**-0.5 if scale is None else scale)
        self._write(Code.MUL, result, 0.0)
        queries = self._operand(scaled)._replace(stride=query.numel() // heads * FLOAT)
        cache = Operand(Place.KEYS, step=keys.element_size())
        self._emit(Code.ATTEND, heads, depth, self._operand(result), queries, cache)
        return result

    def _stand_in(self, role: int | None, tensor: Tensor) -> Tensor:
        self._stand_ins[id(tensor)] = role, tensor
        return tensor

    def _role(self, tensor: Tensor) -> int | None:
        return self._stand_ins.get(id(tensor), (None,))[0]

    def _new(self, tensor: Tensor) -> Tensor:
        """Give a fresh result its place."""
        require(tensor.is_cpu and tensor.dtype in self._dtypes, "it changes device or dtype")
        self._homes[tensor.data_ptr()] = Place.SCRATCH, self.scratch, tensor
        self.scratch += -(-tensor.numel() * FLOAT // LINE) * LINE
        return tensor

    def _operand(self, tensor: Tensor) -> Operand:
        """Where a contiguous result is."""
        place, start, _ = self._homes[_storage(tensor)]
        return Operand(place, start + int(tensor.storage_offset()) * FLOAT, 0, FLOAT)

    def _packed(self, tensor: Tensor) -> Operand:
        if not tensor.is_contiguous() or _storage(tensor) not in self._homes:
            tensor = self._write(Code.MUL, self._new(tensor.new_zeros(tensor.shape)), tensor)
        return self._operand(tensor)

    def _write(self, code: Code, out: Tensor, a: Any, b: Any = 1.0) -> Tensor:
        """out = code(a, b), as runs along the last dimension that is longer than 1."""
        long = [dim - out.ndim for dim, size in enumerate(out.shape) if size > 1]
        dims = [None, None, *long][-2:]
        operands = [self._strided(x, dims) for x in (out, a, b)]
        if any(x.step not in (0, FLOAT) for x in operands):  # then each number is a run
            dims = [long[-1], None]
            operands = [x._replace(stride=x.step, step=0) for x in operands]
        if long and long[0] not in dims:
            for at in range(out.shape[long[0]]):
                parts = (
                    x.expand_as(out).select(long[0], at) if isinstance(x, Tensor) else x
                    for x in (out, a, b)
                )
                self._write(code, *parts)
        elif out.numel():
            outer, inner = (1 if dim is None else out.shape[dim] for dim in dims)
            self._emit(code, outer, inner, *operands)
        return out

    def _strided(self, x: Any, dims: Sequence[int | None]) -> Operand:
        if not isinstance(x, Tensor):
            return self._number(x)
        require(type(x) in (Tensor, nn.Parameter) and x.is_cpu, "it reads its cache or positions")
        if _storage(x) in self._homes:
            place, offset = self._operand(x)[:2]
        else:
            self.constants.append(x := x.detach().float())
            place, offset = Place.FIXED, x.data_ptr()
        shape, strides = x.shape, x.stride()
        moves = (d is not None and -d <= len(shape) and shape[d] > 1 and strides[d] for d in dims)
        return Operand(place, offset, *(move * FLOAT for move in moves))

    def _number(self, value: float) -> Operand:
        tensor = _number(value)
        self.constants.append(tensor)
        return Operand(Place.FIXED, tensor.data_ptr())

    def _emit(self, code: Code, outer: int, inner: int, *operands: Operand) -> None:
        self.instructions.append(Instruction(code, outer, inner, *operands))


_RULES = {
    name: getattr(Tracer, f"_{name}")
    for name in (
        *("add", "sub", "mul", "div", "neg", "pow", "rsqrt", "mean", "cat", "dropout"),
        *("relu", "silu", "gelu", "sigmoid", "layer_norm", "linear", "addmm"),
        *("update", "scaled_dot_product_attention"),
    )
}
_RULES |= {"radd": _RULES["add"], "rmul": _RULES["mul"], "square": _RULES["pow"]}


@lru_cache(256)
def _number(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()

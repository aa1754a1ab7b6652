"""Passing CPU tensors to Numba kernels as flat arrays, by their address.

`Tensor.numpy()` would leave the caller's storage impossible to resize, for good. DLPack does not,
but makes a small call take about half as long again (`make bench ONLY=plumbing`).
"""

import itertools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

from tabular.jit import compiled

ELEMENTS = {
    torch.bool: types.boolean,
    torch.int64: types.int64,
    torch.bfloat16: types.uint16,  # Numba has no bfloat16; `lane_memory` widens its bits
    torch.float32: types.float32,
    torch.float64: types.float64,
}
_DTYPE = itertools.repeat("dtype")


class Kernel:
    """A function compiled for the types of the arguments that it meets.

    Tensors must be contiguous and on the CPU. A NumPy array must be 2-D, and stands for a slice of
    wider rows. A record's types must never vary, unless it gives their `variant` as its `dtype`.
    """

    def __init__(self, function: Callable[..., Any], allocates: bool = False) -> None:
        self.source = function
        self._dispatcher: Any = compiled(function, error_model="numpy", _nrt=allocates)
        self._variants: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def compiled_for(self, arguments: tuple[Any, ...]) -> Callable[..., Any]:
        key = variant(arguments)
        if key not in self._variants:
            self._variants[key] = self._dispatcher.compile(tuple(map(_numba_type, arguments)))
        return self._variants[key]

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled_for(arguments)(*arguments)


def allocating_kernel(function: Callable[..., Any]) -> Kernel:
    return Kernel(function, allocates=True)


def variant(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Each value's dtype or, if it has none, its class."""
    return tuple(map(getattr, values, _DTYPE, map(type, values)))


def _numba_type(value: Any) -> types.Type:
    if isinstance(value, torch.Tensor):
        return FlatTensor(ELEMENTS[value.dtype])
    if isinstance(value, np.ndarray):
        return types.Array(numba.from_dtype(value.dtype), 2, "A", readonly=True)
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_numba_type(x) for x in value], type(value))
    return numba.typeof(value)


class FlatTensor(types.Array):
    def __init__(self, element: types.Type) -> None:
        super().__init__(element, 1, "C", name=f"FlatTensor({element})")


register_model(FlatTensor)(models.ArrayModel)


@unbox(FlatTensor)
def _unbox(kind: FlatTensor, tensor: Any, c: Any) -> NativeValue:
    builder = c.builder

    def ask(method: str, wanted: Any) -> Any:
        """What the method returns; 0 if it is not wanted, or once anything has raised."""
        number = cgutils.alloca_once_value(builder, cgutils.intp_t(0))
        with builder.if_then(builder.and_(wanted, builder.not_(c.pyapi.c_api_error()))):
            answer = c.pyapi.call_method(tensor, method)
            with cgutils.if_likely(builder, cgutils.is_not_null(builder, answer)):
                builder.store(c.pyapi.number_as_ssize_t(answer), number)
                c.pyapi.decref(answer)
        return builder.load(number)

    size = ask("numel", cgutils.true_bit)
    has_entries = cgutils.is_not_null(builder, size)
    address = ask("data_ptr", has_entries)
    with cgutils.if_unlikely(builder, builder.and_(has_entries, cgutils.is_null(builder, address))):
        message = "a tensor has no data of its own: it was freed, or it wraps another tensor"
        c.pyapi.err_set_string("PyExc_ValueError", message)
    array = c.context.make_array(kind)(c.context, builder)
    step = cgutils.intp_t(c.context.get_abi_sizeof(c.context.get_data_type(kind.dtype)))
    data = builder.inttoptr(address, array.data.type)
    c.context.populate_array(
        array, data=data, shape=[size], strides=[step], itemsize=step, meminfo=None
    )
    return NativeValue(array._getvalue(), is_error=c.pyapi.c_api_error())

"""Plain Python objects that compiled code works on in place, through one pointer.

Numba's own containers do not serve. A tuple of arrays is passed field by field, so the loop would
have to inline each learner: 3 to 13 s of compiling for each, against about 1 s. A `jitclass` is
never cached on disk, and a `StructRef` counts references on every access.
"""

import ctypes
from collections.abc import Callable
from functools import cache, cached_property
from inspect import getattr_static, isfunction
from typing import Any, ClassVar, TypeAlias, TypeVar

import numba
import numpy as np
from numba import extending, types
from numba.core import cgutils, errors, ir, rewrites
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate

from ..jit import Struct, helper

Plain = TypeVar("Plain", bound=Struct)
Methods: TypeAlias = tuple[tuple[type, str, Any], ...]  # a user's own: (class, name, dispatcher)
SCALARS = {bool: ctypes.c_bool, int: ctypes.c_int64, float: ctypes.c_double}
ASSIGNABLE: dict[type, tuple[type, ...]] = {  # to each kind of field, in compiled code
    types.Boolean: (types.Boolean,),
    types.Integer: (types.Boolean, types.Integer),
    types.Float: (types.Boolean, types.Integer, types.Float),
    types.Array: (types.Array,),
}


# In Python


class Shared:
    """Mixed into a `Struct`, whose numbers then live in a C struct, with its arrays' addresses."""

    _plain: ClassVar[type]
    _types: ClassVar[dict[str, Any]]  # of each field: a Numba type, or another `Shared` class
    _classes: ClassVar[tuple[type, ...]]  # `_plain`, and that of everything inside
    _address: int

    def __init_subclass__(cls) -> None:
        """Keeps the plain class's own hook from running."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, np.ndarray):
            ctypes.Structure.__setattr__(self, f"_c_{name}", _raw(value))  # type: ignore[arg-type]
        ctypes.Structure.__setattr__(self, name, value)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        plain: Any = object.__new__(self._plain)
        for name in sorted({*vars(self), *self._types} - {"_address"}):
            vars(plain)[name] = getattr(self, name)
        return shared, (plain,)


def shared(plain: Plain) -> Plain:
    """A stand-in with the same attributes and methods. Arrays are not copied."""
    if isinstance(plain, Shared):
        return plain
    plain_class: type = type(plain)
    values = {name: getattr(plain, name) for name in _class_values(plain_class)} | vars(plain)
    for name, value in values.items():
        if isinstance(value, (np.generic, Struct)):
            values[name] = shared(value) if isinstance(value, Struct) else value.item()
    kinds = {name: kind for name in sorted(values) if (kind := _kind(values[name]))}
    key = plain_class, *kinds.items()
    if key not in _layouts:
        _layouts[key] = _layout(plain_class, {name: values[name] for name in kinds})
    block, cls = _layouts[key]
    twin = cls.from_buffer_copy(block(*(_raw(values[name]) for name in kinds)))
    vars(twin).update({name: x for name, x in values.items() if type(x) not in SCALARS})
    vars(twin)["_address"] = ctypes.addressof(twin)
    return twin


_layouts: dict[Any, tuple[Any, Any]] = {}


@cache
def _class_values(cls: type) -> list[str]:
    """The names of a class's constants and cached properties."""
    kinds = int, float, tuple, np.ndarray, np.generic, cached_property
    own = (item for base in cls.__mro__[:-1] for item in vars(base).items())
    return [name for name, value in own if name[0] != "_" and isinstance(value, kinds)]


def _kind(value: Any) -> Any:
    """What decides a value's layout, or None if compiled code cannot use it."""
    if type(value) in SCALARS or isinstance(value, Shared):
        return type(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufV":
        flags = value.flags
        return value.dtype, value.ndim, flags.c_contiguous, flags.fnc, flags.writeable
    if isinstance(value, tuple):
        parts = tuple(map(type, value))
        return (type(value), parts) if parts and SCALARS.keys() >= {*parts} else None
    return None


def _raw(value: Any) -> Any:
    """A field as numbers. An array is Numba's record of one, with no owner to count references."""
    if isinstance(value, np.ndarray):
        return 0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
    return value._address if isinstance(value, Shared) else value


def _layout(plain: type, values: dict[str, Any]) -> tuple[Any, Any]:
    """The C struct for fields like these, and the class that is both that and `plain`."""
    block = _c_struct({n if type(x) in SCALARS else f"_c_{n}": _raw(x) for n, x in values.items()})
    inner = {name: type(x) for name, x in values.items() if isinstance(x, Shared)}
    attributes = {
        "_plain": plain,
        "_types": {name: inner.get(name) or numba.typeof(x) for name, x in values.items()},
        "_classes": (plain, *(each for cls in inner.values() for each in cls._classes)),
    }
    return block, type(block)(plain.__name__, (Shared, block, plain), attributes)


def _c_struct(values: dict[str, Any]) -> Any:
    fields = [
        (name, SCALARS.get(type(x)) or _c_struct({f"f{k}": part for k, part in enumerate(x)}))
        for name, x in values.items()
    ]
    return type("Block", (ctypes.Structure,), {"_fields_": fields})


# In compiled code


class StructType(types.Type):
    """A pointer to a `Shared` object. If it is `checked`, its methods check every index."""

    def __init__(self, plain: type, fields: dict[str, Any], checked: bool, own: Methods) -> None:
        self.plain, self.fields, self.checked, self.own = plain, fields, checked, own
        super().__init__(f"{plain.__name__}{'Checked' * checked}")

    @property
    def key(self) -> Any:
        return self.plain, tuple(self.fields.items()), self.checked, self.own

    def method(self, name: str) -> Any:
        """A method's dispatcher, or None."""
        function = getattr_static(self.plain, name, None)
        own = (each for cls, called, each in self.own if (cls, called) == (self.plain, name))
        return next(own, None) or (helper(function, self.checked) if isfunction(function) else None)


@cache
def struct_type(cls: Any, checked: bool = False, own: Methods = ()) -> StructType:
    fields = {}
    for (name, kind), (c_name, _) in zip(cls._types.items(), cls._fields_, strict=True):
        if not isinstance(kind, types.Type):
            kind = struct_type(kind, checked, tuple(m for m in own if m[0] in kind._classes))
        fields[name] = kind, getattr(cls, c_name).offset
    return StructType(cls._plain, fields, checked, own)


class Method(types.BoundFunction):
    """A dispatcher with a struct as its first argument."""

    def __init__(self, this: StructType, dispatcher: Any) -> None:
        self.function = function = numba.typeof(dispatcher)

        class Call(AbstractTemplate):
            key = dispatcher

            def generic(self, args: Any, kws: Any) -> Any:
                return function.get_call_type(self.context, (this, *args), kws).as_method()

        super().__init__(Call, this)

    def get_impl_key(self, signature: Any) -> Any:
        return self.function.get_impl_key(signature)


extending.register_model(StructType)(extending.models.OpaqueModel)
extending.register_model(Method)(extending.models.OpaqueModel)


@extending.infer_getattr
class _Attributes(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:  # type: ignore[override]
        if name in struct.fields:
            return struct.fields[name][0]
        dispatcher = struct.method(name)
        return dispatcher and Method(struct, dispatcher)


def _field(context: Any, builder: Any, struct: StructType, pointer: Any, name: str) -> Any:
    """(its type, its address)."""
    kind, offset = struct.fields[name]
    stored = context.get_data_type(kind).as_pointer()
    return kind, cgutils.pointer_add(builder, pointer, offset, stored)


@extending.lower_getattr_generic(StructType)
def _get(context: Any, builder: Any, struct: StructType, pointer: Any, name: str) -> Any:
    return context.unpack_value(builder, *_field(context, builder, struct, pointer, name))


@extending.lower_setattr_generic(StructType)
def _set(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    pointer, value = values
    kind, address = _field(context, builder, signature.args[0], pointer, name)
    if not isinstance(kind, types.Array):
        return context.pack_value(builder, kind, value, address)
    # `self.z *= x` ends by setting the array that it changed. Any other would soon be freed.
    arrays = context.unpack_value(builder, kind, address), value
    old, new = (context.make_array(kind)(context, builder, each).data for each in arrays)
    with builder.if_then(builder.icmp_unsigned("!=", old, new), likely=False):
        message = f"change an array in place, as in self.{name}[:] = ..."
        context.call_conv.return_user_exc(builder, ValueError, (message,))


@rewrites.register_rewrite("after-inference")
class _RefuseLossyAssignments(rewrites.Rewrite):
    """Numba would silently round `self.total += 0.5` down, had the total started as 0."""

    def match(self, func_ir: Any, block: Any, typemap: Any, calltypes: Any) -> bool:
        for line in block.find_insts(ir.SetAttr):
            struct, given = typemap[line.target.name], types.unliteral(typemap[line.value.name])
            if isinstance(struct, StructType):
                kind = struct.fields[line.attr][0]
                if not isinstance(given, ASSIGNABLE.get(type(kind), ())):
                    message = f"self.{line.attr} started as {kind}, and cannot be set to {given}"
                    raise errors.TypingError(message, loc=line.loc)
        return False


@extending.unbox(StructType)
def _unbox(_: StructType, twin: Any, c: Any) -> Any:
    address = c.pyapi.object_getattr_string(twin, "_address")
    pointer = c.pyapi.long_as_voidptr(address)
    c.pyapi.decref(address)
    return extending.NativeValue(pointer)


def _call_address(_: Any, address: Any, arguments: Any) -> tuple[Any, Callable[..., Any]]:
    """Call a compiled function that returns nothing, with a tuple of arguments. It may raise."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        convention, signature = context.call_conv, (types.none, arguments.types)
        kind = convention.get_function_type(*signature).as_pointer()
        given = cgutils.unpack_tuple(builder, values[1])
        status, _ = convention.call_function(
            builder, builder.inttoptr(values[0], kind), *signature, given
        )
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(address, arguments), generate


call_address: Any = extending.intrinsic(_call_address)

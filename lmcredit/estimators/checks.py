"""Errors that name the argument and the place.

`check_*` look at types and shapes, and always run. `require_*` read data, which waits for a GPU,
so `validate=False` skips them.
"""

import math
from numbers import Integral, Real

import torch
from torch import Tensor
from torch._library.effects import EffectType

from lmcredit.backends.layout import episode_count, episode_sums


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.dtype.is_complex:
        raise TypeError(f"{name} must be real, not {value.dtype}")


def check_integers(name: str, value: Tensor) -> None:
    if value.dtype.is_floating_point or value.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {value.dtype}")


def check_like(like_name: str, like: Tensor, **tensors: Tensor) -> None:
    """All are tensors of one shape, on one device."""
    _check_alike(like_name, like, tensors)


def _check_alike(like_name: str, like: Tensor, tensors: dict[str, Tensor]) -> None:
    check_tensor(like_name, like)
    shape, on_cpu = like.shape, like.is_cpu
    for name, value in tensors.items():
        check_tensor(name, value)
        if value.shape != shape:
            raise ValueError(
                f"{name} has shape {list(value.shape)} but {like_name} has {list(shape)}"
            )
        if not (on_cpu and value.is_cpu):
            _check_device(name, value, like)


def check_batch(mask: Tensor, cu_seqlens: Tensor | None, validate: bool, **tensors: Tensor) -> None:
    """`mask` and the per-token tensors form a padded or a packed batch."""
    _check_alike("mask", mask, tensors)
    if mask.ndim != (2 if cu_seqlens is None else 1):
        raise ValueError(
            f"mask has shape {list(mask.shape)}; give [B, T], or flat [N] together with cu_seqlens"
        )
    if cu_seqlens is None:
        return
    check_tensor("cu_seqlens", cu_seqlens)
    check_integers("cu_seqlens", cu_seqlens)
    _check_device("cu_seqlens", cu_seqlens, mask)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens has shape {list(cu_seqlens.shape)}; it must be [E+1]")
    if validate:
        wrong = torch.cat([cu_seqlens[:1] != 0, cu_seqlens[1:] < cu_seqlens[:-1]])
        wrong[-1] |= cu_seqlens[-1] != mask.shape[0]
        advice = "it must start at 0, never fall, and end at the number of tokens"
        refuse(wrong, cu_seqlens, "cu_seqlens", advice, unit="entry")


def check_per_episode(name: str, value: Tensor, mask: Tensor, cu_seqlens: Tensor | None) -> None:
    check_tensor(name, value)
    episodes = episode_count(mask, cu_seqlens)
    if value.shape != (episodes,):
        raise ValueError(
            f"{name} has shape {list(value.shape)}; it needs one entry per episode: [{episodes}]"
        )
    _check_device(name, value, mask)


def check_table(name: str, table: Tensor, mask: Tensor, columns: str) -> None:
    """`table` has a row of numbers for each position of `mask`."""
    check_tensor(name, table)
    check_tensor("mask", mask)
    if table.ndim < 2 or table.shape[:-1] != mask.shape or table.shape[-1] == 0:
        raise ValueError(
            f"{name} has shape {list(table.shape)}; it must be {[*mask.shape, columns]}"
        )
    _check_device(name, table, mask)


def check_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> None:
    """A finite number in [low, high]."""
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (low <= value <= high and -math.inf < value < math.inf):  # type: ignore[operator]
        raise ValueError(f"{name} is {value}; it must be finite and in [{low}, {high}]")


def check_positive(name: str, value: float) -> None:
    check_number(name, value)
    if value <= 0:
        raise ValueError(f"{name} is {value}; it must be above 0")


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or value < 1:
        raise ValueError(f"{name} is {value!r}; it must be a whole number, at least 1")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")


def _check_device(name: str, value: Tensor, like: Tensor) -> None:
    if not (value.is_cpu and like.is_cpu) and value.device != like.device:
        raise ValueError(f"{name} is on {value.device} but the other inputs are on {like.device}")


def require_binary(
    name: str, value: Tensor, cu_seqlens: Tensor | None = None, unit: str = "position"
) -> None:
    if value.dtype != torch.bool:
        refuse((value != 0) & (value != 1), value, name, "it must be 0 or 1", cu_seqlens, unit)


def require_finite(mask: Tensor, cu_seqlens: Tensor | None = None, **tensors: Tensor) -> None:
    """`mask` is 0 or 1, and the tensors are finite at its actions."""
    require_binary("mask", mask, cu_seqlens)
    for name, value in tensors.items():
        if not all_finite(value):
            wrong = (mask != 0) & ~value.isfinite()
            refuse(wrong, value, name, "it must be finite at every action", cu_seqlens)


def require_finite_ends(
    name: str, value: Tensor, mask: Tensor, cu_seqlens: Tensor | None, advice: str
) -> None:
    """A per-episode `value` is finite wherever the episode has an action."""
    if not all_finite(value):
        wrong = ~value.isfinite() & (episode_sums(mask != 0, cu_seqlens) > 0)
        refuse(wrong, value, name, advice, unit="row")


def all_finite(value: Tensor) -> bool:
    """One quick pass. False only means that the tensor needs a closer look."""
    return not torch.compiler.is_compiling() and math.isfinite(value.detach().sum())


def refuse(
    wrong: Tensor,
    value: Tensor,
    name: str,
    advice: str,
    cu_seqlens: Tensor | None = None,
    unit: str = "position",
) -> None:
    """Raise a ValueError at the first entry of `value` that is `wrong`, if any is."""
    check = torch.ops.lmcredit.refuse if torch.compiler.is_compiling() else _refuse
    check(wrong, value.detach(), name, advice, cu_seqlens, unit)


def _refuse(
    wrong: Tensor, value: Tensor, name: str, advice: str, cu_seqlens: Tensor | None, unit: str
) -> None:
    if not wrong.any():
        return
    index = wrong.nonzero()[0].tolist()
    if len(index) == 2:
        place = f" at row {index[0]}, position {index[1]}"
    elif len(index) == 1 and cu_seqlens is not None:
        episode = int((cu_seqlens <= index[0]).sum()) - 1
        place = f" at episode {episode}, position {index[0] - int(cu_seqlens[episode])}"
        place += f" (flat index {index[0]})"
    else:
        place = f" at {unit} {', '.join(map(str, index))}" if index else ""
    raise ValueError(f"{name} is {value[tuple(index)].item():g}{place}: {advice}")


# As an operation with an effect, a check survives torch.compile and raises the same error.
_library = torch.library.Library("lmcredit", "FRAGMENT")
_library.define(
    "refuse(Tensor wrong, Tensor value, str name, str advice, Tensor? cu_seqlens, str unit) -> ()"
)
_library.impl("refuse", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("lmcredit::refuse", lambda *_: None, lib=_library)
torch.library._register_effectful_op("lmcredit::refuse", EffectType.ORDERED, lib=_library)

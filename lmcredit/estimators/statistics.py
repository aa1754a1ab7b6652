"""Statistics over a batch's actions."""

import torch
from torch import Tensor

from lmcredit.backends import backend_for
from lmcredit.backends.layout import result_dtype
from lmcredit.estimators import checks
from lmcredit.estimators.distributed import Group, gather, require_on_every_rank


def whiten(
    x: Tensor, mask: Tensor, *, process_group: Group = None, validate: bool = True
) -> Tensor:
    """(x − mean)/√(var + 1e-8) over the actions, var dividing by N − 1; 0 at masked positions.

    `x` and `mask` have any one shape. Fewer than two actions, or equal ones, give exactly 0.
    """
    (x,) = _checked(mask, process_group, validate, x=x)
    whole = moments(x, mask, process_group)
    # Python's arithmetic is quicker than torch's on single numbers, where reading them is free.
    count, mean, squares = (
        whole.tolist() if x.is_cpu and not torch.compiler.is_compiling() else whole
    )
    scale = (squares / (count - 1 + 2 * (count < 2)) + 1e-8) ** -0.5
    return backend_for(x).rescale(x, mask, mean, scale)


def explained_variance(
    values: Tensor,
    returns: Tensor,
    mask: Tensor,
    *,
    process_group: Group = None,
    validate: bool = True,
) -> Tensor:
    """1 − Var(G − V)/Var(G) over the actions: 1 for a perfect critic, 0 for a constant one.

    Constant returns leave nothing to explain, and give 0.
    """
    values, returns = _checked(mask, process_group, validate, values=values, returns=returns)
    variation = moments(returns, mask, process_group)[2]
    residual = moments(returns - values, mask, process_group)[2]
    return torch.where(variation > 0, 1 - residual / variation, 0).to(returns.dtype)


def update_gain(
    gain: Tensor | float,
    errors: Tensor,
    mask: Tensor,
    beta: float,
    *,
    process_group: Group = None,
    validate: bool = True,
) -> Tensor:
    """The running estimate of the reward per action, after one more chunk:  ρ + β·mean(errors).

    With TD errors (`gae` at λ=0) this is Differential TD's rule; with `rewards - gain`, that of
    average-reward TD(λ). R-learning takes its errors under a mask of the greedy actions.
    """
    checks.check_number("beta", beta, 0, 1)
    (errors,) = _checked(mask, process_group, validate, errors=errors)
    mean = moments(errors, mask, process_group)[1]
    return (gain + beta * mean).detach().to(errors.dtype)


def moments(x: Tensor, mask: Tensor, group: Group) -> Tensor:
    """[count, mean, Σ(x − mean)²] over the actions of all ranks."""
    parts = backend_for(x).moments(x, mask)
    if group is not None:
        parts = gather(parts, group)[0]
    return parts[0] if len(parts) == 1 else pooled(parts)


def pooled(parts: Tensor) -> Tensor:
    """The `moments` of a whole, from those of its parts `[parts, 3]`."""
    counts, means, squares = parts.T
    count, origin = counts.sum(), means[counts.argmax()]
    mean = origin + (counts * (means - origin)).sum() / count.clamp(min=1)
    return torch.stack([count, mean, (squares + counts * (means - mean) ** 2).sum()])


def _checked(mask: Tensor, group: Group, validate: bool, **tensors: Tensor) -> list[Tensor]:
    checks.check_like("mask", mask, **tensors)
    if validate:
        require_on_every_rank(lambda: checks.require_finite(mask, **tensors), mask.device, group)
    dtype = result_dtype(*tensors.values())
    return [value.detach().to(dtype) for value in tensors.values()]

"""Every private name of torch and transformers that the model layer uses.

Each is read when needed, and one that has gone gives the answer that sends us down the plain path.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_RECORDING = "_output_capturing_hooks_installed"


@cache
def onednn_linear() -> Callable[[Tensor, Tensor, Tensor | None], Tensor] | None:
    """oneDNN's x @ weight.T + bias, which torch ships but does not use for float32."""
    if "AVX" not in torch.backends.cpu.get_cpu_capability():
        return None
    try:
        operator = torch.ops.mkldnn._linear_pointwise.default
        operator(*torch.ones(2, 1, 1, dtype=torch.float32, device="cpu"), None, "none", [], "")
    except (AttributeError, RuntimeError):
        return None
    return lambda x, weight, bias: operator(x, weight, bias, "none", [], "")


def has_hooks(module: nn.Module) -> bool:
    own = (getattr(module, name, True) for name in _HOOKS)
    everyones = (getattr(nn.modules.module, f"_global{name}", True) for name in _HOOKS)
    return any(own) or any(everyones)


def has_users_hooks(module: nn.Module) -> bool:
    """On its forward pass. transformers' own hooks only record outputs."""
    tables = [getattr(module, name, {0: None}) for name in _HOOKS[:2]]
    tables += [getattr(nn.modules.module, f"_global{name}", {0: None}) for name in _HOOKS[:2]]
    return any(not _is_recorder(hook) for table in tables for hook in table.values())


def _is_recorder(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


def has_dispatch_mode() -> bool:
    """Whether something, such as a counter of operations, wants to see each one."""
    return getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)() > 0


def is_compiled_in_place(module: nn.Module) -> bool:
    return getattr(module, "_compiled_call_impl", True) is not None


def checkpoint_function(layer: nn.Module) -> Callable[..., Any]:
    """torch's `checkpoint`, with the options that the user gave transformers."""
    return getattr(layer, "_gradient_checkpointing_func", partial(checkpoint, use_reentrant=False))


def takes_any_mask(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) in ("sdpa", "eager")


@contextmanager
def without_lasting_recorders(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Take off the hooks that transformers adds for good when first asked for hidden states.

    They cannot be pickled. It puts them back by itself when they are next needed.
    """
    unhooked = [module for module in modules if _RECORDING not in vars(module)]
    tables = [vars(module).get("_forward_hooks", {}) for module in modules]
    before = {key for table in tables for key in table}
    try:
        yield
    finally:
        added = [
            (table, key)
            for table in tables
            for key, hook in list(table.items())
            if key not in before and _is_recorder(hook)
        ]
        if added and any([vars(module).pop(_RECORDING, False) for module in unhooked]):  # noqa: C419
            for table, key in added:
                del table[key]

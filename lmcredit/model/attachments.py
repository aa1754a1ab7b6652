"""The one owner of all that is put on a user's model: hooks, modes and replaced `forward`s.

Everything is attached inside `evaluating`, which admits one thread to a model at a time, and is
taken off again on the way out.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from lmcredit.model import LanguageModel, private
from lmcredit.model.cpu.linear import faster_forward

_locks: WeakValueDictionary[int, Any] = WeakValueDictionary()
_LIBRARIES = "torch", "transformers", "kernels", "peft"
_guard = threading.Lock()
_compiler = threading.RLock()  # its stance is the whole process's


class _Ours(partial[Any]):
    """A `forward` that we have put on a module, as against one that the user has."""


def exclusive(lm: LanguageModel) -> AbstractContextManager[Any]:
    """The model's lock. Its PEFT and compiled wrappers share its config, and so the lock."""
    with _guard:
        return _locks.setdefault(id(getattr(lm, "config", lm)), threading.RLock())


@contextmanager
def evaluating(lm: LanguageModel) -> Iterator[None]:
    """Have a model to ourselves, without dropout and on the faster kernels."""
    with exclusive(lm), ExitStack() as stack:
        modules = list(lm.modules())
        _require_whole(lm, modules)
        if any(_has_users_forward(m) or private.is_compiled_in_place(m) for m in modules):
            # A compiled graph would miss our hooks, or keep them after we have gone.
            stack.enter_context(_compiler)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(private.without_lasting_recorders(modules))
        stack.enter_context(_prepared(modules))
        layers = [m for m in _checkpointing(modules) if not isinstance(m.forward, _Ours)]
        forwards = {layer: partial(_checkpointed, lm, layer, layer.forward) for layer in layers}
        stack.enter_context(_forwarding(forwards))
        yield


def redirected(forwards: Mapping[nn.Module, Callable[..., Any]]) -> AbstractContextManager[None]:
    """Give modules another `forward` for a while, in this thread only."""
    owner = threading.get_ident()

    def either(ours: Callable[..., Any], usual: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        return (ours if threading.get_ident() == owner else usual)(*args, **kw)

    return _forwarding({m: partial(either, ours, m.forward) for m, ours in forwards.items()})


@contextmanager
def around_head(
    lm: LanguageModel,
    before: Callable[[Tensor], Tensor],
    after: Callable[[Tensor], Tensor] = lambda logits: logits,
) -> Iterator[None]:
    """Map the LM head's input and output, outside the user's own hooks and in this thread only."""
    head, owner = lm.get_output_embeddings(), threading.get_ident()

    def on_input(_: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        return (before(given[0]), *given[1:]) if threading.get_ident() == owner else None

    def on_output(_: nn.Module, given: object, logits: Tensor) -> Tensor | None:
        return after(logits) if threading.get_ident() == owner else None

    with (
        head.register_forward_pre_hook(on_input, prepend=True),
        head.register_forward_hook(on_output),
    ):
        yield


def bare_head(lm: LanguageModel) -> nn.Linear | None:
    """The LM head, if it is a plain matrix that we may apply ourselves and bypass nothing."""
    head = lm.get_output_embeddings()
    if type(head) is not nn.Linear or type(head.weight) is not nn.Parameter:
        return None
    path = next((name for name, module in lm.named_modules() if module is head), "").split(".")
    around = [lm.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    touched = _has_users_forward(head) or any(map(private.has_hooks, [head, *around]))
    return None if touched else head


def is_library_code(layer: nn.Module) -> bool:
    """Whether its `forward` runs nothing of the user's, which might need to see every call."""
    modules = list(layer.modules())
    return (
        all(map(_is_from_library, {type(module).forward for module in modules}))
        and not any(map(_has_users_forward, modules))
        and not any(map(private.has_users_hooks, modules[1:]))
    )


def _is_from_library(function: Any) -> bool:
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    inner = getattr(function, "__wrapped__", None)
    return package in _LIBRARIES and (inner is None or _is_from_library(inner))


def recomputes(lm: LanguageModel) -> bool:
    """Whether a pass now would be run again in the backward pass, which a cache does not allow."""
    return torch.is_grad_enabled() and bool(_checkpointing(list(lm.modules())))


def input_device(lm: LanguageModel) -> torch.device:
    """Where inputs go. Offloaded weights are on no device, and their hooks move the inputs."""
    return next((p.device for p in lm.parameters() if not p.is_meta), torch.device("cpu"))


def _require_whole(lm: LanguageModel, modules: Sequence[nn.Module]) -> None:
    """Refuse what would give wrong numbers or hang. Either can be added after wrapping."""
    for adapter in getattr(lm, "peft_config", {}).values():
        if adapter.is_prompt_learning:
            raise ValueError(
                "prompt-learning adapters add tokens of their own; use LoRA or the like"
            )
        if getattr(adapter, "alora_invocation_tokens", None):
            raise ValueError(
                "an activated LoRA is not causal: its last invocation changes what came before."
                " Use a LoRA without alora_invocation_tokens"
            )
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    if any(isinstance(module, kinds) for module in modules) or hasattr(
        next(lm.parameters(), None), "ds_id"
    ):
        raise ValueError(
            "this model is sharded (FSDP or ZeRO-3). The number of passes depends on the batch, so"
            " ranks would wait for each other; use DistributedDataParallel"
        )


def _has_users_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return forward is not None and not isinstance(forward, _Ours)


@contextmanager
def _forwarding(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    earlier = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = _Ours(forward)
        yield
    finally:
        for module, before in earlier.items():
            vars(module).pop("forward", None)
            if before is not None:
                vars(module)["forward"] = before


@contextmanager
def _prepared(modules: Sequence[nn.Module]) -> Iterator[None]:
    training = [module for module in modules if module.training]
    untouched = (module for module in modules if "forward" not in vars(module))
    faster = {module: forward for module in untouched if (forward := faster_forward(module))}
    try:
        for module in training:
            module.training = False
        with _forwarding(faster):
            yield
    finally:
        for module in training:
            module.training = True


def _checkpointing(modules: Sequence[nn.Module]) -> list[nn.Module]:
    layers = (module for module in modules if isinstance(module, GradientCheckpointingLayer))
    return [layer for layer in layers if layer.gradient_checkpointing]


def _checkpointed(
    lm: LanguageModel, layer: nn.Module, forward: Callable[..., Any], *args: Any, **options: Any
) -> Any:
    """transformers checkpoints in train mode only, and its second run would then have dropout."""

    def run(*inputs: Any) -> Any:
        with exclusive(lm), _prepared(list(layer.modules())):
            return forward(*inputs, **options)

    if not torch.is_grad_enabled():
        return forward(*args, **options)
    return private.checkpoint_function(layer)(run, *args)

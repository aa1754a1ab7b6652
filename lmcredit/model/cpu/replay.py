"""A decoding step without Python inside the layers.

Each layer is traced once for a run of sampling, and its program then takes the place of its
`forward`. All else is still the model's own code: embeddings, positions, masks and the head.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from lmcredit.model import LanguageModel
from lmcredit.model.attachments import is_library_code, redirected
from lmcredit.model.cpu.instructions import DTYPES
from lmcredit.model.cpu.memory import LINE
from lmcredit.model.cpu.program import MOST_BFLOAT16_ROWS, Program, available
from lmcredit.model.cpu.tracing import TracedCache, Tracer, is_mask, require
from lmcredit.model.rolling import RollingCache

_MOST_PLANS = 4  # a layer that needs more has an argument that changes at every step
_PLAIN = type(None), bool, int, float, str


class Plan(NamedTuple):
    program: Program
    scratch: int
    cache_layer: int
    keys: Tensor  # of one token
    shape: torch.Size  # of one row's result
    dtype: torch.dtype
    constants: list[Tensor]


class Replay:
    """A layer is left as it is if it holds code of the user's, or cannot be traced.

    The first of each kind is run both ways, which catches a number that Python took from a shape.
    """

    def __init__(self, lm: LanguageModel, rows: RollingCache) -> None:
        self._rows, self._scratch = rows, torch.empty(0, dtype=torch.uint8, device="cpu")
        layers = (m for m in lm.modules() if isinstance(m, GradientCheckpointingLayer))
        runs = available() and all(weight.is_cpu for weight in lm.parameters())
        self.plans: dict[nn.Module, dict[Any, Plan]] = {
            layer: {} for layer in layers if runs and is_library_code(layer)
        }
        narrow = lm.get_output_embeddings().weight.dtype == torch.bfloat16
        self._most_rows = MOST_BFLOAT16_ROWS if narrow else math.inf
        self._size = 0, 0  # the rows and columns of the present step
        self._checked: set[Any] = set()

    def stepping(self) -> AbstractContextManager[None]:
        """For a pass that feeds one token to each row of the cache."""
        step = self._rows.step
        self._size = rows, width = len(step.stems), step.width + 1
        if not self.plans or rows > self._most_rows:
            return nullcontext()
        self._unmasked = torch.ones(1, width, dtype=torch.bool, device="cpu")
        self._stems = step.stem_table(len(self._rows.layers))
        return redirected({m: partial(self._step, m, m.forward) for m in self.plans})

    def _step(self, layer: nn.Module, forward: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        tensors: list[Tensor] = []
        try:
            plans = self.plans[layer]
            key = self._describe((*args, *kw.values()), tensors), *kw
            if key not in plans:
                require(len(plans) < _MOST_PLANS, "its arguments keep changing")
                plans[key] = self._trace(layer, forward, args, kw, tensors)
        except Exception:  # if the fault is the model's own, it is raised again below
            self.plans.pop(layer, None)
            return forward(*args, **kw)
        return self._run(plans[key], tensors)

    def _describe(self, values: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
        """All that a trace of these arguments depends on. Their tensors are added to `tensors`."""
        described: list[Any] = []
        for value in values:
            kind = type(value)
            if kind is Tensor:
                tensors.append(value)
                shape, (rows, width) = value.shape, self._size
                require(value.is_cpu and shape[0] in (1, rows), "it takes more than its rows")
                require(not (mask := is_mask(value)) or shape[-1] == width, "its mask is unusual")
                value = value.dtype, None if mask else shape[1:]
            elif kind is tuple:
                value = self._describe(value, tensors)
            elif kind not in _PLAIN:
                require(value is self._rows.cache, "it takes an object")
                value = kind
            described.append(value)
        return tuple(described)

    def _trace(
        self, layer: nn.Module, forward: Any, args: Any, kw: Any, tensors: list[Tensor]
    ) -> Plan:
        hidden = tensors[0]
        require(hidden.dtype in DTYPES, "it has no kernels")
        tracer = Tracer(hidden.dtype)

        def traced(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(traced, value))
            if type(value) is Tensor:
                return tracer.given(value)
            return TracedCache() if value is self._rows.cache else value

        given, named = traced(args), {name: traced(value) for name, value in kw.items()}
        with tracer:
            result = forward(*given, **named)
        tracer.finish(result)
        assert tracer.cached
        program, like = Program(tracer.instructions), (result.shape[1:], result.dtype)
        plan = Plan(program, tracer.scratch, *tracer.cached, *like, tracer.constants)
        kind = type(layer), tuple(each[:3] for each in tracer.instructions)
        if kind not in self._checked:
            require(_agree(self._run(plan, tensors), forward(*args, **kw), hidden), "it disagrees")
            self._checked.add(kind)
        return plan

    def _run(self, plan: Plan, tensors: list[Tensor]) -> Tensor:
        rows, width = self._size
        # An odd number of lines keeps the rows in different sets of the CPU's cache.
        pitch = (plan.scratch // LINE | 1) * LINE
        if self._scratch.numel() < rows * pitch:
            self._scratch = self._scratch.new_empty(rows * pitch)
        result = torch.empty(rows, *plan.shape, dtype=torch.float32, device="cpu")
        mask, inputs = self._unmasked, []
        for tensor in tensors:
            if tensor.dtype in DTYPES:
                inputs.append(tensor.float().contiguous())
            elif is_mask(tensor):
                mask = tensor.contiguous()
        places = [self._scratch.data_ptr(), pitch, *_place(result)]
        places += self._rows.layers[plan.cache_layer].places(plan.keys)
        places += self._stems[plan.cache_layer].ctypes.data, self._stems.strides[1]
        places += _place(mask)
        for tensor in inputs:
            places += _place(tensor)
        plan.program.run(rows, width, places)
        return result.to(plan.dtype)


def _place(tensor: Tensor) -> tuple[int, int]:
    """The address and pitch of a contiguous tensor that has every row, or one for all."""
    return tensor.data_ptr(), 0 if (rows := tensor.shape[0]) == 1 else tensor.nbytes // rows


def _agree(ours: Tensor, theirs: Tensor, given: Tensor) -> bool:
    """Within rounding of the layer's result, and of what it adds to its input."""
    rounding = torch.finfo(theirs.dtype).eps
    ours, theirs = ours.float(), theirs.float()
    allowed = 2 * rounding * theirs.norm() + max(1e-4, 8 * rounding) * (theirs - given).norm()
    return bool((ours - theirs).norm() <= allowed)

"""Key-value caches: feeding one and branching one."""

import copy
import inspect
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from lmcredit.model import LanguageModel


def keyword(lm: LanguageModel) -> str | None:
    """transformers renamed the cache's argument within the versions that we support."""
    unwrapped = next((m for m in lm.modules() if isinstance(m, PreTrainedModel)), lm)
    accepted = inspect.signature(type(unwrapped).forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in accepted), None)


def inputs(name: str | None, ids: Tensor, mask: Tensor, cache: DynamicCache) -> dict[str, Any]:
    """The arguments that feed `ids` after the cache, passed as `name`; `mask` covers both."""
    return {
        "input_ids": ids,
        "attention_mask": mask.long(),
        "position_ids": (mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0),
        "use_cache": True,
        str(name): cache,
    }


def new_cache(config: Any) -> DynamicCache:
    """It keeps every token, so the model's own mask decides on a window, as in a plain pass."""
    cache = DynamicCache(config=config)
    cache.layers = [DynamicLayer() for _ in cache.layers]
    return cache


def branch(cache: DynamicCache, parents: Tensor) -> DynamicCache:
    """A new cache whose row i is a copy of row parents[i]. Gradients flow back through it."""
    branched = copy.copy(cache)
    branched.layers = [copy.copy(layer) for layer in cache.layers]
    branched.reorder_cache(parents)  # type: ignore[arg-type]
    return branched


def holds_only_attention(config: Any) -> bool:
    """Recurrent and compressed layers keep state that left padding would disturb."""
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    return kinds <= {DynamicLayer, DynamicSlidingWindowLayer}

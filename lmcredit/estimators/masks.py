"""Masks and endings from token ids."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lmcredit.estimators import checks


def completion_mask(
    token_ids: Tensor, stop_token_ids: Iterable[int] | int
) -> tuple[Tensor, Tensor]:
    """(mask `[B, T]`, truncated `[B]`) for completions as `generate` pads them.

    The first stop token is an action and ends its row, even in the last slot or when it is also the
    padding id. A row without one was cut off, and must fill the width.
    """
    checks.check_tensor("token_ids", token_ids)
    checks.check_integers("token_ids", token_ids)
    if token_ids.ndim != 2:
        raise ValueError(f"token_ids has shape {list(token_ids.shape)}; it must be [B, T]")
    stops = [stop_token_ids] if isinstance(stop_token_ids, int) else list(stop_token_ids)
    is_stop = torch.isin(token_ids, torch.tensor(stops, dtype=torch.int64, device=token_ids.device))
    return is_stop.cumsum(1) == is_stop, ~is_stop.any(1)

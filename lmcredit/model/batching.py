"""Putting rows of different lengths through a model together."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lmcredit.model import Ids


def right_padded(sequences: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """A causal model never looks right, so this padding needs neither a mask nor positions."""
    width = max(map(len, sequences))
    return torch.tensor(
        [[*ids, *[ids[-1]] * (width - len(ids))] for ids in sequences], device=device
    )


def left_padded(sequences: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """(ids, mask), for rows that will be continued."""
    ids = right_padded([sequence[::-1] for sequence in sequences], device).flip(1)
    padding = torch.tensor([ids.shape[1] - len(sequence) for sequence in sequences], device=device)
    return ids, torch.arange(ids.shape[1], device=device) >= padding[:, None]


def pass_cost(device: torch.device) -> int:
    """The number of tokens that take about as long as starting another pass."""
    return 96 if device.type == "cpu" else 4096


def similar_lengths(lengths: Sequence[int], device: torch.device) -> Iterator[list[int]]:
    """Rows in batches of bounded size, closed as soon as padding costs more than a new pass."""
    most_tokens = 2048 if device.type == "cpu" else 32768
    batch: list[int] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if batch:
            width = lengths[batch[0]]
            padding += width - lengths[row]
            if (len(batch) + 1) * width > most_tokens or padding > pass_cost(device):
                yield batch
                batch, padding = [], 0
        batch.append(row)
    if batch:
        yield batch


def trunks(prefixes: Iterable[Ids]) -> dict[Ids, list[Ids]]:
    """The fewest sequences that begin with all the prefixes, each with those that it covers."""
    covered: dict[Ids, list[Ids]] = {}
    trunk = None
    for prefix in sorted(set(prefixes), reverse=True):  # each now follows all that extend it
        if trunk is None or trunk[: len(prefix)] != prefix:
            trunk = prefix
        covered.setdefault(trunk, []).append(prefix)
    return covered


def shared_starts(sequences: Iterable[Ids], device: torch.device) -> dict[Ids, list[Ids]]:
    """Sequences, of which none extends another, by a start that is worth a pass of its own.

    Those that have none are under the empty start.
    """
    runs: list[tuple[Ids, list[Ids]]] = []
    for ids in sorted(sequences):
        start, members = runs[-1] if runs else ((), [])
        size = next((at for at, token in enumerate(start) if token != ids[at]), len(start))
        if size * len(members) > len(start) * (len(members) - 1):  # more tokens are then saved
            members.append(ids)
            runs[-1] = start[:size], members
        else:
            runs.append((ids, [ids]))
    found: dict[Ids, list[Ids]] = {}
    for start, members in runs:
        pays = len(start) * (len(members) - 1) > 2 * pass_cost(device)
        found.setdefault(start if pays else (), []).extend(members)
    return found


def unpack(flat: Tensor, where: Tensor) -> Tensor:
    """Zeros `[B, T, ...]`, with the entries of `flat` `[N, ...]` at the N places `where`."""
    flat = flat.to(where.device)
    return flat.new_zeros(*where.shape, *flat.shape[1:]).index_put((where,), flat)

"""What a back end is asked for, and what it gives back."""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Coefficient = Tensor | float
# Probabilities `[..., A]`, or the policy that picks the best action, or the one that was taken.
Policy = Tensor | Literal["greedy", "taken"]


class Recurrence(NamedTuple):
    """The coefficients of the one recurrence (see `tabular.rules`), over the actions of `mask`:

        G[k] = rewards[k] - gain + gamma[k] * y[k+1]
        y[k] = expected[k] + lam * trace[k] * (G[k] - taken[k])
        y[end] = boundary, or 0 where `cut` is given and false

    Each is a number, or a tensor with the shape of `mask`; `lam`, `boundary` and `cut` have one
    entry per episode. A masked position passes y on unchanged. `dtype` is that of the results.

    With a `cap`, `trace` is the log of a weight w. Then min(w, cap) is the trace, it scales the
    advantage G − Q too, and the return is Q plus that.
    """

    mask: Tensor
    cu_seqlens: Tensor | None
    dtype: torch.dtype
    rewards: Coefficient = 0.0
    gamma: Coefficient = 1.0
    gain: Coefficient = 0.0
    expected: Coefficient = 0.0
    taken: Coefficient = 0.0
    trace: Coefficient = 1.0
    lam: Coefficient = 1.0
    boundary: Coefficient = 0.0
    cut: Tensor | None = None
    cap: float = 0.0


class Solution(NamedTuple):
    returns: Tensor
    advantages: Tensor  # meaningful only if asked for
    valid: bool  # True if the kernel checked the input as it read it, and found nothing wrong


class TableEntries(NamedTuple):
    """What is read from a table q `[..., A]`, under a policy π."""

    taken: Tensor  # q of the action taken
    expected: Tensor  # Σπq
    chance: Tensor  # π of the action taken; 1 for any of several that tie for the best
    valid: bool  # as in `Solution`


class Divisor(NamedTuple):
    """For a group of n numbers with standard deviation s:  constant + times_s·s + over_n/n."""

    constant: float
    times_s: float = 0.0
    over_n: float = 0.0


class Segments(NamedTuple):
    """Runs of actions, such as turns, as a packed batch of their own.

    A segment is a run of an episode's actions with one id or, without ids, an unbroken run of the
    mask. A back end that cannot count them without waiting adds unused ones at the end,
    which belong to no episode.
    """

    first: Tensor  # [S], the flat index of each segment's first action
    last: Tensor  # [S], and of its last
    cu_seqlens: Tensor  # [E+1], which segments belong to which episode
    used: Tensor  # [S]


class Backend(Protocol):
    """Results are detached, and 0 at masked positions. Shapes have been checked; data has not."""

    def scan(self, problem: Recurrence, advantages: bool, check: bool) -> Solution:
        """The returns G and, if asked, G − Q. Without `check`, it never waits for the device."""

    def window(self, problem: Recurrence, n: int) -> Solution:
        """Returns that look n actions ahead at most: Q plus its first n discounted TD errors."""

    def fold(self, x: Tensor, mask: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, bool]:
        """Each action's x plus the finite ones on the masked positions after it, and `valid`."""

    def read_table(
        self, q: Tensor, actions: Tensor, mask: Tensor, policy: Policy, dtype: torch.dtype
    ) -> TableEntries:
        """The entries at masked positions are unspecified."""

    def moments(self, x: Tensor, mask: Tensor) -> Tensor:
        """[count, mean, Σ(x − mean)²] over the actions, for parts of the batch: `[parts, 3]`."""

    def rescale(self, x: Tensor, mask: Tensor, centre: Coefficient, scale: Coefficient) -> Tensor:
        """(x − centre)·scale."""

    def centre_groups(self, x: Tensor, groups: Tensor, divisor: Divisor) -> tuple[Tensor, bool]:
        """(x − its group's mean)/divisor `[B]`, and `valid`. A NaN is in no group, and gets 0."""

    def find_segments(
        self, ids: Tensor | None, mask: Tensor, cu_seqlens: Tensor | None
    ) -> Segments:
        """The runs of actions with one id or, without `ids`, the unbroken runs of the mask."""

    def segment_sums(self, x: Tensor, mask: Tensor, segments: Segments) -> Tensor:
        """The sum of x over each segment's actions, `[S]`."""

    def fill_segments(self, x: Tensor, mask: Tensor, segments: Segments) -> Tensor:
        """Each segment's entry of x `[S]` at all its actions."""

"""`gae`, checks included, beside its peers. Each gets batch-first input in its own array type."""

from collections.abc import Callable, Iterator

import jax
import numpy as np
import rlax
import torch
from tianshou.algorithm.algorithm_base import _gae as tianshou_gae
from torch.nn.functional import pad
from torchrl.objectives.value import functional as torchrl
from verl.trainer.ppo.core_algos import compute_gae_advantage_return as verl_gae

import lmcredit as lc
from benchmarks.timing import duration, print_table, race

GAMMA, LAM = 0.99, 0.95
SHAPES = [(8, 64), (250, 2000), (3500, 150), (700, 1500), (500, 8000)]


def rlax_gae(rewards: jax.Array, discounts: jax.Array, values: jax.Array) -> tuple[jax.Array, ...]:
    advantages = rlax.truncated_generalized_advantage_estimation(rewards, discounts, LAM, values)
    return advantages, advantages + values[:-1]


def contenders(rows: int, width: int) -> dict[str, Callable[[], tuple]]:
    """Each gives (advantages, returns) for right-padded rows, which all of them can express.

    The peers' shifted values, discounts and end flags are prepared outside the timing.
    """
    mask = torch.arange(width) < torch.randint(width // 2, width + 1, (rows, 1))
    rewards, values = torch.randn(2, rows, width) * mask
    padded, goes_on = pad(values, (0, 1)), pad(mask[:, 1:], (0, 1))
    following, done, float_mask = padded[:, 1:].contiguous(), mask & ~goes_on, mask.float()
    done[:, -1] = True

    flat = [x.numpy().ravel() for x in (values, following, rewards, done)]
    trailing = [x[..., None] for x in (values, following, rewards, done)]
    batch_first = [jax.numpy.asarray(x.numpy()) for x in (rewards, GAMMA * goes_on, padded)]
    time_major = [jax.numpy.asarray(np.ascontiguousarray(x.T)) for x in batch_first]
    by_row, by_column = (jax.jit(jax.vmap(rlax_gae, axis, axis)) for axis in (0, 1))
    return {
        "lmcredit": lambda: lc.gae(rewards, values, mask, LAM, gamma=GAMMA, truncated=False),
        "Tianshou": lambda: (x := tianshou_gae(*flat, GAMMA, LAM), x + flat[0]),
        "rlax": lambda: jax.block_until_ready(by_row(*batch_first)),
        "TorchRL, loop": lambda: torchrl.generalized_advantage_estimate(GAMMA, LAM, *trailing),
        "TorchRL, vec": lambda: torchrl.vec_generalized_advantage_estimate(GAMMA, LAM, *trailing),
        "verl": lambda: verl_gae(rewards, values, float_mask, GAMMA, LAM),
        "rlax, time-major": lambda: jax.block_until_ready(by_column(*time_major)),
    }


def rows() -> Iterator[list[str]]:
    torch.manual_seed(0)
    for shape in SHAPES:
        runs = contenders(*shape)
        ours = runs["lmcredit"]().returns.numpy()
        for name, run in runs.items():
            theirs = np.asarray(run()[1])
            theirs = theirs.T if "time-major" in name else theirs.reshape(shape)
            np.testing.assert_allclose(theirs * (ours != 0), ours, atol=1e-3, err_msg=name)
        times = race(runs, rounds=3)
        own, *peers, transposed = times.values()
        leads = [f"{other / own:.3g}×" for other in (min(peers), times["verl"], transposed)]
        yield ["×".join(map(str, shape)), *map(duration, times.values()), *leads]


if __name__ == "__main__":
    leads = ["Lead on the fastest", "on verl", "on time-major"]
    print_table("GAE on the CPU", ["Shape", *contenders(1, 2), *leads], rows())

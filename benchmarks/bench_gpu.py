"""`gae` on CUDA through both back ends, beside verl and rl-triton where they are installed.

rl-triton takes no mask, works in float32 and gives no returns. verl's time includes its whitening.
"""

import importlib.util
import os
from collections.abc import Callable
from functools import partial

import torch

import lmcredit as lc
from benchmarks.bench_estimators import finished
from benchmarks.timing import duration, print_table, race

GAMMA, LAM = 0.99, 0.95
# The first two are from rl-triton's README.
SHAPES = [(64, 512), (4096, 128), (256, 8192), (4096, 4096)]


def contenders(shape: tuple[int, int], device: str) -> dict[str, Callable[[], object]]:
    rewards, values = torch.randn(2, *shape, device=device)
    mask = torch.ones(shape, dtype=torch.bool, device=device)

    def ours(backend: str, validate: bool) -> tuple[torch.Tensor, ...]:
        if os.environ.get("LMCREDIT_BACKEND") != backend:
            os.environ["LMCREDIT_BACKEND"] = backend
        return lc.gae(rewards, values, mask, LAM, gamma=GAMMA, truncated=False, validate=validate)

    torch.testing.assert_close(ours("triton", True), ours("torch", True))
    runs: dict[str, Callable[[], object]] = {
        "triton": partial(ours, "triton", False),
        "triton, checked": partial(ours, "triton", True),
        "torch": partial(ours, "torch", False),
        "floor": lambda: (rewards.clone(), values.clone(), mask.clone()),
    }
    if importlib.util.find_spec("verl"):
        from verl.trainer.ppo.core_algos import compute_gae_advantage_return

        runs["verl"] = partial(
            compute_gae_advantage_return, rewards, values, mask.float(), GAMMA, LAM
        )
    if importlib.util.find_spec("rl_triton"):
        from rl_triton import compute_gae

        ends = torch.zeros_like(rewards)
        runs["rl-triton"] = partial(compute_gae, rewards, values, ends, gamma=GAMMA, lambda_=LAM)
        torch.testing.assert_close(runs["rl-triton"](), ours("triton", True)[0], atol=1e-3, rtol=0)
    return runs


if __name__ == "__main__" and not torch.cuda.is_available():
    print("\nNo GPU, so no GPU benchmark.")
elif __name__ == "__main__":
    times = {
        shape: race({name: finished(run) for name, run in contenders(shape, "cuda").items()})
        for shape in SHAPES
    }
    rows = (
        ["×".join(map(str, shape)), *map(duration, row.values())] for shape, row in times.items()
    )
    print_table(f"GAE on {torch.cuda.get_device_name()}", ["Shape", *times[SHAPES[0]]], rows)

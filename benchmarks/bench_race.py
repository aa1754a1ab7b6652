"""Does token credit make training faster? Each method raises J = reward − β·KL on the same task.

    python -m benchmarks.bench_race                    # a glance: one rate, one seed, 30 steps
    python -m benchmarks.bench_race --full             # --device cuda --jobs 12 takes minutes
    python -m benchmarks.bench_race --full --task sentiment

With --full, every method gets the same grid of rates and of passes over a batch on seed 0, and its
best setting then runs on five other seeds. J is that of each fresh batch, before it is trained on.
The clock runs through every fit, reward call and update. The curves go to race.png.
"""

import argparse
import copy
import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import lmcredit as lc
from benchmarks import sums, truth
from benchmarks.timing import print_table

BETA, PROMPTS, SAMPLES, WINDOW = 0.03, 8, 4, 10
BASELINES, CRITICS = ("RLOO", "GRPO"), ("critic, GAE", "critic, rest shared")
CEILING = "every sum checked"
RATES = {"sums": (1e-4, 3e-4, 1e-3, 2e-3), "sentiment": (1e-5, 2e-5, 4e-5, 8e-5)}


class Run(NamedTuple):
    task: str
    device: str
    steps: int
    method: str
    rate: float
    passes: int
    seed: int


@cache
def task(name: str, device: str) -> tuple[lc.ActorCritic, Callable[[], Any], int, Any]:
    """The starting model, a step's prompts, the tokens in a completion, and the reward."""
    if name == "sums":
        return sums.load(device), lambda: sums.prompts(PROMPTS), sums.TOKENS, sums.correct
    known = truth.TASKS["sentiment"]
    model = lc.ActorCritic.from_pretrained(known.model, value_head=None, device=device)
    return model, lambda: known.prompts, 48, lc.classifier_reward(truth.SST2, device=device)


def token_credit(method: str, episodes: lc.Episodes, paid: lc.TokenRewards) -> Tensor:
    assert episodes.values is not None
    if method == "critic, GAE":
        return lc.gae(paid.rewards, episodes.values, paid.mask, 0.8, truncated=False).advantages
    # Each token gets its own step in value. All share the last, which holds what was missed.
    steps = lc.gae(paid.rewards, episodes.values, paid.mask, 0.0, truncated=False).advantages
    last = episodes.lengths[:, None] - 1
    rest = lc.rloo(steps.gather(1, last)[:, 0], episodes.groups)
    return steps.scatter(1, last, 0) + 0.5 * rest[:, None]


def train(run: Run) -> np.ndarray:
    """`[steps, 2]`: each batch's J, and the seconds spent before it was sampled."""
    reference, prompts, tokens, reward = task(run.task, run.device)
    torch.manual_seed(run.seed)
    model, critic, history = copy.deepcopy(reference), None, []
    optimiser = torch.optim.Adam(model.parameters(), run.rate, fused=True)
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    for _ in range(run.steps):
        spent = clock() - start
        episodes = model.sample(prompts(), tokens, SAMPLES, progress=False)
        paid = lc.token_rewards(episodes, reward, on_truncation="end")
        mask = paid.mask
        cost = BETA * lc.kl(episodes.logprobs, model.reference_logprobs(episodes, reference), mask)
        objective = paid.scores - cost.sum(1)
        history.append((float(objective.mean()), spent))

        if run.method in BASELINES:
            advantages = (lc.rloo if run.method == "RLOO" else lc.grpo)(objective, episodes.groups)
        elif run.method == CEILING:
            advantages = sums.checked_credit(episodes) - cost
        else:
            fresh = critic is None
            critic = critic or lc.fit_critic(
                model, episodes, reward, on_truncation="end", prefix_calls=16, progress=False
            )
            advantages = token_credit(run.method, critic.evaluate(episodes), paid) - cost
            if not fresh:
                critic.update(episodes, paid)
        for _ in range(run.passes):
            loss = lc.policy_loss(
                model.score(episodes).logprobs, episodes.logprobs, advantages, mask
            )
            optimiser.zero_grad()
            (loss * lc.loss_weights(mask)).sum().backward()
            optimiser.step()
    return np.array(history)


def warm_up(base: Run) -> None:
    """Compile the kernels before any clock runs."""
    for method in "GRPO", CRITICS[1]:
        train(base._replace(method=method, steps=1))


def smoothed(curves: np.ndarray) -> np.ndarray:
    """`[steps, 3]` from `[seeds, steps, 2]`: J, seconds and episodes, as moving means."""
    episodes = PROMPTS * SAMPLES * np.arange(curves.shape[1])
    columns = np.column_stack([curves.mean(0), episodes])
    return np.lib.stride_tricks.sliding_window_view(columns, min(WINDOW, len(columns)), 0).mean(2)


def report(results: dict[Run, np.ndarray]) -> None:
    from matplotlib.figure import Figure

    means = {run: smoothed(curves) for run, curves in results.items()}
    goal = max(mean[:, 0].max() for run, mean in means.items() if run.method in BASELINES)
    figure, rows = Figure((9, 3.2), layout="constrained"), []
    axes = figure.subplots(1, 2, sharey=True)
    for run, mean in means.items():
        by_seed = results[run][:, -2 * WINDOW :, 0].mean(1)
        final = f"{by_seed.mean():.3f} ± {by_seed.std() / max(1, len(by_seed) - 1) ** 0.5:.3f}"
        reached = (mean[mean[:, 0] >= level] for level in (goal - 0.1, goal))
        costs = [f"{at[0, 2]:,.0f}, {at[0, 1]:.1f} s" if len(at) else "never" for at in reached]
        rows.append([run.method, run.rate, run.passes, final, *costs, f"{mean[-1, 1]:.1f}"])
        for axis, column, name in (axes[0], 2, "episodes"), (axes[1], 1, "seconds"):
            axis.plot(mean[:, column], mean[:, 0], label=run.method)
            axis.set(xlabel=name)
    header = ["Method", "Rate", "Passes", "Final J", "To 0.1 short of it", "To it", "Seconds"]
    print_table(f"Episodes and seconds to the baselines' best J, {goal:.3f}", header, rows)
    axes[0].set(ylabel="J")
    axes[0].legend()
    figure.savefig("race.png")


def race(base: Run, methods: list[str], each: Callable[..., Any]) -> dict[Run, np.ndarray]:
    grid = list(itertools.product(RATES[base.task], (1, 3)))
    runs = [base._replace(method=m, rate=r, passes=n) for m in methods for r, n in grid]
    areas = {}
    for run, curve in zip(runs, each(train, runs), strict=True):
        areas[run] = curve[:, 0].mean()
        print(*run[3:6], f"mean J {areas[run]:.2f} in {curve[-1, 1]:.0f} s", file=sys.stderr)
    print_table(
        "Mean J over a run on seed 0, by rate × passes",
        ["Method", *(f"{rate:g} × {passes}" for rate, passes in grid)],
        ([m, *(f"{areas[run]:.2f}" for run in runs if run.method == m)] for m in methods),
    )
    best = [max((run for run in runs if run.method == m), key=areas.__getitem__) for m in methods]
    curves = iter(each(train, [run._replace(seed=seed) for run in best for seed in range(1, 6)]))
    return {run: np.stack(list(itertools.islice(curves, 5))) for run in best}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--task", choices=RATES, default="sums")
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    options = parser.parse_args()
    steps = options.steps or (80 if options.full else 30)
    base = Run(options.task, options.device, steps, "RLOO", RATES[options.task][1], 1, 0)
    task(base.task, base.device)  # made once, before other processes load it
    if not options.full:
        warm_up(base)
        glance = [base, base._replace(method=CRITICS[1])]
        report({run: train(run)[None] for run in glance})
    else:
        methods = [*CRITICS, *BASELINES, *[CEILING] * (base.task == "sums")]
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(options.jobs, spawn, warm_up, (base,)) as pool:
            report(race(base, methods, pool.map))

"""Does token credit make training faster? Each method raises J = reward − β·KL on the same task.

    python -m benchmarks.bench_race                    # a glance: one rate, one seed
    python -m benchmarks.bench_race --full --jobs 2
    python -m benchmarks.bench_race --full --jobs 2 --task sentiment

With --full, every method gets the same grid on seed 0, which has prompts of its own, and its best
setting then runs on five other seeds. J is that of each fresh batch, before it is trained on. The
clock runs through every fit, reward call and update. The curves go to race.png.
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

import lmcredit as lc
from benchmarks import sums, truth
from benchmarks.timing import print_table

BETA, PROMPTS, SAMPLES, LAM, PREFIX_CALLS = 0.03, 8, 4, 0.8, 8
BASELINES, CRITIC, ORACLE = {"RLOO": lc.rloo, "GRPO": lc.grpo}, "critic", "every sum checked"


class Course(NamedTuple):
    steps: dict[str, int]  # for each method
    rates: tuple[float, ...]
    passes: tuple[int, ...]  # over a batch
    window: int  # steps in a moving mean


COURSES = {
    "sums": Course(dict.fromkeys([CRITIC, *BASELINES, ORACLE], 50), (3e-4, 1e-3, 3e-3), (1, 3), 5),
    # A step takes seconds here. The critic is meant to need a third of the steps, and gets half.
    "sentiment": Course({CRITIC: 10, "RLOO": 20}, (1e-5, 2e-5, 4e-5), (1,), 3),
}


class Run(NamedTuple):
    task: str
    device: str
    method: str
    rate: float
    passes: int
    seed: int


@cache
def task(name: str, device: str) -> tuple[lc.ActorCritic, Callable[[int], Any], int, Any]:
    """The starting model, a step's prompts for a seed, the tokens in a completion, the reward."""
    if name == "sums":
        return sums.load(device), lambda _: sums.prompts(PROMPTS), sums.TOKENS, sums.correct
    tuning, report = truth.TASKS["sentiment tuning"], truth.TASKS["sentiment"]
    model = lc.ActorCritic.from_pretrained(report.model, value_head=None, device=device)
    reward = lc.classifier_reward(truth.SST2, device=device)
    return model, lambda seed: (report if seed else tuning).prompts, 48, reward


def train(run: Run) -> np.ndarray:
    """`[steps, 2]`: each batch's J, and the seconds spent before it was sampled."""
    reference, prompts, tokens, reward = task(run.task, run.device)
    torch.manual_seed(run.seed)
    model, critic, history = copy.deepcopy(reference), None, []
    optimiser = torch.optim.Adam(model.parameters(), run.rate, fused=True)
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    while True:
        spent = clock() - start
        episodes = model.sample(prompts(run.seed), tokens, SAMPLES, progress=False)
        paid = lc.token_rewards(episodes, reward, on_truncation="end")
        mask = paid.mask
        cost = BETA * lc.kl(episodes.logprobs, model.reference_logprobs(episodes, reference), mask)
        objective = paid.scores - cost.sum(1)
        history.append((float(objective.mean()), spent))
        if len(history) == COURSES[run.task].steps[run.method]:
            print(*run[2:], *(f"{j:.2f}" for j, _ in history), f"{spent:.0f} s", file=sys.stderr)
            return np.array(history)

        if run.method in BASELINES:
            advantages = BASELINES[run.method](objective, episodes.groups)
        elif run.method == ORACLE:
            advantages = sums.checked_credit(episodes) - cost
        else:
            options = {"on_truncation": "end", "prefix_calls": PREFIX_CALLS, "progress": False}
            critic = critic or lc.fit_critic(model, episodes, reward, **options)
            values = critic.evaluate(episodes).values
            advantages = lc.gae(paid.rewards, values, mask, LAM, **paid.ending).advantages - cost
            if len(history) > 1:
                critic.update(episodes, paid)
        for _ in range(run.passes):
            logprobs = model.score(episodes).logprobs
            loss = lc.policy_loss(logprobs, episodes.logprobs, advantages, mask)
            optimiser.zero_grad()
            (loss * lc.loss_weights(mask)).sum().backward()
            optimiser.step()


def warm_up(device: str) -> None:
    """Compile the kernels before any clock runs."""
    model = sums.word_model(sums.WORDS, 8, 40).to(device)
    episodes = model.sample(sums.prompts(PROMPTS), 4, SAMPLES)
    paid = lc.token_rewards(episodes, torch.rand(len(episodes)), on_truncation="end")
    critic = lc.fit_critic(model, episodes, paid, on_truncation="end", progress=False)
    lc.gae(paid.rewards, critic.evaluate(episodes).values, paid.mask, LAM, **paid.ending)
    for baseline in BASELINES.values():
        baseline(paid.scores, episodes.groups)


def smoothed(curves: np.ndarray, window: int) -> np.ndarray:
    """`[steps, 3]` from `[seeds, steps, 2]`: J, seconds and episodes, as moving means."""
    episodes = PROMPTS * SAMPLES * np.arange(curves.shape[1])
    columns = np.column_stack([curves.mean(0), episodes])
    return np.lib.stride_tricks.sliding_window_view(columns, window, 0).mean(2)


def report(results: dict[Run, np.ndarray], window: int) -> None:
    from matplotlib.figure import Figure

    means = {run: smoothed(curves, window) for run, curves in results.items()}
    goal = max(mean[:, 0].max() for run, mean in means.items() if run.method in BASELINES)
    figure, rows = Figure((9, 3.2), layout="constrained"), []
    axes = figure.subplots(1, 2, sharey=True)
    for run, mean in means.items():
        peak = mean[:, 0].argmax()
        by_seed = results[run][:, peak : peak + window, 0].mean(1)
        best = f"{by_seed.mean():.3f} ± {by_seed.std() / max(1, len(by_seed) - 1) ** 0.5:.3f}"
        reached = (mean[mean[:, 0] >= level] for level in (goal - 0.05, goal))
        costs = [f"{at[0, 2]:,.0f}, {at[0, 1]:.1f} s" if len(at) else "never" for at in reached]
        rows.append([run.method, run.rate, run.passes, best, *costs])
        for axis, column, name in (axes[0], 2, "episodes"), (axes[1], 1, "seconds"):
            axis.plot(mean[:, column], mean[:, 0], label=run.method)
            axis.set(xlabel=name)
    header = ["Method", "Rate", "Passes", "Best J", "To 0.05 short of it", "To it"]
    print_table(f"Episodes and seconds to the baselines' best J, {goal:.3f}", header, rows)
    axes[0].set(ylabel="J")
    axes[0].legend()
    figure.savefig("race.png")


def race(name: str, device: str, each: Callable[..., Any]) -> dict[Run, np.ndarray]:
    course = COURSES[name]
    grid = list(itertools.product(course.rates, course.passes))
    runs = [Run(name, device, method, *setting, 0) for method in course.steps for setting in grid]
    areas = {run: curve[:, 0].mean() for run, curve in zip(runs, each(train, runs), strict=True)}
    by_method = {method: [run for run in runs if run.method == method] for method in course.steps}
    print_table(
        "Mean J over a run on seed 0, by rate × passes",
        ["Method", *(f"{rate:g} × {passes}" for rate, passes in grid)],
        ([method, *(f"{areas[run]:.2f}" for run in own)] for method, own in by_method.items()),
    )
    best = [max(own, key=areas.__getitem__) for own in by_method.values()]
    curves = iter(each(train, [run._replace(seed=seed) for run in best for seed in range(1, 6)]))
    return {run: np.stack(list(itertools.islice(curves, 5))) for run in best}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--task", choices=COURSES, default="sums")
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    options = parser.parse_args()
    name, device, course = options.task, options.device, COURSES[options.task]
    if name == "sums":
        sums.load()  # trained once, before other processes load it
    if options.full:
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(options.jobs, spawn, warm_up, (device,)) as pool:
            report(race(name, device, pool.map), course.window)
    else:
        warm_up(device)
        glance = [Run(name, device, method, course.rates[1], 1, 0) for method in ("RLOO", CRITIC)]
        report({run: train(run)[None] for run in glance}, course.window)

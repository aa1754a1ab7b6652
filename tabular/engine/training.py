"""Start a run, or one for each of many seeds."""

import copy
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from ..learners.learner import Learner
from ..mdp.process import MDP
from .run import Run


def learn(
    env: Any,
    learner: Learner,
    steps: int | None = None,
    *,
    episodes: int | None = None,
    every: int | None = None,
    measure: Callable[[Run], Any] | None = None,
    **options: Any,
) -> Run:
    """Learn on an `MDP` or in a Gymnasium environment: `Run(env, learner, **options).learn(...)`.

    After Ctrl-C, the run so far is the `run` attribute of the `KeyboardInterrupt`.
    """
    run = Run(env, learner, **options)
    try:
        return run.learn(steps, episodes=episodes, every=every, measure=measure)
    except KeyboardInterrupt as interrupt:
        vars(interrupt)["run"] = run
        interrupt.add_note(f"Stopped at step {run.steps}. At a prompt: run = sys.last_value.run")
        raise


def sweep(
    env: Any,
    learner: Learner,
    steps: int | None = None,
    *,
    seeds: Iterable[int],
    episodes: int | None = None,
    every: int | None = None,
    measure: Callable[[Run], Any] | None = None,
    workers: int | None = None,
    **options: Any,
) -> list[Run]:
    """What `learn` gives for each seed, on `workers` threads: by default, one for each core.

    A live environment is copied for each seed, and its Python code uses only one core at a time.
    After Ctrl-C, the runs so far are the `runs` attribute of the `KeyboardInterrupt`.
    """
    if not isinstance(seeds, Iterable):
        raise TypeError(f"seeds must hold one seed for each run, as range({seeds}) does")
    runs = [
        Run(env if isinstance(env, MDP) else copy.deepcopy(env), learner, seed=seed, **options)
        for seed in seeds
    ]
    stop = threading.Event()

    def work(run: Run) -> None:
        for _ in run._slices(steps, episodes, every, measure):
            if stop.is_set():
                return

    with ThreadPoolExecutor(_cores() if workers is None else workers) as pool:
        try:
            for job in [pool.submit(work, run) for run in runs]:
                while wait([job], timeout=0.1).not_done:  # an endless wait can miss Ctrl-C
                    pass
                job.result()
        except KeyboardInterrupt as interrupt:
            vars(interrupt)["runs"] = runs
            raise
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    return runs


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

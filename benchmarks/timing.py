"""Side-by-side timing, and the Markdown tables that report it."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 5,
    burst: float = 0.05,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Median seconds a call for each contender, after a warm-up call.

    Contenders take turns, so that drift in the machine's speed hits all alike. A turn repeats the
    call for `burst` seconds, after a pause in which the last contender's threads stop spinning.
    """
    for run in contenders.values():
        run()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.02)
            calls: list[float] = []
            deadline = clock() + burst
            while (start := clock()) < deadline or not calls:
                run()
                calls.append(clock() - start)
            times[name].append(statistics.median(calls))
    return {name: statistics.median(turns) for name, turns in times.items()}


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
